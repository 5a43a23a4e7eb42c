"""Pairs a model's tensors with a checkpoint's by name, and refuses what does not fit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Callable, Collection, Mapping

import torch

from lazyload.core.expression import Expression
from lazyload.formats.tensor_classes import Packed
from lazyload.frameworks.base import Computed, Origin
from lazyload.model.advice import advise
from lazyload.model.extra_state import ExtraState, find_extra_states
from lazyload.model.hooks import Hooks, find_hooks
from lazyload.model.names import Names, Translation
from lazyload.model.packed import unpack
from lazyload.model.report import MAY_BE_MISSING, ROTARY_TABLES, LoadReport, mismatch, tolerate
from lazyload.model.tensors import HOOKS_MAY_MEND, ModelTensor, ModelTensors, find_emptied
from lazyload.model.ties import SameValues, restore_declared, untie_different
from lazyload.planning.specs import TensorSpec, TensorSpecs
from lazyload.runtime.cast import cast_refusal
from lazyload.runtime.dtensor import local_tensor
from lazyload.runtime.memory import is_wrapper


@dataclass(frozen=True)
class Match:
    origin: Origin
    model: torch.nn.Module
    hooks: Hooks
    specs: TensorSpecs
    strict: bool
    named: dict[str, ModelTensor]  # by their names in the state dict
    tensors: list[ModelTensor]  # all of the model's
    loaded: dict[ModelTensor, TensorSpec]
    hooked: set[ModelTensor]  # those whose values only the model's own loading code can tell
    unmatched_specs: TensorSpecs  # those that such code may take under other names
    long_tables: dict[ModelTensor, TensorSpec]  # rotary tables that may be the model's, repeated
    extra_states: list[ExtraState]
    extra_specs: dict[str, TensorSpec]
    unrestored: list[str]  # extra state that the checkpoint lacks, or that is no plain data
    untied: list[str]
    emptied: set[int]  # see `find_emptied`
    report: LoadReport
    names: Names
    translation: Translation
    computed: dict[ModelTensor, Computed]  # those of `loaded` whose specs have only a shape
    grown: set[ModelTensor]  # those of `loaded` of which the checkpoint has the first rows
    blank: list[ModelTensor]  # what the checkpoint lacks of these is to be initialised
    advise: Callable[[], str]  # on names that don't match
    packed: list[ModelTensor]  # subclasses, in whose place the other fields have their parts

    @property
    def source(self) -> str:
        return self.origin.name

    @cached_property
    def read(self) -> dict[ModelTensor, TensorSpec]:
        """Those of `loaded` that the engine fills before any other code runs."""
        others = {*self.hooked, *self.computed}
        return {e: s for e, s in self.loaded.items() if e not in others} if others else self.loaded

    def has_any(self, report: LoadReport) -> bool:
        """Whether the checkpoint has any of the model's names."""
        missing = set(report.missing_keys)
        return any(not (name in missing or name.endswith(MAY_BE_MISSING)) for name in self.named)


