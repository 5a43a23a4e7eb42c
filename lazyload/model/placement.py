"""Where each of a model's tensors will live, and the requests that fill them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Dict, Iterator, NamedTuple

import torch

from lazyload.core.dtypes import DType
from lazyload.core.expression import Quantized, cast
from lazyload.core.extension import native
from lazyload.core.manifest import Shape
from lazyload.core.slicing import crop
from lazyload.core.strides import Box, box_at
from lazyload.errors import UsageError
from lazyload.model.aliases import Alias, find_aliases
from lazyload.model.match import Match
from lazyload.model.report import refusal
from lazyload.model.tensors import SHAPELESS, ModelTensor
from lazyload.model.wiring import wiring_faults
from lazyload.planning.requests import HOST, Plan, Request, plan_reads
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory, places, torch_private
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor

META = torch.device("meta")
Examples = Dict[object, torch.Tensor]  # to make another like one of these is quicker


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def converts(self, entry: ModelTensor) -> bool:
        return self != (entry.tensor.device, entry.tensor.dtype)

    def allocate(self, old: torch.Tensor, examples: Examples | None = None) -> torch.Tensor:
        """In the old tensor's memory format, such as channels_last."""
        if old.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(old.is_inference()):  # or it could not be trained
                return self.allocate(old)
        if is_dtensor(old):
            return memory.empty_like(old, dtype=self.dtype, device=self.device)
        strides = None if old.is_contiguous() else _dense_like(old).stride()
        examples, key = {} if examples is None else examples, (self, old.shape, strides)
        if key in examples:
            return memory.empty_like(examples[key])
        examples[key] = memory.empty(old.shape, self.dtype, self.device, strides)
        return examples[key]


@dataclass(frozen=True)
class Wanted:
    placements: dict[ModelTensor, Placement]  # of all that have values, or may get them
    replaced: set[ModelTensor]  # those of them whose memory can't be filled as it is
    shapeless: dict[ModelTensor, Placement]  # those of lazy modules
    aliases: dict[ModelTensor, Alias | None]
    requests: list[Request]  # for the parts of what no hook can change, and then for `on_host`
    on_host: dict[str, TensorSpec]  # the tensors of extra states, and long tables
    plan: Plan  # those requests, and what the hooks are likely to read and need


def model_requests(match: Match, device: torch.device | None, dtype: DType | None) -> Wanted:
    """Changes nothing in the model."""
    # Asked only for meta tensors: it starts CUDA, which a model on the host may not want.
    default_device = lru_cache(maxsize=None)(devices.resolve_device)
    placements: dict[ModelTensor, Placement] = {}
    shapeless: dict[ModelTensor, Placement] = {}
    blank = set(match.blank)
    for entry in match.tensors:
        old, spec = entry.tensor, match.loaded.get(entry)
        is_meta = old.device == META
        may_load = spec or entry in match.long_tables or entry in match.hooked or entry in blank
        if (may_load or not is_meta) and entry.fault in ("", SHAPELESS):
            where = device or (default_device(_home(entry)) if is_meta else old.device)
            chosen = shapeless if entry.fault else placements
            chosen[entry] = Placement(where, _new_dtype(entry, spec, dtype))
    converted = {entry for entry, placement in placements.items() if placement.converts(entry)}
    replaced = converted | {entry for entry in placements if not entry.is_writable}
    if faults := list(wiring_faults(match.model, match.tensors, converted, replaced)):
        raise refusal(match.source, faults)
    aliases = find_aliases(
        (e for e in match.tensors if e not in match.loaded and e not in match.hooked),
        (e for e in placements if e in replaced and (e in match.loaded or e in match.hooked)),
    )
    placements = {entry: to for entry, to in placements.items() if not aliases.get(entry)}

    requests: list[Request] = []
    expected = [  # they go into tensors that are counted below
        Request(name, spec.tensor, HOST._replace(held_bytes=spec.nbytes))
        for name, spec in match.unmatched_specs.items()
    ]
    for entry, spec in match.loaded.items():
        if entry not in match.computed:
            group = expected if entry in match.hooked else requests
            group += requests_for(entry, spec, placements[entry], entry not in replaced)
    on_host = {**match.extra_specs, **{spec.name: spec for spec in match.long_tables.values()}}
    requests += places.request_new(list(on_host.values()), devices.CPU)
    other_needs = [
        (str(placement.device), _growth_bytes(entry, placement))
        for entry, placement in placements.items()
        if entry in converted and (entry not in match.loaded or entry in match.computed)
    ]
    plan = plan_reads(requests + expected, other_needs)
    return Wanted(placements, replaced, shapeless, aliases, requests, on_host, plan)


