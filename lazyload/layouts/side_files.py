"""Which of the files beside the weights go with them, and why the others are left out."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field
from typing import Collection, Sequence

from lazyload.core.limits import MIB
from lazyload.core.manifest import Source
from lazyload.core.text import size
from lazyload.core.training_state import is_optimizer_key, is_training_file
from lazyload.errors import CheckpointError
from lazyload.formats.side_files import read_json
from lazyload.layouts import converted, dcp, dcp_safetensors, deepspeed, fsdp, megatron
from lazyload.layouts.base import CONFIG_FILES
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.deepspeed import pipeline, universal, zero3
from lazyload.layouts.huggingface.files import ADAPTER, INDEX_FILE, SET_FILE, TRAINING_ARGS
from lazyload.layouts.megatron import nemo, torch_dist
from lazyload.storage.base import Folder, Storage
from lazyload.storage.local import LOCAL
from lazyload.storage.names import is_safe_name

MAX_NAMES, MAX_DEPTH = 10_000, 8
MAX_FILE_BYTES = 64 * MIB  # outside a Hugging Face folder, a larger file is likely a data set
CONFIG_SUFFIXES = (".json", ".py", ".txt", ".model", ".jinja", ".tiktoken")

TRAINING, COPIES = "training state", "other variants, formats or steps"
LINKS, HIDDEN = "links that lead outside the source", "hidden"
UNREADABLE, UNSAFE = "unreadable", "not safe as a file's name"
AMONG_SHARDS = "in a folder of the source's shards"
TOO_LARGE = f"larger than {size(MAX_FILE_BYTES)}"
TOO_MANY = f"past {MAX_NAMES:,} names or {MAX_DEPTH} levels"

# They describe only how the source's weights were stored, or are made again when needed.
_BOOKKEEPING = re.compile(
    rf"latest|{megatron.TRACKER}|{dcp.METADATA}|{dcp.RANK_METADATA}|fsdp_config\.json"
    rf"|{universal.TRACKER}|checklist\.chk|__pycache__"
)
_LOGS = re.compile(r"runs|logs?|wandb|tensorboard")
# Beside the new files, a load could take these instead.
_SHARD = re.compile(
    "|".join((converted.RANK_FILE, deepspeed.RANK_FILE, pipeline.LAYER_FILE, zero3.FILE))
    + "|".join(("", fsdp.RANK_FILE, dcp.DATA_FILE, nemo.RANK_FOLDER, r"mp_rank_[\d_]+"))
    + "|".join(("", deepspeed.EXPERT_FILE, dcp_safetensors.FILE))
    + r"|consolidated\..*|model_weights(\.ckpt)?"
)
_COPY_FOLDER = re.compile(r"(checkpoint|global_step|iter|step|epoch)[-_]?\d+|onnx|openvino|coreml")
_COPY_FILE = re.compile(r"(tf|(diffusion_)?flax|rust|openvino)_model[.-].*|model[\w.-]*\.onnx.*")
_WEIGHTS = re.compile(
    r".*\.(safetensors|pt|pth|bin|ckpt|onnx|onnx_data|gguf|h5|msgpack|tflite|nemo|tar(\..+)?)"
)


@dataclass(frozen=True)
class Search:
    """Where one model's side files lie."""

    folders: Sequence[Folder]  # their files all go to the top; the first folder's win
    root: Folder  # what the caller gave as the source
    destination: str  # it may lie inside the source
    handled: Collection[str]  # the paths of files and folders that are written in another way
    # Only the libraries of Hugging Face keep more weights beside a model's, such as a small head.
    stem: str = ""
    weights_bytes: int = 0
    is_pipeline: bool = False

    @property
    def walked(self) -> list[Folder]:
        """Not the folder above the source, unless both lie in one archive."""
        return [
            folder
            for folder in self.folders
            if f"{folder.path}/".startswith(f"{self.root.path}/")
            or not isinstance(folder.tree, Storage)
        ]


@dataclass
class SideFiles:
    copied: dict[str, Source] = field(default_factory=dict)  # by their paths in the destination
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    paths: set[str] = field(default_factory=set)  # of all that was seen, copied or not
    names_seen: int = 0


def find_side_files(search: Search) -> SideFiles:
    """Well-known configs are asked for by name, since not every folder is listed."""
    found = SideFiles()
    for folder in search.folders:
        for name in filter(folder.has, CONFIG_FILES):
            found.copied.setdefault(name, folder.file(name))
            found.paths.add(posixpath.join(folder.path, name))
    for folder in search.walked:
        _walk(search, folder, "", found, has_shards=False)
    return found


def find_configs(folder: Folder) -> dict[str, Source]:
    """The side files that a framework may read: configs, indexes, tokenizers and code."""
    names = [n for n in folder.names if n.endswith(CONFIG_SUFFIXES) and not name_reason(n)]
    files = zip(names, folder.for_each(folder.file, names))
    return {name: source for name, source in files if source.nbytes <= MAX_FILE_BYTES}


