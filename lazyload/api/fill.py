"""The call that fills a model, or a training state. torch is imported only once it runs."""

from __future__ import annotations

import re
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator, List, Tuple

from lazyload.api.arguments import parse_turns
from lazyload.api.options import AnyPath, LoadOptions, Options, takes
from lazyload.api.rank import OpenRank, in_turn, open_rank
from lazyload.core.collector import collector_paused
from lazyload.core.text import log
from lazyload.model.report import LoadReport
from lazyload.planning.requests import Plan

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from lazyload.layouts.base import Layout
    from lazyload.model.tensors import ModelTensors
    from lazyload.resume.plan import ModuleFill

PUBLISHED_FILE = re.compile(r"(^|/)(model\b[^/]*\.safetensors|(diffusion_)?pytorch_model[^/]*)$")
Open = Callable[[List["torch.Tensor"], bool], OpenRank]
Prepared = Tuple[OpenRank, Plan, Callable[..., LoadReport]]  # the last carries out the plan


@takes(LoadOptions)
def load_into(
    model: torch.nn.Module | torch.optim.Optimizer | dict[Any, Any],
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

    Wrappers such as DDP's and torch.compile's are seen through. A transformers, diffusers or peft
    model takes what `from_pretrained` would, and gets the buffers that no file has. With
    `strict=False`, its new head or added vocabulary is initialised, if it is on the meta device.

    A module's own `_load_from_state_dict` and its load hooks run, on lazy tensors. What lies under
    such a module can be checked only then.

    To resume training, pass an optimizer as `model`, or a dict with the keys that were saved. It
    may hold modules, optimizers, anything with `load_state_dict`, tensors and plain values. Tensors
    are filled in place, and plain values are replaced in the dict.
    """
    import torch

    from lazyload.distributed.group import membership
    from lazyload.distributed.rendezvous import join_rendezvous
    from lazyload.distributed.seed import share_seed
    from lazyload.model.packed import is_packed
    from lazyload.runtime.dtensor import is_dtensor

    concurrency, timeout = parse_turns(options)
    member = membership(options.get("group"))

    def open_source(tensors: list[torch.Tensor], whole_tree: bool) -> OpenRank:
        kinds = {type(tensor): tensor for tensor in tensors}.values()
        if any(map(is_dtensor, kinds)) and options.get("world_size") is None and rank is None:
            options["world_size"] = 1  # a DTensor is a part of the whole tensor
        is_collective, takes_packed = concurrency is not None, any(map(is_packed, kinds))
        return open_rank(path, rank, options, member, is_collective, whole_tree, takes_packed)

    prepare = _prepare_module if isinstance(model, torch.nn.Module) else _prepare_state
    with ExitStack() as afterwards, join_rendezvous(member, concurrency, timeout) as rendezvous:
        with collector_paused():
            opened, plan, fill = prepare(model, open_source, strict, options)
        get_seed = share_seed(member, rendezvous)
        with in_turn(rendezvous, opened, plan) as turn:
            afterwards.enter_context(_model_at_risk())
            return fill(*turn, get_seed)


def _prepare_module(model: Any, open_source: Open, strict: bool, options: Options) -> Prepared:
    from lazyload.model.fill import fill_model
    from lazyload.model.tensors import find_tensors

    tensors = find_tensors(model)
    opened = open_source([entry.tensor for entry in tensors.every], False)
    match, wanted, versions = _plan_module(strict, model, tensors, opened, options.get("device"))
    return opened, wanted.plan, partial(fill_model, match, wanted, versions)


def _prepare_state(state: Any, open_source: Open, strict: bool, options: Options) -> Prepared:
    from lazyload.api.resume import plan_resume
    from lazyload.resume.plan import restore_state
    from lazyload.resume.state import leaves_of, tensors_of

    leaves = leaves_of(state)
    opened = open_source([tensor for leaf in leaves for tensor in tensors_of(leaf)], True)
    planned = plan_resume(leaves, opened, options, strict, partial(_plan_module, strict))
    return opened, planned.plan, partial(restore_state, planned)


def _plan_module(
    strict: bool, model: torch.nn.Module, tensors: ModelTensors, opened: OpenRank, device: Any
) -> ModuleFill:
    from lazyload.frameworks.base import Origin
    from lazyload.model.match import match_model
    from lazyload.model.placement import model_requests
    from lazyload.runtime import devices
    from lazyload.runtime.compare import same_values

    place = None if device is None else devices.resolve_device(device)
    states = partial(opened.catalog.extra_states, opened.rank, opened.target)
    is_same = partial(same_values, opened.reading)
    layout = opened.catalog.layout
    origin = Origin(layout.name, _is_published(layout), layout.settings, opened.reading)
    match = match_model(
        origin, model, tensors, opened.specs, states, strict, is_same, layout.query.packed or {}
    )
    wanted = model_requests(match, place, opened.target.dtype)
    versions = opened.module_versions if match.hooks.prefixes else {}
    own_name = match.translation.own_name
    return match, wanted, {own_name(n and f"{n}.")[:-1]: value for n, value in versions.items()}


def _is_published(layout: Layout) -> bool:
    """Whether it looks like the work of `save_pretrained`."""
    names = [file.source.name for file in layout.probe.files]
    is_named_so = bool(names) and all(map(PUBLISHED_FILE.search, names))
    return is_named_so and not layout.probe.key and layout.config_file("config.json") is not None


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
