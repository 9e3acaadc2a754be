"""The bytes of a checkpoint on Hugging Face, fetched by range so that a layer costs its own size.

A file that is whole in the Hub's cache is read there. Of the others, each range is kept as a file
under `$HF_HOME/assets/cumoe/<model>/<commit>`. A commit never changes, so nothing there goes stale,
and any of it may be deleted.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    tqdm,
)

from .files import Folder, Runs, Span, parse_object

PIECE_BYTES = 32 << 20  # Long enough to hide a request's latency, short enough to lose.
CONNECTIONS = 8


class Hub:
    """The `Files` of a model on Hugging Face, at the commit that `revision` names now."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.source = model
        with self._explained("config.json"):
            config = hf.hf_hub_download(model, "config.json", revision=revision)
        self._snapshot = Folder(Path(config).parent)
        self._commit = self._snapshot.path.name
        self._pieces: list[Span] = []

    def find(self, *patterns: str) -> str | None:
        if file := self._snapshot.find(*patterns):
            return file
        matches = (file for glob in patterns for file in self._sizes if fnmatchcase(file, glob))
        return next(matches, None)

    def size(self, file: str) -> int:
        if self._is_whole(file):
            return self._snapshot.size(file)
        if file not in self._sizes:
            raise FileNotFoundError(f"{self.source} has no file {file}")
        return self._sizes[file]

    def read(self, file: str) -> bytes:
        if not self._is_whole(file):
            with self._explained(file):
                hf.hf_hub_download(self.source, file, revision=self._commit)
        return self._snapshot.read(file)

    def prefetch(self, spans: Iterable[Span]) -> None:
        self._pieces = cut_into_pieces(span for span in spans if not self._is_whole(span.file))
        missing = [piece for piece in self._pieces if not self._is_cached(piece)]
        if not missing:
            return
        total = sum(piece.size for piece in missing)
        bar = tqdm(desc="Downloading", total=total, unit="B", unit_scale=True)  # type: ignore[no-untyped-call]
        with bar, ThreadPoolExecutor(CONNECTIONS) as pool:
            list(pool.map(lambda piece: self._fetch(piece, bar.update), missing))

    def read_into(self, span: Span, out: memoryview, runs: Runs | None = None) -> None:
        if self._is_whole(span.file):
            self._snapshot.read_into(span, out, runs)
            return
        for piece in [piece for piece in self._pieces if overlap(piece, span)] or [span]:
            if not self._is_cached(piece):
                self._fetch(piece)
            start, stop = max(piece.start, span.start), min(piece.stop, span.stop)
            within_piece = Span(cache_name(piece), start - piece.start, stop - piece.start)
            first, last = start - span.start, stop - span.start
            own = None if runs is None else runs_within(runs, first, last)
            self._cache.read_into(within_piece, out[first:last], own)

    @cached_property
    def _cache(self) -> Folder:
        return Folder(hf.cached_assets_path("cumoe", self.source, self._commit))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The size of every file of the commit, cached so that the next load works offline."""
        path = self._cache.path / "sizes.json"
        if not path.exists():
            with self._explained("the list of files"), written_atomically(path) as stream:
                tree = hf.list_repo_tree(self.source, revision=self._commit, recursive=True)
                sizes = {item.path: item.size for item in tree if isinstance(item, RepoFile)}
                stream.write(json.dumps(sizes).encode())
        return parse_object(path.read_bytes(), f"{path}, which is safe to delete,")

    def _is_whole(self, file: str) -> bool:
        return (self._snapshot.path / file).is_file()

    def _is_cached(self, piece: Span) -> bool:
        path = self._cache.path / cache_name(piece)
        return path.is_file() and path.stat().st_size == piece.size

    def _fetch(self, piece: Span, advance: Callable[[int], object] = lambda _: None) -> None:
        """Downloads a piece, or waits for the process that is doing so, as ranks start together."""
        with WeakFileLock(self._cache.path / f"{cache_name(piece)}.lock"):
            if self._is_cached(piece):
                advance(piece.size)
            else:
                self._download(piece, advance)

    def _download(self, piece: Span, advance: Callable[[int], object]) -> None:
        url = hf.hf_hub_url(self.source, piece.file, revision=self._commit)
        headers = build_hf_headers(library_name="cumoe") | {
            "Range": f"bytes={piece.start}-{piece.stop - 1}",
            "Accept-Encoding": "identity",
        }
        timeout = hf.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._explained(piece.file),
            closing(ExitStack()) as connection,
            written_atomically(self._cache.path / cache_name(piece)) as stream,
        ):
            # Closed without seeing our errors, which version 1 of the client would try to retry.
            request = http_stream_backoff("GET", url, headers=headers, timeout=timeout)
            response = connection.enter_context(request)
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise OSError(
                    f"{self.source}/{piece.file}: the server does not send byte ranges; "
                    f"run `hf download {self.source}` first"
                )
            for chunk in response.iter_bytes():
                advance(stream.write(chunk))
            if stream.tell() != piece.size:
                raise OSError(
                    f"{self.source}/{piece.file}: asked for {piece.size} bytes "
                    f"and got {stream.tell()}; try again"
                )

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """Turns the client's errors, which run to paragraphs, into one line."""
        try:
            yield
        except errors.HFValidationError as error:
            raise FileNotFoundError(f"{self.source}: no such folder") from error
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.source} is gated: accept its terms on Hugging Face and run `hf auth login`"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.source} is neither a folder nor a model on Hugging Face; "
                "if it is private, run `hf auth login`"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.source} has no such revision") from error
        except (
            errors.LocalEntryNotFoundError,
            errors.OfflineModeIsEnabled,
            errors.HTTPError,  # type: ignore[attr-defined]
        ) as error:
            # The client reports any failure that its cache cannot cover as a missing local entry.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(cause, errors.HfHubHTTPError):
                answer = f"{cause.response.status_code} {cause.response.reason_phrase}"
                raise OSError(f"{self.source}: Hugging Face answers {answer} for {what}") from error
            raise ConnectionError(
                f"{self.source}: {what} is not cached, and Hugging Face cannot be reached: {cause}"
            ) from error


def cut_into_pieces(spans: Iterable[Span]) -> list[Span]:
    """The same bytes as one request each: neighbours are joined, and long runs cut."""
    runs: list[Span] = []
    for span in sorted(spans):
        if runs and runs[-1].file == span.file and runs[-1].stop == span.start:
            runs[-1] = runs[-1]._replace(stop=span.stop)
        else:
            runs.append(span)
    return [
        Span(run.file, start, min(start + PIECE_BYTES, run.stop))
        for run in runs
        for start in range(run.start, run.stop, PIECE_BYTES)
    ]


def overlap(a: Span, b: Span) -> bool:
    return a.file == b.file and a.start < b.stop and b.start < a.stop


def runs_within(runs: Runs, first: int, last: int) -> Runs:
    """What the runs have of bytes `first` to `last`, counted from `first`."""
    return [
        (max(a, first) - first, min(b, last) - first) for a, b in runs if a < last and first < b
    ]


def cache_name(piece: Span) -> str:
    return f"{piece.file}.{piece.start}-{piece.stop}"


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes appear at `path` all at once, and only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.incomplete")
    try:
        with draft.open("wb") as stream:
            yield stream
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
