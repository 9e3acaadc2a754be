"""The files of a checkpoint in a local folder."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

CONFIG = "config.json"
PARAMS = "params.json"  # Mistral's own config.


class Span(NamedTuple):
    """Bytes `start` to `stop` of a file."""

    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Folder:
    """A checkpoint's files, by their names within it. Messages call it `source`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = str(path)

    def find(self, *patterns: str) -> str | None:
        """The name of a file that matches one of the globs, the earlier preferred.

        A link whose target is missing comes last, and reading it says so.
        """
        paths = sorted(self.path.iterdir())
        matches = [path for glob in patterns for path in paths if fnmatchcase(path.name, glob)]
        matches.sort(key=lambda path: not path.exists())
        return matches[0].name if matches else None

    def size(self, file: str) -> int:
        return self._existing(file).stat().st_size

    def sizes(self, pattern: str) -> dict[str, int]:
        """Those of the files that match a glob."""
        return {path.name: self.size(path.name) for path in self.path.glob(pattern)}

    def download(self, patterns: Iterable[str], but: Iterable[str] = ()) -> None:
        """Makes the files local that match any of the globs and none of `but`, as these are."""

    def prefetch(self, spans: Iterable[Span]) -> None:
        """Announces the spans that are about to be read. Local files need no fetching."""

    def read(self, span: Span) -> bytearray:
        content = bytearray(span.size)
        self.read_into(span, memoryview(content))
        return content

    def read_into(self, span: Span, out: memoryview) -> None:
        with self._existing(span.file).open("rb") as stream:
            stream.seek(span.start)
            if stream.readinto(out) != span.size:
                raise OSError(f"{self.source}/{span.file} shrank while it was being read")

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
    if not snapshots or (folder / CONFIG).exists():
        return folder
    chosen = snapshots
    if main.is_file():
        with main.open(encoding="utf-8-sig", errors="replace") as stream:
            commit = stream.readline(255).strip()  # No folder has a longer name.
        chosen = [path for path in snapshots if path.name == commit]
    if len(chosen) != 1:
        raise ValueError(
            f"{folder}: refs/main names none of {', '.join(path.name for path in snapshots)}; "
            "give the folder in snapshots that you mean"
        )
    return chosen[0]
