"""A stub snapshot: a local folder in which a framework can choose the files of a remote model.

Configs and tokenizers are copied there. Each weights file is only an empty stub.
"""

from __future__ import annotations

import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any, Mapping
from urllib.parse import quote

from lazyload.api.arguments import parse_path
from lazyload.core.limits import MIB
from lazyload.errors import CheckpointError, UsageError
from lazyload.formats.side_files import read_json
from lazyload.storage import scheme_of, storage_for
from lazyload.storage.base import Folder
from lazyload.storage.names import is_safe_name
from lazyload.storage.reader import Reader

WEIGHTS = (".safetensors", ".bin")
SIDE_FILES = (".json", ".py", ".txt", ".model", ".jinja", ".tiktoken")
MAX_SIDE_BYTES = 64 * MIB
# Given one of these, a hub name is downloaded by the framework, as its user then expects.
DOWNLOAD_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "token", "trust_remote_code",
    "quantization_config", "gguf_file", "offload_folder", "custom_pipeline",
)  # fmt: skip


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
    is_quantized = folder.has("config.json") and "quantization_config" in read_json(
        folder.file("config.json")
    )
    return None if is_quantized else folder


def write_stub_snapshot(
    folder: Folder, subfolder: str, root: Path
) -> dict[str, tuple[Folder, str]]:
    """Gives the file that each stub stands for."""
    for step in filter(None, subfolder.split("/")):
        inner = folder.subfolder(step) if step != ".." else None
        if inner is None:
            raise CheckpointError(f"{folder.path} has no subfolder {step!r}.")
        folder, root = inner, root / step
    root.mkdir(parents=True, exist_ok=True)
    is_pipeline = folder.has("model_index.json")
    parts = [name for name in folder.names if is_pipeline and _is_plain(name)]
    stubs = {}
    for each, place in [(folder, root), *((folder.subfolder(n), root / n) for n in parts)]:
        if each is None:
            continue
        place.mkdir(exist_ok=True)
        names = [name for name in each.names if _is_plain(name)]
        each.for_each(partial(_copy, each, place), [n for n in names if n.endswith(SIDE_FILES)])
        for name in names:
            if name.endswith(WEIGHTS):
                (place / name).touch()
                stubs[str(place / name)] = each, name
    return stubs


def _is_downloaded(name: str, revision: str) -> bool:
    from huggingface_hub import constants, snapshot_download

    try:
        found = snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
    except (OSError, ValueError):
        return bool(constants.HF_HUB_OFFLINE)
    return constants.HF_HUB_OFFLINE or any(p.suffix in WEIGHTS for p in Path(found).rglob("*"))


def _is_plain(name: str) -> bool:
    return is_safe_name(name) and not name.startswith(".")


def _copy(folder: Folder, place: Path, name: str) -> None:
    source = folder.file(name)
    if source.nbytes <= MAX_SIDE_BYTES:
        with Reader(source) as reader, open(place / name, "wb") as file:
            shutil.copyfileobj(reader, file, 4 * MIB)