def match_model(
    origin: Origin,
    model: torch.nn.Module,
    found: ModelTensors,
    stored: TensorSpecs,
    saved_states: Callable[[], Mapping[str, Any]],
    strict: bool,
    same_values: SameValues,
    saved_packed: Mapping[Expression, Packed],
) -> Match:
    """Changes nothing in the model."""
    hooks, emptied = find_hooks(model), find_emptied(model)
    names = Names(model, hooks.rewriting, emptied)
    translation = names.translate(found.named, stored, origin)
    specs = translation.specs
    found, untied = untie_different(model, found, specs, same_values)
    (named, tensors), left_untied = restore_declared(model, found, specs, same_values, emptied)
    whole = named
    packed: list[ModelTensor] = []
    if saved_packed:
        found = ModelTensors(named, tensors)
        (named, tensors), specs, packed = unpack(found, specs, saved_packed, bool(hooks.prefixes))
    common = {name: entry for name, entry in named.items() if name in specs}
    loaded: dict[ModelTensor, TensorSpec] = {}
    long_tables, faults = {}, []
    growing = {name for name in translation.growing if not name.startswith(hooks.prefixes)}
    for name, entry in common.items():
        spec = specs[name]
        if not entry.fault and name.endswith(ROTARY_TABLES) and spec.shape != entry.tensor.shape:
            if _may_repeat(spec, entry.tensor):
                long_tables[entry] = spec
        elif not (fault := entry.fault or _misfit(spec, entry.tensor, name in growing)):
            loaded.setdefault(entry, spec)
        elif not (
            name.startswith(hooks.prefixes) and (not entry.fault or entry.fault in HOOKS_MAY_MEND)
        ):
            faults.append(f"{name}: {fault}")

    def own_states() -> dict[str, Any]:
        return {translation.own_name(name): value for name, value in saved_states().items()}

    extra_states, unrestored = find_extra_states(model, specs, own_states)
    extra_specs = {name: specs[name] for extra in extra_states for name in extra.tensor_names}
    matched, exempt = set(common.values()), (*hooks.prefixes, *unrestored)
    grown = {name: e for name, e in common.items() if name in growing and e in loaded}
    missing = [n for n, e in named.items() if e not in matched and n not in translation.excused]
    missing += [added_rows(name, specs[name], entry.tensor) for name, entry in grown.items()]
    unexpected = [name for name in specs if name not in named and name not in extra_specs]
    report = tolerate(
        LoadReport(
            *([n for n in names if not n.startswith(exempt)] for names in (missing, unexpected))
        )
    )
    hooked = {
        entry
        for name, entry in (named.items() if hooks.prefixes else ())
        if name.startswith(hooks.rewriting if entry in loaded else hooks.prefixes)
    }
    advice = partial(advise, names, whole, stored, origin)
    if faults or (strict and any(report)):
        step = _advise_on_faults(common, specs) if faults else advice()
        raise mismatch(origin.name, report, faults, f"{names.obstacle} {step}".lstrip())
    filled = {*matched, *long_tables}
    blank = _blank(names, named, tensors, filled, translation.new, emptied)
    blank += {entry: None for entry in grown.values() if entry.tensor.is_meta}
    computed = {named[n]: own for n, own in translation.computed.items() if named.get(n) in loaded}
    return Match(
        origin,
        model,
        hooks,
        specs,
        strict,
        named,
        tensors,
        loaded,
        hooked,
        {name: specs[name] for name in unexpected if name.startswith(hooks.rewriting)},
        long_tables,
        extra_states,
        extra_specs,
        unrestored,
        untied + left_untied,
        emptied,
        report,
        names,
        translation,
        computed,
        set(grown.values()),
        blank,
        advice,
        packed,
    )


def _advise_on_faults(common: dict[str, ModelTensor], specs: TensorSpecs) -> str:
    misfits = [n for n, e in common.items() if not e.fault and specs[n].shape != e.tensor.shape]
    advice = "Check that world_size and quantize are those that the model was built for."
    last = {name.rpartition(".")[0] for name in list(common)[-1:]}
    if {name.rpartition(".")[0] for name in misfits} == last and len(misfits) < len(common):
        advice += " If that is a new head, leave the old one out with exclude."
    return advice


def _blank(
    names: Names,
    named: dict[str, ModelTensor],
    tensors: list[ModelTensor],
    filled: Collection[ModelTensor],
    new: set[str],
    emptied: set[int],
) -> list[ModelTensor]:
    """Those without values, which the model's framework is to initialise.

    What training changes must be on meta, since a deep copy of a trained model looks emptied too.
    """
    left = {name: entry for name, entry in named.items() if entry not in filled}
    trained = {entry for name, entry in left.items() if not name.endswith(ROTARY_TABLES)}
    allowed = {e for name, e in left.items() if name in new or name.endswith(MAY_BE_MISSING)}

    def is_blank(entry: ModelTensor) -> bool:
        if entry in trained or isinstance(entry.tensor, torch.nn.Parameter):
            return entry.tensor.is_meta and (entry in allowed or entry not in trained)
        return entry.tensor.is_meta or id(entry.tensor) in emptied

    blank = [
        entry
        for entry in tensors
        if not (entry.fault or entry in filled)
        and is_blank(entry)
        and not is_wrapper(local_tensor(entry.tensor))
    ]
    prefixes = tuple(prefix for prefix, _ in names.frameworks) if blank else ()
    return [entry for entry in blank if names.plain(entry.name).startswith(prefixes)]


def added_rows(name: str, spec: TensorSpec, tensor: torch.Tensor) -> str:
    """As it is reported, such as `embed.weight[32000:]`."""
    axis = next(n for n, length in enumerate(spec.shape) if length != tensor.shape[n])
    return f"{name}[{':, ' * axis}{spec.shape[axis]}:]"


def _may_repeat(spec: TensorSpec, table: torch.Tensor) -> bool:
    if not len(spec.shape) == table.dim() == 1:
        return False
    return 0 < len(table) < spec.shape[0] and spec.shape[0] % len(table) == 0


def _misfit(spec: TensorSpec, tensor: torch.Tensor, may_grow: bool) -> str:
    faults = []
    if spec.shape != tensor.shape and not may_grow:
        faults.append(
            f"shape {list(spec.shape)} in the checkpoint, {list(tensor.shape)} in the model"
        )
    refusal = cast_refusal(spec.dtype, tensor.dtype)
    if refusal:
        dtype = str(tensor.dtype).rpartition(".")[2]
        faults.append(f"{spec.dtype} in the checkpoint, {dtype} in the model ({refusal})")
    return "; ".join(faults)
