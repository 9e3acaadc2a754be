"""CuPy raises, and drops a kernel that it has compiled, if its cache's folder is read-only."""

from contextlib import suppress

import cupy


def tolerate_unwritable_cache() -> None:
    """Let CuPy go on reading its cache, and use a kernel that it cannot save there.

    CuPy has no public way to ask for this, so a version without this backend is left alone.
    """
    if (backend := getattr(cupy.cuda.compiler, "_kernel_cache_backend", None)) is None:
        return
    save = backend.save

    def save_if_possible(*arguments: object, **keywords: object) -> None:
        with suppress(OSError):
            save(*arguments, **keywords)

    backend.save = save_if_possible
