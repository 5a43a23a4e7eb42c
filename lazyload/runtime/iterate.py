"""Carries out a plan a few tensors at a time, and keeps none."""

from __future__ import annotations

from typing import Iterable, Iterator

import torch

from lazyload.core.expression import Quantized, views_of
from lazyload.core.limits import MIB
from lazyload.core.manifest import Record
from lazyload.engine.executor import Executor
from lazyload.planning.requests import Plan, Request
from lazyload.planning.specs import TensorSpecs
from lazyload.runtime.places import allocate
from lazyload.runtime.sink import TensorSink

# Neighbouring small tensors are read together, up to this much.
BATCH_BYTES = 4 * MIB
BATCH_TENSORS = 1024


def iterate(
    executor: Executor, specs: TensorSpecs, plan: Plan, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    names: dict[str, list[str]] = {}
    for name, spec in specs.items():
        names.setdefault(spec.name, []).append(name)
    batches = list(_batches(plan.requests))
    last_use = {record: n for n, batch in enumerate(batches) for record in _records(batch)}
    for number, batch in enumerate(batches):
        tensors = allocate(batch, device)
        executor.run(batch, TensorSink(tensors), finish=False)
        executor.engine.finish({record for record in _records(batch) if last_use[record] == number})
        tensors.reverse()
        for request in batch:
            for name in names[request.name]:
                yield name, tensors[-1]
            tensors.pop()  # the caller decides what stays in memory


def _batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """A weight's scales stay with its codes, since one read gives both."""
    batch: list[Request] = []
    nbytes = 0
    for request in requests:
        tensor = request.tensor
        nbytes += tensor.nbytes
        follows = type(tensor) is Quantized and not tensor.is_codes
        if batch and not follows and (nbytes > BATCH_BYTES or len(batch) >= BATCH_TENSORS):
            yield batch
            batch, nbytes = [], tensor.nbytes
        batch.append(request)
    yield batch


def _records(requests: Iterable[Request]) -> Iterator[Record]:
    return (view.record for request in requests for view in views_of(request.tensor))
