"""Which of a model's names share one tensor: those that it ties, unless the file disagrees."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Iterator

import torch
from torch import nn

from lazyload.frameworks import conventions
from lazyload.frameworks.wrappers import unwrap
from lazyload.model.tensors import Holder, ModelTensor, ModelTensors, saved_prefix
from lazyload.planning.specs import TensorSpec, TensorSpecs
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import is_dtensor
from lazyload.runtime.memory import is_wrapper, storage_id

SameValues = Callable[[TensorSpec, TensorSpec], bool]


def untie_different(
    model: nn.Module, tensors: ModelTensors, specs: TensorSpecs, same_values: SameValues
) -> tuple[ModelTensors, list[str]]:
    """Also gives the names that are untied. A name that the file lacks stays with the first."""
    groups: dict[ModelTensor, list[list[str]]] = {}
    counts = Counter(tensors.named.values())
    for name, entry in tensors.named.items():
        if counts[entry] > 1 and name in specs and not entry.fault:
            known = groups.setdefault(entry, [])
            if group := next((g for g in known if same_values(specs[g[0]], specs[name])), None):
                group.append(name)
            else:
                known.append([name])

    named, every = dict(tensors.named), list(tensors.every)
    untied: list[str] = []
    for entry, (first, *others) in groups.items():
        for names in others:
            holders = _holders(model, names)
            staying = [holder for holder in entry.holders if holder not in holders]
            pair = f"{first[0]!r} and {names[0]!r}"
            if not {*entry.holders} >= holders or holders & _holders(model, first) or not staying:
                entry.fault = f"{pair} are one layer of the model, but differ in the checkpoint"
            elif entry.fsdp and not _can_split(model, entry):
                entry.fault = (
                    f"{pair} differ in the checkpoint, but FSDP2 has sharded them as one; untie "
                    "them before fully_shard (in transformers, set tie_word_embeddings=False), or "
                    "build the model on the meta device"
                )
            else:
                entry.holders, entry.tensor = staying, staying[0].get()
                every.append(_untied(names[0], list(holders), entry))
                every[-1].fsdp = list(entry.fsdp)  # until `split_in_fsdp`
                named.update(dict.fromkeys(names, every[-1]))
                untied += (f"{name} from {first[0]}" for name in names)
    return ModelTensors(named, every), untied


def restore_declared(
    model: nn.Module,
    tensors: ModelTensors,
    specs: TensorSpecs,
    same_values: SameValues,
    emptied: set[int],
) -> tuple[ModelTensors, list[str]]:
    """accelerate's init_empty_weights, and to_empty(), undo a model's ties.

    Also gives the names that stay untied, since they differ in the checkpoint.
    """
    named, every = tensors
    if not (emptied or any(entry.tensor.is_meta for entry in every if not entry.fault)):
        return tensors, []
    pairs = {
        (saved_prefix(f"{prefix}.{source}")[:-1], saved_prefix(f"{prefix}.{target}")[:-1]): None
        for prefix, module in model.named_modules()
        for source, target in conventions.declared_ties(module)
    }
    untied = {}
    for source_name, target_name in (*pairs, *_meta_twins(named)):
        source, target = (_declared(named, name) for name in (source_name, target_name))
        if not source or not target or source is target or not _can_tie(source, target):
            continue
        if not (source.tensor.is_meta or emptied >= {id(source.tensor), id(target.tensor)}):
            continue
        saved = [
            next((specs[name] for name in named if named[name] is entry and name in specs), None)
            for entry in (source, target)
        ]
        if saved[0] and saved[1] and not same_values(saved[0], saved[1]):
            untied[target] = f"{target_name} from {source_name}"
            continue
        source.adopted += target.holders + target.adopted
        source.fsdp += target.fsdp
        named = {name: source if entry is target else entry for name, entry in named.items()}
        every = [entry for entry in every if entry is not target]
    return ModelTensors(named, every), list(untied.values())


def split_in_fsdp(model: nn.Module, tensors: list[ModelTensor]) -> None:
    """The first change of a load. Afterwards FSDP2 has a record for each side of a broken tie."""
    for entry in tensors:
        if entry.is_untied and entry.fsdp:
            entry.fsdp = [torch_private.split_fsdp(model, entry.fsdp[0], entry.adopted)]
            entry.connect()


def _declared(named: dict[str, ModelTensor], name: str) -> ModelTensor | None:
    """peft may have wrapped its layer since."""
    path, dot, key = name.rpartition(".")
    forms = (f"{path}{dot}{inner}{key}" for inner in ("", *conventions.PEFT_ORIGINALS))
    return next((named[form] for form in forms if form in named), None)


def _can_split(model: nn.Module, entry: ModelTensor) -> bool:
    """Only while FSDP2 has made nothing of it, and if the model is all that it shards together."""
    is_root = any(base.__name__ == "FSDPModule" for base in type(unwrap(model)).__mro__)
    return is_root and entry.tensor.is_meta and len(entry.fsdp) == 1


def _meta_twins(named: dict[str, ModelTensor]) -> Iterator[tuple[str, str]]:
    """init_empty_weights gives each name of a tie a Parameter of its own, over one meta storage."""
    by_storage: dict[int, list[str]] = {}
    for name, entry in named.items():
        if not entry.fault and entry.tensor.is_meta and isinstance(entry.tensor, nn.Parameter):
            by_storage.setdefault(storage_id(entry.tensor), []).append(name)
    for names in by_storage.values():
        firsts: dict[object, str] = {}
        for name in names if len(names) > 1 else ():
            tensor = named[name].tensor
            key = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.requires_grad
            yield firsts.setdefault(key, name), name


def _can_tie(*entries: ModelTensor) -> bool:
    kinds = [
        (type(t), t.shape, t.dtype, t.device, is_dtensor(t) and (t.device_mesh, t.placements))  # type: ignore[attr-defined]
        for t in (entry.tensor for entry in entries if not (entry.fault or entry.is_untied))
    ]
    return len(kinds) == 2 and kinds[0] == kinds[1]


def _untied(name: str, holders: list[Holder], other: ModelTensor) -> ModelTensor:
    """It keeps its object, unless that is the other's too."""
    old = holders[0].get()
    if not {id(each.get()) for each in holders} & {id(each.get()) for each in other.holders}:
        return ModelTensor(name, old, holders, is_untied=True)
    new: torch.Tensor = old.detach()
    if isinstance(old, nn.Parameter) and is_wrapper(old):
        new = nn.Parameter(new, old.requires_grad)
    elif isinstance(old, nn.Parameter):
        new = torch_private.make_subclass(type(old), new, old.requires_grad)
    vars(new).update({**vars(old), **vars(new)})
    return ModelTensor(name, new, is_untied=True, adopted=holders)


def _holders(model: nn.Module, names: list[str]) -> set[Holder]:
    """A name that a hook made up leads to a holder that holds nothing."""
    # A wrapper and the module inside it have one prefix, and the inner one comes later.
    modules = {saved_prefix(n): each for n, each in model.named_modules(remove_duplicate=False)}
    parts = (name.rpartition(".") for name in names)
    return {Holder(modules.get(path + dot, model), key) for path, dot, key in parts}
