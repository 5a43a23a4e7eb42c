"""One model as several safetensors files with an index, in the manner of Hugging Face."""

from __future__ import annotations

import json
from typing import Any, Mapping

from lazyload.core.expression import Expression, Quantized
from lazyload.layouts.huggingface.files import part_file


def split_into_files(
    tensors: Mapping[str, Expression], max_bytes: int, stem: str
) -> dict[str, list[str]]:
    """A tensor above the limit gets a file of its own. The results of one read stay together."""
    units: list[list[str]] = []
    for name, tensor in tensors.items():
        if type(tensor) is Quantized and not tensor.is_codes:
            units[-1].append(name)
        else:
            units.append([name])
    groups: list[list[str]] = []
    free_bytes = 0
    for unit in units:
        nbytes = sum(tensors[name].nbytes for name in unit)
        if nbytes > free_bytes or not groups:
            groups.append([])
            free_bytes = max_bytes
        groups[-1] += unit
        free_bytes -= nbytes
    return {part_file(part, len(groups), stem): names for part, names in enumerate(groups)}


def encode_index(
    tensors: Mapping[str, Expression], files: Mapping[str, list[str]], **metadata: Any
) -> bytes:
    metadata["total_size"] = sum(tensor.nbytes for tensor in tensors.values())
    weight_map = {name: file for file, names in files.items() for name in names}
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2).encode()
