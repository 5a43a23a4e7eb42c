"""A diffusers pipeline: model_index.json, and a folder for each component."""

from __future__ import annotations

from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.formats.side_files import read_json
from lazyload.layouts.huggingface.files import SET_FILE
from lazyload.storage.base import Folder
from lazyload.storage.names import is_safe_name

INDEX_FILES = ("model_index.json", "modular_model_index.json")


class SeveralModels(CheckpointError):
    """A path holds a pipeline, which only `convert` takes whole."""

    folder: Folder
    components: dict[str, Folder]


def refuse_pipeline(folder: Folder, loose_files: list[str]) -> None:
    index = next(filter(folder.has, INDEX_FILES), None)
    if index is None:
        return
    names = [name for name in read_json(folder.file(index)) if is_safe_name(name, nested=True)]
    inner = {name: folder.subfolder(name) for name in names if not {"/", "."} & set(name)}
    components = {name: each for name, each in inner.items() if each and each.matches(SET_FILE)}
    if not components:
        return
    beside = f", or one of the files {listing(loose_files)}" if loose_files else ""
    error = SeveralModels(
        f"{folder.path} is a diffusers pipeline, with weights for the components "
        f"{listing(components)}. Pass the folder of one, such as "
        f"{next(iter(components.values())).path}{beside}. `lazyload convert` takes the whole "
        "pipeline, into a folder."
    )
    error.folder, error.components = folder, components
    raise error
