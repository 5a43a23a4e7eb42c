"""The safetensors `__metadata__` that a conversion passes on."""

from __future__ import annotations

import json
import re
from typing import Collection

from lazyload.core.text import listing
from lazyload.planning.catalog import Catalog
from lazyload.planning.specs import Target

# kohya's and ModelSpec's hashes of a file's tensor data.
HASHES = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


def _source_metadata(catalog: Catalog) -> tuple[dict[str, str], list[str]]:
    """The entries of all the source's files, and the keys on which those files disagree."""
    values: dict[str, set[str]] = {}
    for shard in catalog.layout.all_shards():
        for file in shard.files:
            for key, value in (file.annotations or {}).items():
                values.setdefault(key, set()).add(
                    value if type(value) is str else json.dumps(value)
                )
    agreed = {key: min(texts) for key, texts in values.items() if len(texts) == 1}
    if agreed.get("format") == "pt":  # the writer's default
        del agreed["format"]
    return agreed, [key for key, texts in values.items() if len(texts) > 1]


def output_metadata(
    catalog: Catalog, target: Target, has_header: bool, is_sharded: bool
) -> tuple[dict[str, str], list[str]]:
    """The entries for every new file, and warnings about them."""
    entries, disputed = _source_metadata(catalog)
    notes = []
    if disputed:
        notes.append(f"its files disagree on the metadata {listing(disputed)}, which is left out")
    if not entries:
        return {}, notes
    if not has_header:
        return {}, [*notes, f"--format pt has no place for the metadata {listing(entries)}"]
    changed = _changed_names(catalog, target)
    if changed or is_sharded:
        entries = {key: text for key, text in entries.items() if key not in HASHES}
    modules = {name.rpartition(".")[0] for name in changed} - {""}
    stale = [key for key, text in entries.items() if _names(f"{key} {text}", changed, modules)]
    if stale:
        notes.append(
            f"the metadata {listing(stale)} is copied as it is, but describes tensors that this "
            "conversion renames, changes or leaves out. Check that its library still loads them"
        )
    return entries, notes


def _changed_names(catalog: Catalog, target: Target) -> set[str]:
    specs, files = catalog.specs(0, target), catalog.layout.shard(0).files
    return {
        name
        for file in files
        if file.annotations
        for name, tensor in file.payload.items()
        if name not in specs or (specs[name].dtype, specs[name].shape) != tensor[:2]
    }


def _names(text: str, tensors: Collection[str], modules: Collection[str]) -> bool:
    """ComfyUI names a tensor's module, and torchao the parameter that the tensor is a part of."""
    words = {word for word in re.findall(r"[\w.]+", text) if not word[0].isdigit()}
    return any(w in tensors or w in modules or w.rpartition(".")[0] in modules for w in words)
