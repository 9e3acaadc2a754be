"""What has been downloaded of one commit. Each file has its checksum beside it."""

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from .folder import Folder


class Cache(Folder):
    """A folder whose files are made on demand, and made again if they are damaged."""

    def holds(self, name: str) -> bool:
        try:
            return checksum(self.path / name) == (self.path / f"{name}.sha256").read_bytes()
        except FileNotFoundError:
            return False

    def ensure(self, name: str, write: Callable[[BinaryIO], None]) -> None:
        """Has `write` make the file, unless it is there. If `write` raises, nothing is kept."""
        if self.holds(name):
            return
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{uuid.uuid4().hex}.incomplete")
        with WeakFileLock(f"{path}.lock"):
            if self.holds(name):  # Ranks start together, and another one has made it meanwhile.
                return
            try:
                with draft.open("wb") as stream:
                    write(stream)
                (self.path / f"{name}.sha256").write_bytes(checksum(draft))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def checksum(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest().encode()
