"""The call that fills a model. torch is imported only once it runs."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Iterator

from lazyload.api.arguments import parse_turns
from lazyload.api.options import AnyPath, LoadOptions, takes
from lazyload.api.rank import in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.engine.executor import Executor
from lazyload.errors import CheckpointError
from lazyload.model.report import LoadReport
from lazyload.planning.requests import plan_reads

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


@takes(LoadOptions)
def load_into(
    model: torch.nn.Module,
    path: AnyPath,
    rank: int | None = None,
    *,
    strict: bool = True,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Fills a model's parameters and buffers, in place where it can.

    Names, shapes and dtypes are checked before anything changes. With `strict`, a name that only
    one side has is an error; otherwise it is reported. `device` moves the whole model; without it
    each tensor stays where it is, and meta tensors go to the default device. Values are cast to
    each parameter's dtype, unless `dtype` gives the parameters a new one.

    A module's own `_load_from_state_dict` and its load hooks run, on lazy tensors. What lies under
    such a module can be checked only then.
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

    concurrency, timeout = parse_turns(options)
    member = membership(options.get("group"))
    with ExitStack() as afterwards, join_rendezvous(member, concurrency, timeout) as rendezvous:
        with collector_paused():
            hooks = find_hooks(model)
            if hooks.has_dtensors and options.get("world_size") is None and rank is None:
                options["world_size"] = 1  # a DTensor is a part of the whole tensor
            opened = open_rank(path, rank, options, member, concurrency is not None)
            target, device = opened.target, options.get("device")
            place = None if device is None else devices.resolve_device(device)
            states = partial(opened.catalog.extra_states, opened.rank, target)
            match = match_model(
                opened.catalog.name,
                model,
                hooks,
                opened.specs,
                states,
                strict,
                partial(same_values, opened.reading),
            )
            wanted = model_requests(match, place, target.dtype)
            plan = plan_reads(wanted.requests, wanted.other_needs)
        with in_turn(rendezvous, opened, plan) as turn:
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
