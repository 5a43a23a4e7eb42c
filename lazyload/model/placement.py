"""Where each of a model's tensors will live, and the requests that fill them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lazyload.core.dtypes import DType
from lazyload.core.expression import Quantized, cast
from lazyload.core.extension import native
from lazyload.core.slicing import crop
from lazyload.errors import UsageError
from lazyload.model.aliases import Alias, find_aliases
from lazyload.model.match import Match
from lazyload.model.report import LoadReport, mismatch
from lazyload.model.tensors import SHAPELESS, ModelTensor
from lazyload.planning.requests import Request
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory, places
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def keeps(self, entry: ModelTensor) -> bool:
        """Whether the tensor's memory can be filled as it is."""
        return self == (entry.tensor.device, entry.tensor.dtype) and entry.is_writable

    def allocate(self, old: torch.Tensor) -> torch.Tensor:
        """In the old tensor's memory format, such as channels_last."""
        if is_dtensor(old):
            return memory.empty_like(old, dtype=self.dtype, device=self.device)
        strides = None if old.is_contiguous() else _dense_like(old).stride()
        return memory.empty(old.shape, self.dtype, self.device, strides)


@dataclass(frozen=True)
class Wanted:
    placements: dict[ModelTensor, Placement]  # of all that have values, or will get them
    shapeless: dict[ModelTensor, Placement]  # those of lazy modules
    aliases: dict[ModelTensor, Alias | None]
    requests: list[Request]  # for `Match.loaded`, and then for `on_host`
    on_host: dict[str, TensorSpec]  # the tensors of extra states, and long tables
    other_needs: list[tuple[str, int]]  # of tensors that are only moved or cast


def model_requests(match: Match, device: torch.device | None, dtype: DType | None) -> Wanted:
    # Asked only for meta tensors: it starts CUDA, which a model on the host may not want.
    default_device = lru_cache(maxsize=None)(devices.resolve_device)
    placements, shapeless = {}, {}
    for entry in match.tensors:
        old, spec = entry.tensor, match.loaded.get(entry)
        if entry.fault == SHAPELESS:
            where = device or (default_device(None) if old.device.type == "meta" else old.device)
            is_float = old.dtype.is_floating_point
            to = devices.torch_dtype(dtype, "dtype") if dtype and is_float else old.dtype
            shapeless[entry] = Placement(where, to)
        if entry.fault:
            continue
        if spec or not old.is_meta or entry in match.long_tables or entry in match.pending:
            where = device or (default_device(_mesh_device(old)) if old.is_meta else old.device)
            placements[entry] = Placement(where, _new_dtype(old, spec, dtype))
    _refuse_to_replace_wrappers(match.source, placements)
    aliases = find_aliases(
        (e for e in match.tensors if e not in match.loaded and e not in match.pending),
        (entry for entry in match.loaded if not placements[entry].keeps(entry)),
    )
    placements = {entry: to for entry, to in placements.items() if not aliases.get(entry)}

    requests: list[Request] = []
    for entry, spec in match.loaded.items():
        if is_dtensor(entry.tensor):
            requests += _shard_requests(entry, spec, placements[entry])
        else:
            requests.append(_request(entry, spec, placements[entry]))
    on_host = {**match.extra_specs, **{spec.name: spec for spec in match.long_tables.values()}}
    requests += places.request_new(list(on_host.values()), devices.CPU)
    other_needs = [
        (str(placement.device), _growth_bytes(entry, placement))
        for entry, placement in placements.items()
        if entry not in match.loaded
    ]
    return Wanted(placements, shapeless, aliases, requests, on_host, other_needs)


def _mesh_device(tensor: Any) -> str | None:
    return tensor.device_mesh.device_type if is_dtensor(tensor) else None


def _new_dtype(old: torch.Tensor, spec: TensorSpec | None, wanted: DType | None) -> torch.dtype:
    if not wanted:
        return old.dtype
    if not spec:
        follows = isinstance(old, torch.nn.Parameter) and old.is_floating_point()
        return devices.torch_dtype(wanted, "dtype") if follows else old.dtype
    if spec.dtype.kind != "float" or type(spec.tensor) is Quantized:
        return old.dtype
    if spec.dtype is not wanted and old.element_size() > spec.dtype.itemsize:
        return old.dtype  # a stored scale, which the model's dtype holds as well
    return devices.torch_dtype(spec.dtype, spec.name)


def _refuse_to_replace_wrappers(source: str, placements: dict[ModelTensor, Placement]) -> None:
    faults = [
        f"{entry.name}: only a {type(entry.tensor).__name__} knows how to make another, so it "
        "can't be moved, cast, untied or taken off the meta device here; do that first"
        for entry, placement in placements.items()
        if memory.is_wrapper(entry.tensor)
        and not (placement.keeps(entry) or is_dtensor(entry.tensor))
    ]
    if faults:
        raise mismatch(source, LoadReport([], []), faults, has_common_names=True)


def _request(entry: ModelTensor, spec: TensorSpec, placement: Placement) -> Request:
    old, held_bytes = entry.tensor, _held_bytes(entry, placement)
    dtype = devices.dtype_of(placement.dtype) or spec.dtype
    if held_bytes and old.device.type == "cpu" and not memory.is_wrapper(old):
        held_bytes = native.resident_bytes(old.data_ptr(), held_bytes)  # not the untouched pages
    if placement.keeps(entry):
        return Request(
            spec.name, cast(spec.tensor, dtype), places.place_of(entry.target, held_bytes)
        )
    place = places.new_place(placement.device, held_bytes)
    if not old.is_contiguous():
        place = places.with_strides(place, _dense_like(old), dtype.itemsize)
    return Request(spec.name, cast(spec.tensor, dtype), place)


def _shard_requests(entry: ModelTensor, spec: TensorSpec, placement: Placement) -> list[Request]:
    if type(spec.tensor) is Quantized:
        raise UsageError(f"{entry.name} is a DTensor, which quantize can't fill.")
    dtype = devices.dtype_of(placement.dtype) or spec.dtype
    place = places.new_place(placement.device, _held_bytes(entry, placement))
    return [
        Request(spec.name, cast(crop(spec.tensor, box), dtype), place)
        for box, _ in local_boxes(entry.tensor)
    ]


def _dense_like(tensor: torch.Tensor) -> torch.Tensor:
    return memory.empty_like(tensor, device="meta")


def _held_bytes(entry: ModelTensor, placement: Placement) -> int:
    tensor = local_tensor(entry.tensor)
    is_held = tensor.device == placement.device and entry.is_writable
    return tensor.numel() * tensor.element_size() if is_held else 0


def _growth_bytes(entry: ModelTensor, placement: Placement) -> int:
    tensor = local_tensor(entry.tensor)
    if placement == (tensor.device, tensor.dtype):
        return 0
    nbytes = tensor.numel() * memory.element_bytes(placement.dtype)
    return max(nbytes - _held_bytes(entry, placement), 0)
