"""What a module saved through `get_extra_state`, if it is plain data. Nothing in it is run."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import nn

from lazyload.core.dtypes import DType
from lazyload.core.expression import Arithmetic, Cast, Joined
from lazyload.core.limits import MAX_NESTING
from lazyload.core.manifest import Stored
from lazyload.formats.opaque import MAX_PLAIN_VALUES, Opaque, members, plain
from lazyload.planning.specs import TensorSpecs

EXTRA_STATE = "_extra_state"
_SCALARS = (type(None), bool, int, float, str, bytes, bytearray)


class ExtraState(NamedTuple):
    name: str
    module: nn.Module
    saved: Any  # as unpickled
    tensor_names: list[str]  # the specs in it

    def value(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        return _Builder(tensors.__getitem__).build(self.saved, self.name)


class _NotPlain(Exception):
    pass


def find_extra_states(
    model: nn.Module, specs: TensorSpecs, get_saved: Callable[[], Mapping[str, Any]]
) -> tuple[list[ExtraState], list[str]]:
    """Those that can be restored, and the names of the others."""
    modules = {
        f"{prefix}.{EXTRA_STATE}".lstrip("."): module
        for prefix, module in model.named_modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    saved = get_saved() if modules else {}
    found, unrestored = [], []
    for name, module in modules.items():
        names: list[str] = []
        try:
            value = specs[name].tensor if name in specs else saved[name]
            _Builder(names.append).build(value, name)
            is_restored = all(each in specs for each in names)
        except (KeyError, _NotPlain):
            is_restored = False
        if is_restored:
            found.append(ExtraState(name, module, value, names))
        else:
            unrestored.append(name)
    return found, unrestored


class _Builder:
    """`tensor` is given the name that a tensor has among the weights."""

    def __init__(self, tensor: Callable[[str], Any]) -> None:
        self._tensor, self._budget = tensor, MAX_PLAIN_VALUES

    def build(self, value: Any, name: str, depth: int = 0) -> Any:
        self._budget -= 1
        if depth > MAX_NESTING or self._budget < 0:
            raise _NotPlain
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, (Stored, Joined, Cast, Arithmetic)):
            return self._tensor(name)
        if isinstance(value, DType) and hasattr(torch, value.name):
            return getattr(torch, value.name)
        if isinstance(value, dict):
            return {
                self.build(key, name, depth + 1): self.build(item, f"{name}.{key}", depth + 1)
                for key, item in value.items()
            }
        label = value.label if isinstance(value, Opaque) else f"builtins.{type(value).__name__}"
        if label in _CONTAINERS and members(value) is not None:
            items = enumerate(members(value))
            return _CONTAINERS[label](
                self.build(item, f"{name}.{n}", depth + 1) for n, item in items
            )
        if label == "_codecs.encode" and isinstance(plain(value), bytes):
            return plain(value)
        raise _NotPlain


_CONTAINERS: dict[str, Any] = {
    f"builtins.{kind.__name__}": kind for kind in (list, tuple, set, frozenset)
}
