"""Whether two stored tensors hold the same values. Reads a block at a time, and stops early."""

from __future__ import annotations

from dataclasses import replace

import torch

from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import Cast, cast
from lazyload.core.limits import MIB
from lazyload.core.slicing import crop
from lazyload.core.strides import boxes
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.planning.requests import HOST, Request
from lazyload.planning.specs import TensorSpec
from lazyload.runtime import devices, places
from lazyload.runtime.calculate import calculate
from lazyload.runtime.sink import TensorSink

BLOCK_BYTES = 4 * MIB


def same_values(reading: ReadOptions, first: TensorSpec, second: TensorSpec) -> bool:
    a, b = (t.source if type(t) is Cast else t for t in (first.tensor, second.tensor))
    if a == b:
        return True
    if a.shape != b.shape or (a.dtype is not b.dtype and {a.dtype.kind, b.dtype.kind} != {"float"}):
        return False
    dtype = a.dtype if a.dtype is b.dtype else DTYPES["float64"]
    with Executor(
        [first, second], replace(reading, verify=False), Progress(), calculate
    ) as executor:
        for box in boxes(a.shape, BLOCK_BYTES // dtype.itemsize):
            requests = [Request(first.name, cast(crop(t, box), dtype), HOST) for t in (a, b)]
            blocks = places.allocate(requests, devices.CPU)
            executor.run(requests, TensorSink(blocks))
            if not torch.equal(*(block.view(-1).view(torch.uint8) for block in blocks)):
                return False
    return True
