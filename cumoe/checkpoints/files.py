"""The bytes of a checkpoint: what the loader asks of a source, and the source that is a folder."""

import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

LFS_POINTER = b"version https://git-lfs"


class Span(NamedTuple):
    """Bytes `start` to `stop` of a file."""

    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Runs = Sequence[tuple[int, int]]
"""Where some runs of a span's bytes start and stop, counted from the start of the span."""


class Files(Protocol):
    """A checkpoint's files, by their names within it."""

    @property
    def source(self) -> str:
        """What messages call the checkpoint."""

    def find(self, *patterns: str) -> str | None:
        """The name of a file that matches one of the globs, the earlier preferred."""

    def size(self, file: str) -> int:
        """The length of a file in bytes."""

    def read(self, file: str) -> bytes:
        """All of a small file."""

    def prefetch(self, spans: Iterable[Span]) -> None:
        """Announces the spans that are about to be read."""

    def read_into(self, span: Span, out: memoryview, runs: Runs | None = None) -> None:
        """Fills `out` with the bytes of `span`, or only the `runs` of it with theirs."""


class Folder:
    """The `Files` of a local folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = str(path)

    def find(self, *patterns: str) -> str | None:
        """A link whose target is missing comes last, and reading it says so."""
        paths = sorted(self.path.iterdir())
        matches = [
            path for pattern in patterns for path in paths if fnmatchcase(path.name, pattern)
        ]
        matches.sort(key=lambda path: not path.exists())
        return matches[0].name if matches else None

    def size(self, file: str) -> int:
        return self._existing(file).stat().st_size

    def read(self, file: str) -> bytes:
        return self._existing(file).read_bytes()

    def prefetch(self, spans: Iterable[Span]) -> None:
        """Local files need no fetching."""

    def read_into(self, span: Span, out: memoryview, runs: Runs | None = None) -> None:
        # A buffer would read on past each run.
        with self._existing(span.file).open("rb", buffering=0) as stream:
            for start, stop in [(0, span.size)] if runs is None else runs:
                stream.seek(span.start + start)
                while start < stop:
                    if not (count := stream.readinto(out[start:stop])):
                        raise OSError(f"{self.source}/{span.file} shrank while it was being read")
                    start += count

    def _existing(self, file: str) -> Path:
        path = self.path / file
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(
                f"{path} is a link to {path.readlink()}, which is missing; download it again, "
                "or copy the folder with `cp -rL`"
            )
        if not path.is_file():
            raise FileNotFoundError(f"{self.source} has no file {file}")
        return path


def snapshot_of(folder: Path) -> Path:
    """For a model's folder in a Hub cache, its main branch or only commit. Any other is itself."""
    snapshots, main = sorted(folder.glob("snapshots/*/")), folder / "refs/main"
    if not snapshots or (folder / "config.json").exists():
        return folder
    commit = main.read_text("utf-8-sig", "replace").strip() if main.is_file() else None
    chosen = [path for path in snapshots if commit in (None, path.name)]
    if len(chosen) != 1:
        raise ValueError(
            f"{folder}: refs/main names none of {', '.join(path.name for path in snapshots)}; "
            "give the folder in snapshots that you mean"
        )
    return chosen[0]


def reject_lfs_pointer(head: bytes, where: str) -> None:
    """Raises if a file that starts with `head` is what Git checks out without Git LFS."""
    if head.startswith(LFS_POINTER):
        raise ValueError(f"{where} is a Git LFS pointer, not the data: run `git lfs pull`")


def parse_object(text: bytes, where: str) -> dict[str, Any]:
    """The JSON object in `text`, which messages say came from `where`."""
    reject_lfs_pointer(text, where)
    if not text.strip():
        raise ValueError(f"{where} is empty")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{where} is not a JSON object")
    return value
