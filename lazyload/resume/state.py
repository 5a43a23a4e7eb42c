"""Takes a caller's training state apart."""

from __future__ import annotations

from collections import deque
from enum import Enum
from typing import Any, Iterable, Iterator, NamedTuple

import numpy
import torch

from lazyload.core.limits import MAX_NESTING
from lazyload.errors import UsageError
from lazyload.formats.tree import key_text
from lazyload.formats.tree.flatten import KeyPath
from lazyload.model.tensors import find_tensors

_PLAIN = (
    *(type(None), int, float, complex, str, bytes, bytearray),
    *(dict, list, tuple, set, frozenset, deque),
    *(torch.dtype, torch.device, numpy.ndarray, numpy.generic),
)


class Kind(Enum):
    MODULE = "module"
    OPTIMIZER = "optimizer"
    STATEFUL = "object with load_state_dict"
    TENSOR = "tensor"
    VALUE = "plain value"


class Leaf(NamedTuple):
    kind: Kind
    path: KeyPath  # empty if it is the whole state
    value: Any
    container: Any  # the dict, list or tuple that holds it

    @property
    def name(self) -> str:
        return ".".join(map(key_text, self.path))


def leaves_of(state: Any) -> list[Leaf]:
    """A dict, list or tuple that holds only plain values is one value, unless it is `state`."""
    if _kind_of(state) in (Kind.MODULE, Kind.OPTIMIZER):
        return list(_walk(state, (), None))
    if not isinstance(state, dict):
        raise UsageError(
            "model must be a torch.nn.Module, an optimizer, or a dict that holds the training "
            f"state, not {type(state).__name__}."
        )
    return [leaf for key, item in state.items() for leaf in _walk(item, (key,), state)]


def tensors_of(leaf: Leaf) -> Iterable[torch.Tensor]:
    if leaf.kind is Kind.MODULE:
        return [entry.tensor for entry in find_tensors(leaf.value).every]
    if leaf.kind is Kind.OPTIMIZER:
        return [tensor for group in leaf.value.param_groups for tensor in group["params"]]
    return [leaf.value] if leaf.kind is Kind.TENSOR else []


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else ()


def _walk(value: Any, path: KeyPath, container: Any) -> Iterator[Leaf]:
    kind = _kind_of(value)
    leaf = Leaf(kind or Kind.VALUE, path, value, container)
    if len(path) > MAX_NESTING:
        raise UsageError(f"The state's {key_text(path[0])!r} contains itself.")
    if kind is None:
        raise UsageError(
            f"The state's {leaf.name!r} is a {type(value).__name__}, which is not plain data and "
            "has no load_state_dict. Leave it out."
        )
    items = items_of(value) if kind is Kind.VALUE else ()
    inner = [each for key, item in items for each in _walk(item, (*path, key), value)]
    if all(each.kind is Kind.VALUE for each in inner):
        yield leaf
    else:
        yield from inner


def _kind_of(value: Any) -> Kind | None:
    if isinstance(value, torch.nn.Module):
        return Kind.MODULE
    if isinstance(value, torch.optim.Optimizer):
        return Kind.OPTIMIZER
    if isinstance(value, torch.Tensor):
        return Kind.TENSOR
    if callable(getattr(value, "load_state_dict", None)) and not isinstance(value, type):
        return Kind.STATEFUL
    return Kind.VALUE if isinstance(value, _PLAIN) else None
