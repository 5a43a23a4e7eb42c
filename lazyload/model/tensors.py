"""A model's parameters and buffers, with every place that holds each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lazyload.errors import UsageError
from lazyload.frameworks import conventions, frameworks_in
from lazyload.model.extra_state import EXTRA_STATE
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import local_tensor
from lazyload.runtime.memory import is_backed, is_wrapper, may_overlap
from lazyload.runtime.set_data import set_data

COMPUTED = "the model computes it in state_dict(), so it can't be filled in place"
SHAPELESS = "a lazy module's parameter has no shape yet; run the model once first"
NOT_DENSE = "the model's tensor is sparse or torch-quantized, which can't be filled"
HOOKS_MAY_MEND = (COMPUTED, SHAPELESS, NOT_DENSE)
OFFLOADED = "accelerate offloads it, and would put its own copy back; load before offloading"


class Holder(NamedTuple):
    module: nn.Module
    key: str

    @property
    def table(self) -> dict[str, torch.Tensor]:
        parameters = torch_private.own_parameters(self.module)
        return parameters if self.key in parameters else torch_private.own_buffers(self.module)  # type: ignore[no-any-return]

    def get(self) -> torch.Tensor:
        return self.table[self.key]

    def set(self, tensor: torch.Tensor) -> None:
        self.table[self.key] = tensor
        if isinstance(self.module, nn.RNNBase):  # it keeps a list of its own
            setattr(self.module, self.key, tensor)


@dataclass(eq=False)
class ModelTensor:
    """One tensor of the model. Tied names share one."""

    name: str
    tensor: torch.Tensor
    holders: list[Holder] = field(default_factory=list)
    fault: str = ""  # why it can't be loaded
    is_untied: bool = False  # its memory stays with another tensor
    adopted: list[Holder] = field(default_factory=list)  # they hold another object until `connect`
    fsdp: list[Any] = field(default_factory=list)  # FSDP2's records of it

    @property
    def is_writable(self) -> bool:
        tensor = self.tensor
        overlaps = not tensor.is_contiguous() and may_overlap(tensor.shape, tensor.stride())
        return not (self.is_untied or overlaps)

    @property
    def twins(self) -> list[torch.Tensor]:
        """The other objects over the same memory."""
        held = map(Holder.get, self.holders) if len(self.holders) > 1 else ()
        return [tensor for tensor in held if tensor is not self.tensor]

    @property
    def is_held(self) -> bool:
        """A hook may have put another object in its place."""
        return any(h.key in h.table and h.get() is self.tensor for h in self.holders)

    def put(self, values: torch.Tensor) -> None:
        """Gives it new memory. The objects stay, so whatever refers to them sees the values."""
        if self.tensor.is_meta and torch_private.is_view(self.tensor):
            # Only a buffer can be a view. Its base would stay on meta, and mislead torch.compile.
            view, self.tensor = self.tensor, self.tensor.detach()
            vars(self.tensor).update(vars(view))
            self.holders, self.adopted = [], self.holders + self.adopted
        for tensor in (self.tensor, *self.twins):
            tensor.grad = None
            set_data(tensor, values)
        self.is_untied = False
        if self.adopted or self.fsdp:
            self.connect()

    def connect(self) -> None:
        """Makes the holders that it adopted, and FSDP2, refer to it and to its present memory."""
        for holder in self.adopted:
            holder.set(self.tensor)
        self.holders, self.adopted = self.holders + self.adopted, []
        if self.fsdp:
            torch_private.refresh_fsdp(self.fsdp)


class ModelTensors(NamedTuple):
    named: dict[str, ModelTensor]  # by their names in the state dict
    every: list[ModelTensor]  # non-persistent buffers too


def find_tensors(model: nn.Module) -> ModelTensors:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    modules = dict(model.named_modules())
    if any(kind.__name__ == "FullyShardedDataParallel" for kind in {*map(type, modules.values())}):
        raise UsageError(
            "The model is wrapped in FullyShardedDataParallel, whose flat parameters only "
            "collectives can fill. Call load_into before wrapping it, or shard it with "
            "torch.distributed.fsdp.fully_shard, which load_into fills shard by shard."
        )
    state = model.state_dict(keep_vars=True)  # first, since FSDP2 reshards for it
    found: dict[object, ModelTensor] = {}
    by_object: dict[int, ModelTensor] = {}
    for prefix, module in modules.items():
        records = torch_private.fsdp_records(module)
        for table in (torch_private.own_parameters(module), torch_private.own_buffers(module)):
            for key, tensor in table.items():
                if tensor is not None:
                    name, fault = f"{prefix}.{key}" if prefix else key, _fault(tensor)
                    identity = id(tensor) if fault else _identity(tensor)
                    entry = found.setdefault(identity, ModelTensor(name, tensor, [], fault))
                    entry.holders.append(Holder(module, key))
                    if key in records:
                        entry.fsdp.append(records[key])
                    by_object[id(tensor)] = entry
    for module in filter(conventions.is_offloaded, modules.values()):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_meta:
                by_object[id(tensor)].fault = OFFLOADED

    named = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and name.rpartition(".")[2] != EXTRA_STATE:
            known = by_object.get(id(tensor)) or (
                not _fault(tensor) and found.get(_identity(tensor))
            )
            named[name] = known or ModelTensor(name, tensor, [], COMPUTED)
    return ModelTensors(named, list(found.values()))


def saved_prefix(module_name: str) -> str:
    """What a module's names begin with in the state dict."""
    return f"{module_name}.".replace(torch_private.CHECKPOINT_WRAPPER, "").lstrip(".")


def find_emptied(model: nn.Module) -> set[int]:
    """The ids of the tensors that may have no values, as after to_empty(). A deep copy's look so.

    Nothing must have written to the parameters around them. In a framework's model, that need only
    hold for most, since it may have got a head or an adapter since.
    """
    modules = [own.model for _, own in frameworks_in(model) if _is_mostly_unwritten(own.model)]
    if next(model.parameters(), None) is not None and all(map(_is_unwritten, model.parameters())):
        modules = [model]
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return set(map(id, filter(_is_unwritten, tensors)))


def _is_mostly_unwritten(model: nn.Module) -> bool:
    sizes = [(p.numel(), _is_unwritten(p)) for p in model.parameters() if not _fault(p)]
    return sum(size if is_unwritten else -size for size, is_unwritten in sizes) > 0


def _is_unwritten(tensor: torch.Tensor) -> bool:
    """A layer's initialization moves its version counter, and transformers marks what it loads."""
    if _fault(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    return not (conventions.is_initialized(tensor) or torch_private.version_of(tensor))


def _fault(tensor: torch.Tensor) -> str:
    # torch 2.4 takes a DTensor parameter for an instance of every subclass of Parameter.
    if isinstance(tensor, nn.parameter.UninitializedTensorMixin):  # type: ignore[attr-defined]
        return SHAPELESS
    tensor = local_tensor(tensor)
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return NOT_DENSE
    if is_wrapper(tensor):
        is_fake = type(tensor).__name__ == "FakeTensor"
        return "the model's tensor is a FakeTensor, with no memory" if is_fake else ""
    if not (tensor.is_meta or is_backed(tensor)) and tensor.device.type in ("cpu", "cuda"):
        return "the model's tensor has had its memory freed, as FSDP and offloading do"
    return ""


def _identity(tensor: torch.Tensor) -> object:
    """Two objects over the same memory are tied too."""
    if tensor.is_meta or is_wrapper(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
