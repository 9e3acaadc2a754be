"""The bytes of a checkpoint on Hugging Face, fetched by range so that a layer costs its own size.

A file that is whole in the Hub's cache is read there. Of the others, each range is kept as a file,
a piece, under `$HF_HOME/assets/cumoe/<model>/<commit>`. A commit never changes, so nothing there
goes stale, and any of it may be deleted.
"""

import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, TypeVar

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    tqdm,
)

from .cache import Cache
from .documents import check_size, read_object
from .folder import CONFIG, PARAMS, Folder, Span

Result = TypeVar("Result")

LISTING = "sizes.json"
PIECE_BYTES = 32 << 20  # Long enough to hide a request's latency, short enough to lose.
CONNECTIONS = 8
RETRY_SECONDS = (1, 1, 2, 4, 8)
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)  # The client waits and retries on these.


class Hub(Folder):
    """A model's snapshot in the Hub's cache, at the commit that `revision` names now."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.source = model
        config = self._retried(CONFIG, lambda: self._fetch_either_config(revision))
        self.path, self._commit, self._config = config.parent, config.parent.name, config.name
        self._pieces: list[Span] = []

    def find(self, *patterns: str) -> str | None:
        matches = (file for glob in patterns for file in self._sizes if fnmatchcase(file, glob))
        return super().find(*patterns) or next(matches, None)

    def size(self, file: str) -> int:
        is_remote = not self._is_whole(file) and file in self._sizes
        return self._sizes[file] if is_remote else super().size(file)

    def sizes(self, pattern: str) -> dict[str, int]:
        return {file: size for file, size in self._sizes.items() if fnmatchcase(file, pattern)}

    def download(self, patterns: Iterable[str], but: Iterable[str] = ()) -> None:
        """Whole files go to the Hub's own cache, where other programs find them too."""
        request = partial(
            hf.snapshot_download,
            self.source,
            revision=self._commit,
            allow_patterns=[*patterns],
            ignore_patterns=[*but],
        )
        self._retried("the whole model", request)

    def prefetch(self, spans: Iterable[Span]) -> None:
        self._pieces = cut_into_pieces(span for span in spans if not self._is_whole(span.file))
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            held = pool.map(lambda piece: self._cache.holds(cache_name(piece)), self._pieces)
            missing = [piece for piece, ok in zip(self._pieces, held, strict=True) if not ok]
            if total := sum(piece.size for piece in missing):
                with tqdm(desc="Downloading", total=total, unit="B", unit_scale=True) as bar:  # type: ignore[no-untyped-call]
                    for piece in pool.map(self._fetch, missing):
                        bar.update(piece.size)

    def read_into(self, span: Span, out: memoryview) -> None:
        if self._is_whole(span.file):
            return super().read_into(span, out)
        prefetched = [piece for piece in self._pieces if overlap(piece, span)]
        if sum(overlap(piece, span) for piece in prefetched) < span.size:
            prefetched = []
        for piece in prefetched or cut_into_pieces([span]):
            name = cache_name(piece)
            if not (prefetched and (self._cache.path / name).exists()):
                self._fetch(piece)
            start, stop = max(piece.start, span.start), min(piece.stop, span.stop)
            within_piece = Span(name, start - piece.start, stop - piece.start)
            self._cache.read_into(within_piece, out[start - span.start : stop - span.start])

    @cached_property
    def _cache(self) -> Cache:
        return Cache(hf.cached_assets_path("cumoe", self.source, self._commit))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """The size of every file of the commit, cached so that the next load works offline."""
        self._cache.ensure(LISTING, self._list)
        return read_object(self._cache, LISTING)

    def _is_whole(self, file: str) -> bool:
        return (self.path / file).is_file()

    # The requests.

    def _fetch_either_config(self, revision: str | None) -> Path:
        try:
            return self._fetch_config(CONFIG, revision)
        except errors.RemoteEntryNotFoundError:
            with suppress(errors.RemoteEntryNotFoundError):
                return self._fetch_config(PARAMS, revision)
            raise FileNotFoundError(f"{self.source} has neither {CONFIG} nor {PARAMS}") from None
        except errors.LocalEntryNotFoundError:
            cached = hf.try_to_load_from_cache(self.source, PARAMS, revision=revision)
            if not isinstance(cached, str):
                raise
            return Path(cached)

    def _fetch_config(self, file: str, revision: str | None) -> Path:
        """The client fetches this one file, and so finds the commit, offline too."""
        if not hf.try_to_load_from_cache(self.source, file, revision=revision):
            with suppress(HTTPError, OSError):  # The download says what is wrong.
                url = hf.hf_hub_url(self.source, file, revision=revision)
                check_size(hf.get_hf_file_metadata(url).size or 0, f"{self.source}/{file}")
        return Path(hf.hf_hub_download(self.source, file, revision=revision))

    def _list(self, out: BinaryIO) -> None:
        def request() -> dict[str, int]:
            tree = hf.list_repo_tree(self.source, revision=self._commit, recursive=True)
            return {item.path: item.size for item in tree if isinstance(item, RepoFile)}

        sizes = {}
        with suppress(json.JSONDecodeError):  # A proxy's web page lists nothing.
            sizes = self._retried("the list of files", request)
        if self._config not in sizes:
            raise OSError(
                f"{self.source}: the server's list of files lacks {self._config}; try again"
            )
        out.write(json.dumps(sizes).encode())

    def _fetch(self, piece: Span) -> Span:
        def download(out: BinaryIO) -> None:
            while out.tell() < piece.size:
                self._retried(piece.file, lambda: self._resume(piece, out))

        self._cache.ensure(cache_name(piece), download)
        return piece

    def _resume(self, piece: Span, out: BinaryIO) -> None:
        """Asks for what `out` lacks of the piece. A reply that is cut off counts for its part."""
        file, start, stop = piece.file, piece.start + out.tell(), piece.stop
        asked, size = f"{start}-{stop - 1}", self.size(file)
        headers = {"Range": f"bytes={asked}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            hf.hf_hub_url(self.source, file, revision=self._commit),
            headers=build_hf_headers(library_name="cumoe") | headers,
            timeout=hf.constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),  # `_retried` does that, alike in every version of the client.
            retry_on_status_codes=BUSY_STATUSES,
        ) as response:
            hf_raise_for_status(response)
            sent = f"bytes 0-{size - 1}/{size}"  # A server that ignores ranges sends it all.
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                sent = response.headers.get("Content-Range", "no range")
            if sent not in (f"bytes {asked}/{size}", f"bytes {asked}/*"):
                raise OSError(
                    f"{self.source}/{file}: asked for bytes {asked}/{size} and got {sent}; try "
                    "again or, if the server does not send byte ranges, `hf download` the model"
                )
            try:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    if out.tell() > piece.size:
                        break
            except HTTPError:
                if piece.start + out.tell() == start:
                    raise
                return
        if out.tell() != piece.size:
            raise OSError(f"{self.source}/{file}: asked for {piece.size} bytes, got {out.tell()}")

    def _retried(self, what: str, request: Callable[[], Result]) -> Result:
        """Repeats a request while its connection fails. A status, such as 404, is final.

        The client's errors, which run to paragraphs, become one line.
        """
        try:
            for seconds in RETRY_SECONDS:
                try:
                    return request()
                except errors.HfHubHTTPError:
                    raise
                except HTTPError:
                    time.sleep(seconds)
            return request()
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
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, HTTPError) as error:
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


def overlap(a: Span, b: Span) -> int:
    """The number of bytes that are in both."""
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0) if a.file == b.file else 0


def cache_name(piece: Span) -> str:
    return f"{piece.file}.{piece.start}-{piece.stop}"
