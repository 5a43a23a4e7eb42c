"""Which of a model's names share one tensor: those that it ties, unless the file disagrees."""

from __future__ import annotations

from typing import Callable, Iterator

from torch import nn

from lazyload.model.tensors import Holder, ModelTensor, ModelTensors
from lazyload.planning.specs import TensorSpec, TensorSpecs

SameValues = Callable[[TensorSpec, TensorSpec], bool]


def restore_declared(model: nn.Module, tensors: ModelTensors, is_emptied: bool) -> ModelTensors:
    """accelerate's init_empty_weights, and to_empty(), undo a transformers model's ties."""
    entry_of = {holder: entry for entry in tensors.every for holder in entry.holders}
    merged: dict[ModelTensor, ModelTensor] = {}
    for holders in _declared(model):
        source, target = (entry_of.get(holder) for holder in holders)
        if not source or not target or source is target or source.fault or target.fault:
            continue
        a, b = source.tensor, target.tensor
        is_alike = (type(a), a.shape, a.dtype, a.device) == (type(b), b.shape, b.dtype, b.device)
        if is_alike and (is_emptied or a.is_meta):
            source.adopted += target.holders + target.adopted
            entry_of.update(dict.fromkeys(source.adopted, source))
            merged = {old: source if new is target else new for old, new in merged.items()}
            merged[target] = source
    named = {name: merged.get(entry, entry) for name, entry in tensors.named.items()}
    return ModelTensors(named, [entry for entry in tensors.every if entry not in merged])


def untie_different(
    model: nn.Module, tensors: ModelTensors, specs: TensorSpecs, same_values: SameValues
) -> tuple[ModelTensors, list[str]]:
    """Also gives the names that are untied. A name that the file lacks stays with the first."""
    groups: dict[ModelTensor, list[list[str]]] = {}
    for name, entry in tensors.named.items():
        if name in specs and not entry.fault:
            known = groups.setdefault(entry, [])
            alike = (group for group in known if same_values(specs[group[0]], specs[name]))
            group = next(alike, None) if known else None
            if group:
                group.append(name)
            else:
                known.append([name])

    named, every = dict(tensors.named), list(tensors.every)
    untied: list[str] = []
    for entry, (first, *others) in groups.items():
        taken = set(_holders(model, first)) if others else set()
        for names in others:
            holders = _holders(model, names)
            if taken.intersection(holders) or not {*entry.holders, *entry.adopted} >= {*holders}:
                entry.fault = (
                    f"{first[0]!r} and {names[0]!r} are one layer of the model, but differ in the "
                    "checkpoint"
                )
                break
            taken.update(holders)
            entry.holders = [holder for holder in entry.holders if holder not in holders]
            entry.adopted = [holder for holder in entry.adopted if holder not in holders]
            every.append(ModelTensor(names[0], entry.tensor, holders, is_untied=True))
            named.update(dict.fromkeys(names, every[-1]))
            untied += (f"{name} from {first[0]}" for name in names)
    return ModelTensors(named, every), untied


def _declared(model: nn.Module) -> Iterator[list[Holder]]:
    for module in model.modules():
        for target, source in (vars(module).get("all_tied_weights_keys") or {}).items():
            yield _holders(module, [source, target])
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False):
            head = getattr(module, "get_output_embeddings", lambda: None)()
            if head is not None and hasattr(module, "get_input_embeddings"):
                table = module.get_input_embeddings()  # type: ignore[operator]
                yield [Holder(table, "weight"), Holder(head, "weight")]


def _holders(model: nn.Module, names: list[str]) -> list[Holder]:
    """A name that a hook made up leads to a holder that holds nothing."""
    holders = []
    for name in names:
        module, (*path, key) = model, name.split(".")
        for step in path:
            inner = module._modules.get(step)
            module = module if inner is None else inner
        holders.append(Holder(module, key))
    return holders
