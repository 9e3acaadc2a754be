"""Measurements of the adapters, each a command of its own. See docs/frameworks.md."""
