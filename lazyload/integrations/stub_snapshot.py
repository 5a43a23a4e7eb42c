"""A stub snapshot: a local folder in which a framework can choose the files of a remote model.

Configs and tokenizers are copied there. Each weights file is an empty stub, until the framework
must read it by itself.
"""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, Tuple
from urllib.parse import quote

from lazyload.api.arguments import parse_path
from lazyload.core.limits import MIB
from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError, UsageError
from lazyload.formats.side_files import read_json
from lazyload.layouts.side_files import find_configs, name_reason
from lazyload.storage import scheme_of, storage_for
from lazyload.storage.base import Folder
from lazyload.storage.hub import HubStorage
from lazyload.storage.reader import Reader

WEIGHTS = (".safetensors", ".bin")
# Given one of these, a hub name is downloaded by the framework, as its user then expects.
DOWNLOAD_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "token", "trust_remote_code",
    "quantization_config", "gguf_file", "offload_folder", "custom_pipeline",
)  # fmt: skip
# Quantizers that open no weights file before the load, where lazyload would not see it.
_WAITING_METHODS = ("bitsandbytes", "compressed-tensors", "fp8")
_TENSOR_FILES = (*WEIGHTS, ".pt", ".pth", ".ckpt", ".npy", ".npz")
_MAIN_WEIGHTS = re.compile(r"(model|(diffusion_)?pytorch_model|consolidated)\b")
_MAX_EXTRA_FILES, _MAX_EXTRA_BYTES = 8, 16 * MIB

Stubs = Dict[str, Tuple[Folder, str]]  # from a stub's path to the remote file that it stands for


def remote_folder(path: str, options: Mapping[str, Any]) -> Folder | None:
    """None where the framework is to find the files by itself."""
    if scheme_of(path):
        url = parse_path(path)
        if not storage_for(url).is_folder(url):
            raise UsageError(
                f"{url} is no folder that can be listed. from_pretrained takes the s3:// or hf:// "
                "URL of the folder that holds the config."
            )
        return Folder(storage_for(url), url)
    if os.path.lexists(path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        return None
    revision = options.get("revision") or "main"
    if any(map(options.get, DOWNLOAD_OPTIONS)) or _is_downloaded(path, revision):
        return None
    url = parse_path(f"hf://{path}@{quote(revision, safe='')}")
    folder = Folder(storage_for(url), url)
    return None if _opens_files(_quantization(folder)) else folder


def write_stub_snapshot(folder: Folder, subfolder: str, root: Path) -> Stubs:
    for step in filter(None, subfolder.split("/")):
        inner = folder.subfolder(step) if step != ".." else None
        if inner is None:
            raise CheckpointError(f"{folder.path} has no subfolder {step!r}.")
        folder, root = inner, root / step
    root.mkdir(parents=True, exist_ok=True)
    is_pipeline = folder.has("model_index.json")
    parts = [name for name in folder.names if is_pipeline and not name_reason(name)]
    stubs = {}
    for each, place in [(folder, root), *((folder.subfolder(n), root / n) for n in parts)]:
        if each is None:
            continue
        place.mkdir(exist_ok=True)
        each.for_each(partial(_copy, place), find_configs(each).items())
        for name in each.names:
            if name.endswith(_TENSOR_FILES) and not name_reason(name):
                (place / name).touch()
                stubs[str(place / name)] = each, name
    return stubs


def opened_directly(stubs: Stubs, quantization: object) -> list[str]:
    """The stubs that a quantizer or a model's own code may open, out of lazyload's sight."""
    extra = [path for path, (_, name) in stubs.items() if not _MAIN_WEIGHTS.match(name)]
    few = extra if len(extra) <= _MAX_EXTRA_FILES else []
    small = [p for p in few if stubs[p][0].file(stubs[p][1]).nbytes <= _MAX_EXTRA_BYTES]
    folders = {folder for folder, _ in stubs.values()}
    quantized = {f for f in folders if _opens_files(quantization) or _opens_files(_quantization(f))}
    packed = [p for p in stubs if stubs[p][0] in quantized and p.endswith(".safetensors")]
    adapters = [path for path in extra if stubs[path][1].startswith("adapter_model.")]
    return small + packed + adapters


def download(stubs: Stubs, paths: Iterable[str]) -> None:
    """Replaces any of `paths` that are stubs by their files. The hub's go to its usual cache."""
    for path in map(os.path.abspath, paths):
        if path not in stubs:
            continue
        folder, name = stubs[path]
        if isinstance(folder.tree, HubStorage):
            cached = folder.tree.download(posixpath.join(folder.path, name))
            os.unlink(path)
            os.symlink(cached, path)
        else:
            with Reader(folder.file(name)) as reader, open(path, "wb") as file:
                shutil.copyfileobj(reader, file, 4 * MIB)
        del stubs[path]


def _quantization(folder: Folder) -> object:
    config = read_json(folder.file("config.json")) if folder.has("config.json") else {}
    return config.get("quantization_config")


def _opens_files(quantization: Any) -> bool:
    """It is a dict from a config, or the framework's own object."""
    settings = (
        quantization if isinstance(quantization, dict) else getattr(quantization, "__dict__", {})
    )
    return quantization is not None and settings.get("quant_method") not in _WAITING_METHODS


def _is_downloaded(name: str, revision: str) -> bool:
    from huggingface_hub import constants, snapshot_download

    try:
        found = snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
    except (OSError, ValueError):
        return bool(constants.HF_HUB_OFFLINE)
    names = (path.name for path in Path(found).rglob("*") if path.suffix in WEIGHTS)
    return constants.HF_HUB_OFFLINE or any(map(_MAIN_WEIGHTS.match, names))


def _copy(place: Path, config: tuple[str, Source]) -> None:
    name, source = config
    with Reader(source) as reader, open(place / name, "wb") as file:
        shutil.copyfileobj(reader, file, 4 * MIB)
