"""A folder whose files appear only once all of them are written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..storage.folder import CONFIG

UNFINISHED = "unfinished"


def as_destination(given: str | os.PathLike[str]) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"the destination is {given!r}, but must be a folder's path")
    if not os.fspath(given):
        raise ValueError("the destination is an empty string, but must be a folder's path")
    return Path(os.path.expanduser(given))


def check_destination(destination: Path, source: Path | None, *, must_be_empty: bool) -> None:
    """Raises unless a checkpoint can be written there without harming what exists."""
    if source is not None and source.parent.name == "snapshots":  # in a Hub cache
        source = source.parents[1]
    if source is not None and destination.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{destination} is within the source, {source}; give another folder")
    nearest = next(path for path in (destination, *destination.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise FileExistsError(f"{nearest} exists, and is no folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"{nearest} cannot be written to; give another folder")
    if nearest != destination:
        return
    if (destination / UNFINISHED).exists():
        raise FileExistsError(
            f"{destination / UNFINISHED} is from a run that is still going or was killed; "
            "if it is over, delete that folder"
        )
    for path in sorted(destination.iterdir()):
        if must_be_empty or path.name == CONFIG or ".safetensors" in path.suffixes:
            raise FileExistsError(f"{destination} has {path.name} already; give a new folder")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to write in. Its files then move to `destination`, or on any error are deleted.

    config.json moves last, so a process that is killed leaves nothing that a loader would open.
    """
    staging = destination / UNFINISHED
    with ExitStack() as undo:
        for folder in reversed(staging.parents):
            if not folder.exists():
                folder.mkdir()
                undo.callback(remove_if_empty, folder)
        staging.mkdir()  # Only one of two runs gets past this.
        undo.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging

        flush(staging)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
            target = destination / path.name
            if os.path.lexists(target):
                raise FileExistsError(f"{destination} has {path.name} already; give a new folder")
            path.rename(target)
            undo.callback(target.rename, path)
        staging.rmdir()
        undo.pop_all()


def flush(folder: Path) -> None:
    """A network's file system may report a full disk only now."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as stream:
                os.fsync(stream.fileno())


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
