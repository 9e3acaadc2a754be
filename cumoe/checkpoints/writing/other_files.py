"""The tokenizer, and all else of the source that is not its weights."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ..storage.folder import CONFIG, Folder
from .destination import UNFINISHED
from .handover import LOADER, STACKS

LEFT_OUT = (
    # The weights in any form, and what describes them.
    *("model*.safetensors*", "consolidated*", "pytorch_model*", "tf_model*", "flax_model*"),
    *("*.pt", "*.pth", "*.gguf", "*.onnx*", "onnx/*", "original/*", "metal/*"),
    *("params.json", "model.sig", "*quant*_config.json", "recipe.yaml", LOADER, STACKS),
    # What is no part of a model.
    *(".*", "*/.*", "*__pycache__/*", "checkpoint-*/*", f"{UNFINISHED}/*"),
)


def download_other_files(files: Folder, shards: Iterable[str]) -> None:
    """Offline, those that are cached must do: `Checkpoint.download` has got the vital ones."""
    with suppress(ConnectionError):
        files.download(["*"], but=[*LEFT_OUT, *shards])


def copy_other_files(
    source: Path, folder: Path, shards: Iterable[str] = ("*.safetensors",)
) -> None:
    """Files that `folder` has already are kept. The copies are no links, and can be changed.

    Args:
        shards: Globs for the source's files of weights, which its index may give any names.
    """
    patterns = [*LEFT_OUT, *shards, CONFIG]
    for path in sorted(files_in(source, folder)):
        name = path.relative_to(source).as_posix()
        is_wanted = not any(fnmatchcase(name, pattern) for pattern in patterns)
        if is_wanted and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def files_in(folder: Path, *outside: Path) -> Iterator[Path]:
    """Links to folders are followed, unless what they lead to holds this one or one `outside`."""
    outside = (*outside, folder)
    for path in folder.glob("*"):  # Unlike `iterdir`, it passes over a locked lost+found.
        if not path.is_dir():
            yield path
        elif not any(other.resolve().is_relative_to(path.resolve()) for other in outside):
            yield from files_in(path, *outside)
