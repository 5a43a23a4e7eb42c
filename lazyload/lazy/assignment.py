"""Makes `param.data = lazy` work. torch tells no subclass of it, and would refuse it."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from lazyload.lazy import lock
from lazyload.lazy.materialize import materialize
from lazyload.lazy.reader import Reader
from lazyload.lazy.wrapper import Wrapper

_readers: set[int] = set()  # by id


def allow_assignment(reader: Reader) -> None:
    """For as long as its tensors live, which may be longer than any block."""
    with lock.tensors:
        if id(reader) not in _readers:
            _readers.add(id(reader))
            weakref.finalize(reader, _forget, id(reader))
            if "__setattr__" not in vars(torch.Tensor):
                torch.Tensor.__setattr__ = _set_attribute  # type: ignore[assignment]


def _forget(key: int) -> None:
    _readers.remove(key)
    if not _readers and vars(torch.Tensor).get("__setattr__") is _set_attribute:
        del torch.Tensor.__setattr__


def _set_attribute(tensor: torch.Tensor, name: str, value: Any) -> None:
    if name in ("data", "grad") and isinstance(value, Wrapper):
        materialize([value])
    super(torch.Tensor, tensor).__setattr__(name, value)
