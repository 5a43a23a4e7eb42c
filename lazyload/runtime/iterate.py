"""Carries out a plan a few tensors at a time, and keeps none."""

from __future__ import annotations

from typing import Iterable, Iterator

import torch

from lazyload.core.limits import MIB
from lazyload.core.manifest import Record
from lazyload.core.views import views_of
from lazyload.engine.engine import Engine
from lazyload.planning.planner import Plan, Read
from lazyload.planning.specs import TensorSpecs
from lazyload.runtime.execute import Executor
from lazyload.runtime.places import allocate

# Neighbouring small tensors are read together, up to this much.
BATCH_BYTES = 4 * MIB
BATCH_TENSORS = 1024


def iterate(
    engine: Engine, specs: TensorSpecs, plan: Plan, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    names: dict[str, list[str]] = {}
    for name, spec in specs.items():
        names.setdefault(spec.name, []).append(name)
    executor, batches = Executor(engine, plan.requests), list(_batches(plan.reads))
    last_use = {record: n for n, batch in enumerate(batches) for record in _records(batch)}
    for number, batch in enumerate(batches):
        wanted = {n: plan.requests[n].name for read in batch for n in read.serves if n is not None}
        tensors = dict(zip(wanted, allocate((specs[name] for name in wanted.values()), device)))
        executor.run(batch, tensors, finish=False)
        engine.finish({record for record in _records(batch) if last_use[record] == number})
        for index, first in wanted.items():
            for name in names[first]:
                yield name, tensors[index]
            del tensors[index]  # the caller decides what stays in memory


def _batches(reads: Iterable[Read]) -> Iterator[list[Read]]:
    batch: list[Read] = []
    nbytes = 0
    for read in reads:
        nbytes += read.tensor.nbytes
        if batch and (nbytes > BATCH_BYTES or len(batch) >= BATCH_TENSORS):
            yield batch
            batch, nbytes = [], read.tensor.nbytes
        batch.append(read)
    yield batch


def _records(reads: Iterable[Read]) -> Iterator[Record]:
    return (view.record for read in reads for view in views_of(read.tensor))