def parts_of(
    tensor: torch.Tensor, local: torch.Tensor | None = None, within: Box | None = None
) -> list[tuple[Box | None, torch.Tensor]]:
    """What to write to, each with the box of the whole tensor that it takes; None for all of it.

    `local` stands in for the tensor's own memory. `within` is the box that is to be written.
    """
    if within is not None:
        parts = (_clipped(*part, tensor.shape, within) for part in parts_of(tensor, local))
        return [(box, part) for box, part in parts if part.numel()]
    local = local_tensor(tensor) if local is None else local
    local = local if memory.is_wrapper(local) or local.is_meta else local.data
    if not is_dtensor(tensor):
        return [(None, local)]
    boxes = local_boxes(tensor)
    return [(box, local if len(boxes) == 1 else local[place]) for box, place in boxes]


def stored_box(entry: ModelTensor, spec: TensorSpec) -> Box | None:
    """None, unless the model's vocabulary is larger than the checkpoint's."""
    return None if spec.shape == entry.tensor.shape else box_at((0,) * len(spec.shape), spec.shape)


def _clipped(
    box: Box | None, part: torch.Tensor, shape: Shape, within: Box
) -> tuple[Box, torch.Tensor]:
    box = box or box_at((0,) * len(shape), shape)
    starts = [max(own.start, cut.start) for own, cut in zip(box, within)]
    lengths = [max(min(o.stop, c.stop) - at, 0) for o, c, at in zip(box, within, starts)]
    inside = box_at(tuple(at - own.start for at, own in zip(starts, box)), tuple(lengths))
    return box_at(tuple(starts), tuple(lengths)), part[inside]


def requests_for(
    entry: ModelTensor, spec: TensorSpec, placement: Placement, is_kept: bool
) -> Iterator[Request]:
    old = local_tensor(entry.tensor)
    if old is not entry.tensor and type(spec.tensor) is Quantized:
        raise UsageError(f"{entry.name} is a DTensor, which quantize can't fill.")
    dtype = devices.dtype_of(placement.dtype) or spec.dtype
    held_bytes = old.numel() * old.element_size() if is_kept else _held_bytes(entry, placement)
    if held_bytes and placement.device == devices.CPU and not memory.is_wrapper(old):
        held_bytes = native.resident_bytes(old.data_ptr(), held_bytes)  # not the untouched pages
    local = old if is_kept or old.is_contiguous() else _dense_like(old)
    parts = parts_of(entry.tensor, local, stored_box(entry, spec))
    for box, part in parts:
        if is_kept or memory.is_wrapper(part):
            place = places.place_of(part, held_bytes // len(parts))
            place = place if is_kept else place._replace(device=str(placement.device))
        else:
            place = places.new_place(placement.device, held_bytes // len(parts))
            if not part.is_contiguous():
                place = places.with_strides(place, part, dtype.itemsize)
        tensor = spec.tensor if box is None else crop(spec.tensor, box)
        yield Request(spec.name, cast(tensor, dtype), place)


def _home(entry: ModelTensor) -> str | None:
    """The kind of device that a meta tensor belongs on. None: the default one."""
    if entry.fsdp and any(map(torch_private.fsdp_offloads, entry.fsdp)):
        return "cpu"
    tensor: Any = entry.tensor
    return tensor.device_mesh.device_type if is_dtensor(tensor) else None


def _new_dtype(entry: ModelTensor, spec: TensorSpec | None, wanted: DType | None) -> torch.dtype:
    old = entry.tensor
    if not wanted:
        return old.dtype
    if not spec:
        follows = entry.fault == SHAPELESS or isinstance(old, torch.nn.Parameter)
        is_cast = follows and old.dtype.is_floating_point
        return devices.torch_dtype(wanted, "dtype") if is_cast else old.dtype
    if spec.dtype.kind != "float" or type(spec.tensor) is Quantized:
        return old.dtype
    if spec.dtype is not wanted and old.element_size() > spec.dtype.itemsize:
        return old.dtype  # a stored scale, which the model's dtype holds as well
    return devices.torch_dtype(spec.dtype, spec.name)


def _dense_like(tensor: torch.Tensor) -> torch.Tensor:
    return memory.empty_like(tensor, device="meta")


def _held_bytes(entry: ModelTensor, placement: Placement) -> int:
    tensor = local_tensor(entry.tensor)
    is_held = tensor.device == placement.device and entry.is_writable
    return tensor.numel() * tensor.element_size() if is_held else 0


def _growth_bytes(entry: ModelTensor, placement: Placement) -> int:
    nbytes = local_tensor(entry.tensor).numel() * memory.element_bytes(placement.dtype)
    return max(nbytes - _held_bytes(entry, placement), 0)
