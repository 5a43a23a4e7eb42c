"""Which of the files beside the weights travel with them, and which are left out."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, Sequence

from lazyload.core.limits import MIB
from lazyload.core.manifest import Source
from lazyload.core.text import size
from lazyload.errors import CheckpointError
from lazyload.formats.side_files import read_json
from lazyload.layouts import (
    converted,
    dcp,
    deepspeed,
    fsdp,
    megatron,
    nemo,
    pipeline,
    torch_dist,
    zero3,
)
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.huggingface.files import ADAPTER, INDEX_FILE, SET_FILE, TRAINING_FILE
from lazyload.storage.base import Folder
from lazyload.storage.local import LOCAL
from lazyload.storage.names import is_safe_name

MAX_NAMES, MAX_DEPTH = 10_000, 8
MAX_RUN_FILE_BYTES = 64 * MIB  # a run's folder may hold its data too

TRAINING, COPIES = "training state", "other variants, formats or steps"
LINKS, HIDDEN = "links that lead outside the source", "hidden"
UNREADABLE, UNSAFE = "unreadable", "not safe as a file's name"
AMONG_SHARDS = "in a folder of the source's shards"
TOO_LARGE = f"larger than {size(MAX_RUN_FILE_BYTES)}"
TOO_MANY = f"past {MAX_NAMES:,} names or {MAX_DEPTH} levels"

# They describe only how the source's weights were stored, or are made again when needed.
_BOOKKEEPING = re.compile(
    rf"latest|{megatron.TRACKER}|{dcp.METADATA}|{dcp.RANK_METADATA}|fsdp_config\.json"
    r"|checklist\.chk|__pycache__"
)
_TRAINING = re.compile(
    rf"(?!training_args)(?:{TRAINING_FILE})|.*optim_states\.pt|distrib_optim\.pt"
    r"|(optim|extra_state)_world_size_.*"
)
_LOGS = re.compile(r"runs|logs?|wandb|tensorboard")
# Beside the new files, a load could take these instead.
_SHARD = re.compile(
    "|".join((converted.RANK_FILE, deepspeed.RANK_FILE, pipeline.LAYER_FILE, zero3.FILE))
    + "|".join(("", fsdp.RANK_FILE, dcp.DATA_FILE, nemo.RANK_FOLDER, r"mp_rank_[\d_]+"))
    + r"|consolidated\..*|model_weights(\.ckpt)?"
)
_COPY_FOLDER = re.compile(r"(checkpoint|global_step|iter|step|epoch)[-_]?\d+|onnx|openvino|coreml")
_COPY_FILE = re.compile(r"(tf|(diffusion_)?flax|rust|openvino)_model[.-].*|model[\w.-]*\.onnx.*")
_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|bin|ckpt|onnx|onnx_data|gguf|h5|msgpack|tflite|nemo|tar(\..+)?)"
)


@dataclass(frozen=True)
class Surroundings:
    """Where one model's side files lie."""

    folders: Sequence[Folder]  # their files all go to the top, and the first folder's count
    root: Folder  # what the caller gave as the source
    destination: Path
    handled: Collection[str]  # the paths of files and folders that are written in another way
    # Only the libraries of Hugging Face keep more weights beside a model's, such as a small head.
    stem: str = ""
    weights_bytes: int = 0
    is_pipeline: bool = False


@dataclass
class SideFiles:
    carried: dict[str, Source] = field(default_factory=dict)  # by their paths in the destination
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    names_seen: int = 0


def find_side_files(around: Surroundings) -> SideFiles:
    found = SideFiles()
    for folder in around.folders:
        _walk(around, folder, "", found, is_storage=False)
    return found


