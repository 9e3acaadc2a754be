"""Dividing one allocation among the buffers of a call."""

from ..formats import round_up

_ALIGNMENT = 256


class Scratch:
    """Hands out addresses from `base` on. With no base it only measures."""

    def __init__(self, base: int = 0) -> None:
        self._start = self._end = round_up(base, _ALIGNMENT)

    def take(self, size: int) -> int:
        taken, self._end = self._end, self._end + round_up(size, _ALIGNMENT)
        return taken

    @property
    def size(self) -> int:
        """The bytes that hold all that was taken, wherever they start."""
        return self._end - self._start + _ALIGNMENT
