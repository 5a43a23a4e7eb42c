"""The call that fills a model. torch is imported only once it runs."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Iterator

from lazyload.api.arguments import parse_turns
from lazyload.api.options import AnyPath, LoadOptions, takes
from lazyload.api.rank import in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.core.text import log
from lazyload.model.report import LoadReport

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
    from lazyload.model.match import match_model
    from lazyload.model.placement import model_requests
    from lazyload.model.tensors import find_tensors, has_dtensors
    from lazyload.runtime import devices
    from lazyload.runtime.compare import same_values

    concurrency, timeout = parse_turns(options)
    member = membership(options.get("group"))
    with ExitStack() as afterwards, join_rendezvous(member, concurrency, timeout) as rendezvous:
        with collector_paused():
            tensors = find_tensors(model)
            if options.get("world_size") is None and rank is None and has_dtensors(tensors):
                options["world_size"] = 1  # a DTensor is a part of the whole tensor
            opened = open_rank(path, rank, options, member, concurrency is not None)
            target, device = opened.target, options.get("device")
            place = None if device is None else devices.resolve_device(device)
            states = partial(opened.catalog.extra_states, opened.rank, target)
            match = match_model(
                opened.catalog.name,
                model,
                tensors,
                opened.specs,
                states,
                strict,
                partial(same_values, opened.reading),
            )
            wanted = model_requests(match, place, target.dtype)
        with in_turn(rendezvous, opened, wanted.plan) as turn:
            afterwards.enter_context(_model_at_risk())
            versions = opened.module_versions if match.hooks.prefixes else {}
            return fill_model(match, wanted, versions, *turn)


@contextmanager
def _model_at_risk() -> Iterator[None]:
    """The error keeps its type, since callers catch some by it, such as CUDA's out of memory."""
    note = "The model is partly overwritten. Load it again before use."
    try:
        yield
    except Exception as error:
        if error.args == (str(error),):
            error.args = (f"{error}\n{note}",)
        else:
            log.warning(note)
        raise
