"""What a module saved through `get_extra_state`, if it is plain data. Nothing in it is run."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import nn

from lazyload.errors import CheckpointError
from lazyload.formats.tree.flatten import Flattener
from lazyload.planning.specs import TensorSpecs
from lazyload.runtime.rebuild import rebuild
from lazyload.runtime.torch_private import CHECKPOINT_WRAPPER

EXTRA_STATE = "_extra_state"


class ExtraState(NamedTuple):
    name: str
    module: nn.Module
    saved: Any  # as unpickled
    tensor_names: list[str]  # the specs in it

    def value(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        if self.name in tensors:
            return tensors[self.name]
        return rebuild("", self.saved, lambda name, _: tensors[name], self.name)


def find_extra_states(
    model: nn.Module, specs: TensorSpecs, get_saved: Callable[[], Mapping[str, Any]]
) -> tuple[list[ExtraState], list[str]]:
    """Those that can be restored, and the names of the others."""
    modules = {
        f"{prefix}.{EXTRA_STATE}".replace(CHECKPOINT_WRAPPER, "").lstrip("."): module
        for prefix, module in model.named_modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    saved = get_saved() if modules else {}
    found, unrestored = [], []
    for name, module in modules.items():
        value, names = saved.get(name), [name]
        try:
            if name not in specs:
                rebuild("", saved[name], lambda *_: None, name)
                names = list(Flattener("").flatten({name: value}))
            is_restored = all(each in specs for each in names)
        except (KeyError, CheckpointError):
            is_restored = False
        if is_restored:
            found.append(ExtraState(name, module, value, names))
        else:
            unrestored.append(name)
    return found, unrestored
