"""The call that fills a model. torch is imported only once it runs."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Iterator

from lazyload.api.arguments import (
    BUFFER_SIZE,
    AnyPath,
    Choice,
    Patterns,
    Rename,
    Rules,
    check_turns,
    parse_reading,
    parse_target,
)
from lazyload.api.rank import in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.executor import Executor
from lazyload.errors import CheckpointError
from lazyload.model.report import LoadReport
from lazyload.planning.requests import plan_reads

if TYPE_CHECKING:
    import torch


def load_into(
    model: torch.nn.Module,
    path: AnyPath,
    rank: int | None = None,
    *,
    strict: bool = True,
    world_size: int | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    key: str | None = None,
    rules: Rules | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    rename: Rename | None = None,
    variant: str | None = None,
    group: Any = None,
    concurrency: int | None = 1,
    timeout: float = 600,
    verify: bool = True,
    io: str = "auto",
    buffer_size: int | str = BUFFER_SIZE,
    progress: bool | None = None,
) -> LoadReport:
    """Fills a model's parameters and buffers, in place where it can.

    Names, shapes and dtypes are checked before anything changes. With `strict`, a name that only
    one side has is an error; otherwise it is reported. `device` moves the whole model; without it
    each tensor stays where it is, and meta tensors go to the default device. Values are cast to
    each parameter's dtype, unless `dtype` gives the parameters a new one.

    A module's own `_load_from_state_dict` and its load hooks run, on lazy tensors. What lies under
    such a module can be checked only then.

    The other options are those of `load_tp_checkpoint`.
    """
    from lazyload.distributed.group import membership
    from lazyload.distributed.rendezvous import join_rendezvous
    from lazyload.model.fill import fill_model
    from lazyload.model.hooks import find_hooks
    from lazyload.model.match import match_model
    from lazyload.model.placement import model_requests
    from lazyload.runtime import devices
    from lazyload.runtime.calculate import calculate
    from lazyload.runtime.compare import same_values
    from lazyload.runtime.sink import TensorSink

    check_turns(concurrency, timeout)
    member = membership(group)
    with ExitStack() as afterwards, join_rendezvous(member, concurrency, timeout) as rendezvous:
        with collector_paused():
            hooks = find_hooks(model)
            if hooks.has_dtensors and world_size is None and rank is None:
                world_size = 1  # a DTensor is a part of the whole tensor
            target, reading = (
                parse_target(world_size, dtype, quantize),
                parse_reading(verify, io, buffer_size),
            )
            choice = Choice(key, rules, include, exclude, rename, variant)
            opened = open_rank(path, rank, target, choice, member, concurrency is not None)
            place = None if device is None else devices.resolve_device(device)
            states = partial(opened.catalog.extra_states, opened.rank, target)
            match = match_model(
                opened.catalog.name,
                model,
                hooks,
                opened.specs,
                states,
                strict,
                partial(same_values, reading),
            )
            wanted = model_requests(match, place, target.dtype)
            plan = plan_reads(wanted.requests, wanted.other_needs)
        with in_turn(rendezvous, opened, plan, reading, progress) as turn:
            afterwards.enter_context(_model_at_risk())
            if hooks.must_run:
                from lazyload.model.through_hooks import load_through_hooks

                return load_through_hooks(
                    model, match, wanted, opened.specs, opened.module_versions, strict, *turn
                )
            with Executor(plan.requests, *turn, calculate) as executor:
                fill_model(match, wanted, lambda to: executor.run(plan.requests, TensorSink(to)))
    return match.report


@contextmanager
def _model_at_risk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = CheckpointError if isinstance(error, CheckpointError) else RuntimeError
        raise kind(
            f"{error}\nThe model is partly overwritten. Load it again before use."
        ) from error
