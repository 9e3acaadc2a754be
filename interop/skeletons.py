"""Pickles of torch modules from cumoe 0.1 name this file."""


class Skeleton:
    """Their settings as objects. It is dropped on loading, since they hold the same as text."""
