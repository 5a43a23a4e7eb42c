"""Reads the folders that `config` and `adapter` name."""

from __future__ import annotations

import posixpath
from typing import Any, NamedTuple

from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError, Missing, RemoteError
from lazyload.export.names import Reference
from lazyload.export.settings import ADAPTER_CONFIG, Settings, parse_settings
from lazyload.formats import open_file
from lazyload.formats.payload import Shard, select
from lazyload.formats.side_files import read_json
from lazyload.layouts.base import CONFIG_FILES, Query
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.huggingface import HuggingFace, files
from lazyload.storage.base import Folder
from lazyload.storage.locate import folder_around, locate

_TOKENIZER_FILES = [name for name in CONFIG_FILES if "config" not in name and name != "params.json"]


class ModelFolder(NamedTuple):
    folder: Folder
    config: dict[str, Any]
    reference: Reference
    paths: list[str]


class Adapter(NamedTuple):
    settings: Settings
    weights: Shard
    tokenizer: dict[str, Source]  # the one that it was trained with, if that was saved
    paths: list[str]


def open_model_folder(path: str) -> ModelFolder:
    folder = _folder_with(path, HF_CONFIG, "a model that transformers saved")
    source = folder.file(HF_CONFIG)
    config = read_json(source)
    if not (config.get("model_type") and isinstance(config["model_type"], str)):
        raise CheckpointError(
            f"{source.name} has no model_type, so it is no config of transformers. Pass the folder "
            "of the model that was trained."
        )
    names, reference = _own_weights(folder)
    if config != unquantized(config):  # its tensors are not those of the model in training
        reference = {}
    paths = [folder.path, *(posixpath.join(folder.path, name) for name in names)]
    return ModelFolder(folder, config, reference, paths)


def open_adapter(path: str) -> Adapter:
    folder = _folder_with(path, ADAPTER_CONFIG, "an adapter that peft saved")
    source = folder.file(ADAPTER_CONFIG)
    settings = parse_settings(source.name, read_json(source))
    names = [f"{stem}.{extension}" for stem, extension in files.ADAPTER_KINDS]
    weights = folder.file(next(filter(folder.has, names), names[0]))
    tokenizer = {}
    if folder.has("tokenizer_config.json"):
        found = filter(folder.has, ("tokenizer_config.json", *_TOKENIZER_FILES))
        tokenizer = {name: folder.file(name) for name in found}
    return Adapter(settings, select(open_file(weights), ""), tokenizer, [folder.path, source.name])


def unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """A tower may have a quantization of its own. compressed-tensors once used another key."""
    return {
        key: unquantized(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in config.items()
        if not (value and key in ("quantization_config", "compression_config"))
    }


def _folder_with(path: str, name: str, what: str) -> Folder:
    """The path may be that of the file itself, since HTTP has no folders."""
    is_file = posixpath.basename(path) == name or path.endswith(".safetensors")
    folder = folder_around(path) if is_file else locate(path)
    if not (isinstance(folder, Folder) and folder.has(name)):
        raise CheckpointError(f"{path} is no folder with {name}. Pass the folder of {what}.")
    return folder


def _own_weights(folder: Folder) -> tuple[list[str], Reference]:
    """The files, and their tensors. Often only the index, or nothing, was downloaded."""
    names: list[str] = []
    reference: Reference = {}
    try:
        if folder.has(files.index_file(files.MODEL)):
            listed = files.read_index(folder, files.index_file(files.MODEL))
            names, reference = [listed.index, *listed.names], dict.fromkeys(listed.weight_map)
        chosen = files.plain_set(folder)
        if chosen:
            names += filter(None, (chosen.index, *chosen.names))
            tensors = HuggingFace(folder, Query(), chosen).probe.tensors
            reference = {name: tensor.shape for name, tensor in tensors.items()}
    except CheckpointError as error:
        if isinstance(error, RemoteError) and not isinstance(error, Missing):
            raise  # it may well be read at the next try
    return names, reference
