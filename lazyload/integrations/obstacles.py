"""What keeps a framework's model from taking streamed weights, whichever framework it is."""

from __future__ import annotations

import os
import re
from typing import Any, Mapping

import torch

from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.planning.specs import TensorSpecs
from lazyload.quantization.packed import packed_names
from lazyload.resources.memory import host_pools
from lazyload.runtime.dtensor import local_tensor


def refuse_quantized(model: torch.nn.Module, source: str, specs: TensorSpecs) -> None:
    """Without a quantizer, a framework would cast such weights to floats and drop their scales."""
    scales = packed_names({name: spec.tensor for name, spec in specs.items()})
    if not scales:
        return
    wanted = set(map(_in_layer, model.state_dict()))
    unserved = wanted - {_in_layer(name) for name in specs if specs[name].dtype.kind == "float"}
    for scale in sorted(scales):
        weight = re.sub(r"(\.weight)?\.[^.]*$", ".weight", scale)
        if _in_layer(weight) in unserved and _in_layer(scale) not in wanted:
            raise CheckpointError(
                f"{source} holds quantized weights, but its config names no quantization, and "
                f"{type(model).__name__} has no place for scales such as {listing([scale])}. Load "
                "the unquantized checkpoint, or restore the config's quantization_config. For "
                "lazyload's int8 and int4, use load_into with a model that has the scales."
            )


def fits_host(model: torch.nn.Module, device_map: Mapping[str, Any] | None) -> bool:
    """Whether the host can hold the parameters that go to the CPU, once for each local rank."""
    places = {"": "cpu"} if device_map is None else device_map
    on_cpu = tuple(f"{name}.".lstrip(".") for name, to in places.items() if str(to) == "cpu")
    nbytes = sum(
        local_tensor(parameter).nbytes
        for name, parameter in model.named_parameters()
        if f"{name}.".startswith(on_cpu)
    )
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return all(nbytes * ranks <= pool.free_bytes for pool in host_pools())


def _in_layer(name: str) -> str:
    """A tensor's name from its layer's number on. Frameworks often rename what comes before."""
    return re.sub(r"^.*\.(?=\d+\.)", "", name)
