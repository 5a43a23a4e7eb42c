"""Has a model's own code make the values of tensors that no file has."""

from __future__ import annotations

import threading
import zlib
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Tuple

import torch
from torch import nn

from lazyload.core.manifest import Shape
from lazyload.core.text import log
from lazyload.frameworks import conventions
from lazyload.runtime import torch_private


class Blank(NamedTuple):
    """The values that a tensor lacks: all of them, or the last rows of a larger vocabulary."""

    shape: Shape
    dtype: torch.dtype


Blanks = Mapping[str, Blank]
Values = Iterator[Tuple[str, torch.Tensor]]


def by_resetting(
    model: nn.Module, blanks: Blanks, initialize: Callable[[list[nn.Module]], None], seed: int
) -> Values:
    """`model` is a stand-in. Only the module whose turn it is has memory."""
    for tensor in (*model.parameters(), *model.buffers()):
        conventions.mark_initialized(tensor)
    by_module: dict[str, dict[str, Blank]] = {}
    for name, blank in blanks.items():
        owner, _, key = name.rpartition(".")
        by_module.setdefault(owner, {})[key] = blank
    for owner, own in by_module.items():
        parts = owner.split(".") if owner else []
        path = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
        found = made_by(partial(_reset, path, initialize), path[-1], own, seed, owner)
        yield from ((".".join([*parts, key]), values) for key, values in found.items())


def made_by(
    code: Callable[[], None], module: nn.Module, blanks: Blanks, seed: int, label: str
) -> dict[str, torch.Tensor]:
    """Those of a stand-in's tensors that `code` gives all their values."""
    olds = {name: _holder(module, name)[name.rpartition(".")[2]] for name in blanks}
    found, padding = {}, vars(module).get("padding_idx")
    with _seeded(seed, label):
        unset = {name: _unset(blank, olds[name]) for name, blank in blanks.items()}
        if padding is not None and "weight" in blanks:  # it counts from the first added row
            index = padding - len(olds["weight"]) + blanks["weight"].shape[0]
            vars(module)["padding_idx"] = index if index >= 0 else None
        try:
            _put(module, unset)
            code()
            found = {name: _holder(module, name)[name.rpartition(".")[2]] for name in blanks}
        finally:
            _put(module, olds)
            if padding is not None:
                vars(module)["padding_idx"] = padding
    return {n: t.detach() for n, t in found.items() if _is_set(t, unset[n], blanks[n].shape)}


def by_building(
    build: Callable[[], nn.Module], model: nn.Module, blanks: Blanks, seed: int
) -> Values:
    """What only a constructor computes. The other parameters go to the meta device at once."""
    parameters = {n: p for n, p in model.named_parameters(remove_duplicate=False) if n in blanks}
    wanted = {(name.rpartition(".")[2], old.shape) for name, old in parameters.items()}
    thread = threading.get_ident()
    found: dict[str, torch.Tensor] = {}

    def drop(module: nn.Module, key: str, tensor: Any) -> Any:
        is_kept = (key, tensor.shape) in wanted and not hasattr(module, "reset_parameters")
        if is_kept or tensor.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(tensor.to("meta"), tensor.requires_grad)

    with _seeded(seed, ""), nn.modules.module.register_module_parameter_registration_hook(drop):
        built = build()
        found.update(built.named_parameters(remove_duplicate=False))
        found.update(built.named_buffers(remove_duplicate=False))
    for name, blank in blanks.items():
        values = found.get(name)
        if values is not None and not values.is_meta and values.dim() == len(blank.shape):
            if values.shape != blank.shape and name in model.state_dict():
                values = values[tuple(slice(-length, None) for length in blank.shape)]
            if values.shape == blank.shape:
                yield name, values.detach()


@contextmanager
def _seeded(seed: int, label: str) -> Iterator[None]:
    """Every rank makes the same values. A failure leaves them out, which the load reports."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(zlib.crc32(label.encode(), seed))
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except Exception as error:  # each model's code fails in its own way
            log.warning("The model's own code could not initialise %s: %r", label or "it", error)


def _reset(path: list[nn.Module], initialize: Callable[[list[nn.Module]], None]) -> None:
    reset = getattr(path[-1], "reset_parameters", None)
    if reset:
        reset()
    initialize(path)


def _holder(module: nn.Module, name: str) -> Any:
    owner, _, key = name.rpartition(".")
    module = module.get_submodule(owner)
    parameters = torch_private.own_parameters(module)
    return parameters if key in parameters else torch_private.own_buffers(module)


def _put(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        _holder(module, name)[name.rpartition(".")[2]] = tensor


def _unset(blank: Blank, old: torch.Tensor) -> torch.Tensor:
    """NaN shows what was not written, even where the code writes through `.data`."""
    filling = torch.nan if blank.dtype.is_floating_point else 0
    values = torch.full(blank.shape, filling, dtype=blank.dtype)
    return nn.Parameter(values, False) if isinstance(old, nn.Parameter) else values


def _is_set(values: torch.Tensor | None, unset: torch.Tensor, shape: Shape) -> bool:
    if values is None or values.is_meta or values.shape != shape:
        return False
    if values.is_floating_point():
        return not values.isnan().any()
    return values is not unset or bool(torch_private.version_of(values))
