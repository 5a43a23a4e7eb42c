"""No block ends in time for these tensors, so they become real as soon as an owner takes them."""

from __future__ import annotations

import weakref
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch
from torch.nn.modules import module as hooks

from lazyload.core.patches import Patch
from lazyload.lazy.assignment import allow_assignment
from lazyload.lazy.joint import finish_checksums
from lazyload.lazy.materialize import materialize
from lazyload.lazy.owners import Kept
from lazyload.lazy.wrapper import Wrapper
from lazyload.patching.file_reader import FileReader
from lazyload.runtime import torch_private

_LOAD_STATE = [Patch(kind, "load_state_dict") for kind in (torch.nn.Module, torch.optim.Optimizer)]
_MAKE_SUBCLASS = [
    Patch(torch.nn.Parameter, "__new__"),
    Patch(*torch_private.place_of("make_subclass")),
]


@contextmanager
def materializing_for_owners() -> Iterator[None]:
    with ExitStack() as stack:
        for patch in _LOAD_STATE:
            stack.enter_context(patch.applied_everywhere(_load_state_dict))
        stack.enter_context(hooks.register_module_buffer_registration_hook(_register))
        stack.enter_context(hooks.register_module_parameter_registration_hook(_register))
        yield


def allow_data_assignment(reader: FileReader) -> None:
    """For as long as its tensors live, which may be longer than any block."""
    allow_assignment(reader)
    stack = ExitStack()
    for patch in _MAKE_SUBCLASS:
        stack.enter_context(patch.applied_everywhere(_make_subclass))
    weakref.finalize(reader, stack.close)


def _load_state_dict(load: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = load(owner, *args, **kwargs)
    Kept([owner]).materialize()
    finish_checksums()
    return result


def _register(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """Those of a `lazy_state_dict` wait for the end of its block."""
    readers = tensor._view.buffer.reader.parts if isinstance(tensor, Wrapper) else ()
    if any(isinstance(reader, FileReader) for reader in readers):
        materialize([tensor])


def _make_subclass(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of a lazy tensor, torch would make another lazy tensor, or refuse."""
    given = {**dict(zip(("cls", "data"), args)), **kwargs}
    if isinstance(given.get("data"), Wrapper) and given.get("cls") is not torch.nn.Parameter:
        materialize([given["data"]])
    return make(*args, **kwargs)
