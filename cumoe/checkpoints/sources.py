"""From a checkpoint's name to its files and its config."""

import os
from pathlib import Path

from .config import Config
from .storage.documents import read_object
from .storage.folder import CONFIG, PARAMS, Folder, snapshot_of

Source = str | os.PathLike[str]

# What the names of the files of weights start with, beside each kind of config.
STEMS = {CONFIG: "model", PARAMS: "consolidated"}


def open_files(source: Source, revision: str | None) -> Folder:
    """The folder that `source` names if there is one, and otherwise the model on Hugging Face."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load: source is {source!r}, but must be a folder or a model's name")
    if not isinstance(revision, str | None):
        raise TypeError(f"load: revision is {revision!r}, but must be a string or None")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, and revision is for Hugging Face names only")
        return Folder(snapshot_of(path))
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds config.json")
    if not isinstance(source, str):
        raise FileNotFoundError(f"{source}: no such folder")

    from .storage.hub import Hub  # Slow to import.

    return Hub(source, revision)


def open_config(files: Folder) -> tuple[Config, str]:
    """The config, and the stem of the weights that go with it.

    Mistral publishes some models in both forms, of which a folder may have only its own weights.
    """
    if not files.find(CONFIG) and files.find(PARAMS):
        return read_config(files, PARAMS), STEMS[PARAMS]
    config = read_config(files, CONFIG)
    is_mistrals = str(config.values.get("model_type")).startswith("mistral")
    if is_mistrals and not files.find("model*.safetensors") and files.find(PARAMS):
        return read_config(files, PARAMS), STEMS[PARAMS]
    return config, STEMS[CONFIG]


def read_config(files: Folder, file: str) -> Config:
    return Config(read_object(files, file), f"{files.source}/{file}")