def name_reason(name: str) -> str | None:
    """Why nothing of this name is ever copied."""
    if not is_safe_name(name):
        return UNSAFE
    return HIDDEN if name.startswith(".") else None


def _walk(search: Search, folder: Folder, prefix: str, found: SideFiles, has_shards: bool) -> None:
    """Nothing is copied from a folder that `has_shards` of the source."""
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
    found.paths.update(posixpath.join(folder.path, name) for name in names[:MAX_NAMES])
    names = [name for name in names[:MAX_NAMES] if not _is_skipped(search, folder, name)]
    entries = folder.for_each(lambda name: _look(search, folder, name, not prefix), names)
    for name, entry in zip(names, entries):
        path = prefix + name
        if isinstance(entry, Folder):
            holds_own = any(own.startswith(f"{entry.path}/") for own in search.handled)
            reason = None if holds_own else _folder_reason(search, entry)
            if reason:
                found.left_out[f"{path}/"] = reason
            else:
                _walk(search, entry, f"{path}/", found, has_shards or holds_own)
        elif isinstance(entry, str):
            found.left_out[path] = entry
        elif has_shards:
            found.left_out[path] = AMONG_SHARDS
        else:
            found.copied.setdefault(path, entry)


def _is_skipped(search: Search, folder: Folder, name: str) -> bool:
    path = posixpath.join(folder.path, name)
    if path in search.handled or any(path == other.path for other in search.walked):
        return True
    if _BOOKKEEPING.fullmatch(name) or (name == torch_dist.BACKENDS and folder.has(dcp.METADATA)):
        return True
    is_local = folder.tree is LOCAL and is_safe_name(name)
    return is_local and LOCAL.resolve(path) == LOCAL.resolve(search.destination)


def _look(search: Search, folder: Folder, name: str, is_top: bool) -> Folder | Source | str:
    """What a name stands for, or else why it is left out."""
    reason = name_reason(name)
    if reason:
        return reason
    path, tops = posixpath.join(folder.path, name), (search.root, *search.walked)
    if folder.tree is LOCAL and not any(_leads_inside(path, top.path) for top in tops):
        return LINKS
    if folder.tree is LOCAL and not LOCAL.is_readable(path):
        return UNREADABLE
    try:
        entry = folder.subfolder(name) or folder.file(name)
    except CheckpointError:
        if folder.is_on_network:  # it may well be there at the next try
            raise
        return UNREADABLE
    if isinstance(entry, Folder):
        return entry
    return _file_reason(search, name, entry.nbytes, is_top) or entry


def _file_reason(search: Search, name: str, nbytes: int, is_top: bool) -> str | None:
    if is_training_file(name):
        return TRAINING
    if _SHARD.fullmatch(name) or _COPY_FILE.fullmatch(name):
        return COPIES
    is_weights = _WEIGHTS.fullmatch(name) and not name.startswith(TRAINING_ARGS)
    if not (search.stem or search.is_pipeline):
        if is_weights or re.fullmatch(INDEX_FILE, name):
            return COPIES
        return TOO_LARGE if nbytes > MAX_FILE_BYTES else None
    if not is_top:
        return None
    if re.fullmatch(SET_FILE, name):
        return None if name.startswith(ADAPTER) and search.stem != ADAPTER else COPIES
    # A copy in half the precision is half as large. A head or a projector is far smaller.
    is_copy = search.is_pipeline or nbytes > max(search.weights_bytes // 3, MIB)
    return COPIES if is_weights and is_copy else None


def _folder_reason(search: Search, folder: Folder) -> str | None:
    if _LOGS.fullmatch(folder.name) or is_optimizer_key(folder.name):
        return TRAINING
    if _COPY_FOLDER.fullmatch(folder.name) or _SHARD.fullmatch(folder.name):
        return COPIES
    try:
        if folder.has("latest") or any(map(_SHARD.fullmatch, folder.names)):
            return COPIES
        own = _architectures(folder) if folder.matches(SET_FILE) else None
        return COPIES if own and own == _architectures(search.walked[0]) else None
    except CheckpointError:  # the walk says what can't be read
        return None


def _architectures(folder: Folder) -> object:
    config = read_json(folder.file(HF_CONFIG)) if folder.has(HF_CONFIG) else {}
    return config.get("architectures")


def _leads_inside(path: str, root: str) -> bool:
    """The hub's cache links to a repository's `blobs/HASH`, or to the shared `blobs/XX/HASH`."""
    target, top = LOCAL.resolve(path), LOCAL.resolve(root)
    repositories = [folder.parent for folder in top.parents if folder.name == "snapshots"]
    return top in target.parents or any(
        target.parent in (repository / "blobs", repository.parent / "blobs" / target.name[:2])
        for repository in repositories
    )
