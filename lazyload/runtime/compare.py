"""Whether two stored tensors hold the same values. Reads a block at a time, and stops early."""

from __future__ import annotations

from dataclasses import replace

import torch

from lazyload.core.dtypes import DTYPES
from lazyload.core.limits import MIB
from lazyload.core.views import boxes
from lazyload.engine.engine import Engine, ReadOptions
from lazyload.engine.progress import Progress
from lazyload.planning.planner import plan_reads
from lazyload.planning.requests import Request
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, memory, places
from lazyload.runtime.execute import Executor

BLOCK_BYTES = 4 * MIB


def same_values(reading: ReadOptions, first: TensorSpec, second: TensorSpec) -> bool:
    a, b = first.tensor, second.tensor
    if a == b:
        return True
    if a.shape != b.shape or (a.dtype is not b.dtype and {a.dtype.kind, b.dtype.kind} != {"float"}):
        return False
    dtype = a.dtype if a.dtype is b.dtype else DTYPES["float64"]
    specs = {name: TensorSpec(name, *tensor[:3], tensor) for name, tensor in (("a", a), ("b", b))}
    place = places.new_place(devices.CPU)
    whole = plan_reads(specs, [Request(name, dtype, place) for name in specs])
    with Engine(whole.reads, replace(reading, verify=False), Progress()) as engine:
        for box in boxes(a.shape, BLOCK_BYTES // dtype.itemsize):
            plan = plan_reads(specs, [Request(name, dtype, place, box) for name in specs])
            shape, kind = plan.reads[0].tensor.shape, devices.torch_dtype(dtype, first.name)
            blocks = [memory.empty(shape, kind, devices.CPU) for _ in specs]
            Executor(engine, plan.requests).run(plan.reads, blocks)
            if not torch.equal(*(block.view(-1).view(torch.uint8) for block in blocks)):
                return False
    return True
