"""Under `patch` no block ends in time, so tensors become real as soon as an owner takes them."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

import torch

from lazyload.integrations.patches import Patch
from lazyload.lazy.materialize import materialize
from lazyload.lazy.owners import Kept
from lazyload.lazy.wrapper import Wrapper
from lazyload.patching.file_reader import finish_checksums

_LOAD_STATE = [Patch(kind, "load_state_dict") for kind in (torch.nn.Module, torch.optim.Optimizer)]
_SET_ATTRIBUTE = Patch(torch.Tensor, "__setattr__")


@contextmanager
def materializing_for_owners() -> Iterator[None]:
    with ExitStack() as stack:
        for patch in _LOAD_STATE:
            stack.enter_context(patch.applied_everywhere(_load_state_dict))
        stack.enter_context(_SET_ATTRIBUTE.applied_everywhere(_set_attribute))
        yield


def _load_state_dict(load: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = load(owner, *args, **kwargs)
    Kept([owner]).materialize()
    finish_checksums()
    return result


def _set_attribute(set_attribute: Any, tensor: torch.Tensor, name: str, value: Any) -> None:
    """torch tells no subclass of `param.data = lazy`, and would refuse it."""
    if name in ("data", "grad") and isinstance(value, Wrapper):
        materialize([value])
    set_attribute(tensor, name, value)