def _walk(
    around: Surroundings, folder: Folder, prefix: str, found: SideFiles, is_storage: bool
) -> None:
    """A folder that `is_storage` holds the source's own shards, and nothing in it travels."""
    try:
        names = list(folder.names)
    except CheckpointError:
        if prefix and folder.is_on_network:  # the folder above could be listed
            raise
        found.left_out[prefix or "whatever else the folder holds"] = UNREADABLE
        return
    found.names_seen += len(names)
    if prefix and (found.names_seen > MAX_NAMES or prefix.count("/") > MAX_DEPTH):
        found.left_out[prefix] = TOO_MANY
        return
    if len(names) > MAX_NAMES:
        found.left_out[f"{names[MAX_NAMES]} and all after it"] = TOO_MANY
    names = [name for name in names[:MAX_NAMES] if not _is_skipped(around, folder, name)]
    entries = folder.for_each(lambda name: _look(around, folder, name, not prefix), names)
    for name, entry in zip(names, entries):
        path = prefix + name
        if isinstance(entry, Folder):
            holds_own = any(own.startswith(f"{entry.path}/") for own in around.handled)
            reason = None if holds_own else _folder_reason(around, entry)
            if reason:
                found.left_out[f"{path}/"] = reason
            else:
                _walk(around, entry, f"{path}/", found, is_storage or holds_own)
        elif isinstance(entry, str):
            found.left_out[path] = entry
        elif is_storage:
            found.left_out[path] = AMONG_SHARDS
        else:
            found.carried.setdefault(path, entry)


def _is_skipped(around: Surroundings, folder: Folder, name: str) -> bool:
    path = posixpath.join(folder.path, name)
    if path in around.handled or any(path == other.path for other in around.folders):
        return True
    if _BOOKKEEPING.fullmatch(name) or (name == torch_dist.BACKENDS and folder.has(dcp.METADATA)):
        return True
    is_local = folder.tree is LOCAL and is_safe_name(name)
    return is_local and os.path.realpath(path) == os.path.realpath(around.destination)


def _look(around: Surroundings, folder: Folder, name: str, is_top: bool) -> Folder | Source | str:
    """What a name stands for, or else why it is left out."""
    if not is_safe_name(name):
        return UNSAFE
    if name.startswith("."):
        return HIDDEN
    path, tops = posixpath.join(folder.path, name), (around.root, *around.folders)
    if folder.tree is LOCAL and not any(_leads_inside(path, top.path) for top in tops):
        return LINKS
    if folder.tree is LOCAL and not os.access(path, os.R_OK):
        return UNREADABLE
    try:
        entry = folder.subfolder(name) or folder.file(name)
    except CheckpointError:
        if folder.is_on_network:  # it may well be there at the next try
            raise
        return UNREADABLE
    if isinstance(entry, Folder):
        return entry
    return _file_reason(around, name, entry.nbytes, is_top) or entry


def _file_reason(around: Surroundings, name: str, nbytes: int, is_top: bool) -> str | None:
    if _TRAINING.fullmatch(name):
        return TRAINING
    if _SHARD.fullmatch(name) or _COPY_FILE.fullmatch(name):
        return COPIES
    is_weights = _WEIGHTS.fullmatch(name) and not name.startswith("training_args.")
    if not (around.stem or around.is_pipeline):
        if is_weights or re.fullmatch(INDEX_FILE, name):
            return COPIES
        return TOO_LARGE if nbytes > MAX_RUN_FILE_BYTES else None
    if not is_top:
        return None
    if re.fullmatch(SET_FILE, name):
        return None if name.startswith(ADAPTER) and around.stem != ADAPTER else COPIES
    # A copy in half the precision is half as large. A head or a projector is far smaller.
    is_copy = around.is_pipeline or nbytes > max(around.weights_bytes // 3, MIB)
    return COPIES if is_weights and is_copy else None


def _folder_reason(around: Surroundings, folder: Folder) -> str | None:
    if _LOGS.fullmatch(folder.name):
        return TRAINING
    if _COPY_FOLDER.fullmatch(folder.name) or _SHARD.fullmatch(folder.name):
        return COPIES
    try:
        if folder.has("latest") or any(map(_SHARD.fullmatch, folder.names)):
            return COPIES
        own = _architectures(folder) if folder.matches(SET_FILE) else None
        return COPIES if own and own == _architectures(around.folders[0]) else None
    except CheckpointError:  # the walk says what can't be read
        return None


def _architectures(folder: Folder) -> object:
    config = read_json(folder.file(HF_CONFIG)) if folder.has(HF_CONFIG) else {}
    return config.get("architectures")


def _leads_inside(path: str, root: str) -> bool:
    """In the hub's cache, each file is a link into a folder `blobs` above its snapshot."""
    target, top = Path(os.path.realpath(path)), Path(os.path.realpath(root))
    is_blob = target.parent.name == "blobs" and target.parents[1] / "snapshots" in top.parents
    return top in target.parents or is_blob
