"""Pairs a model's tensors with a checkpoint's by name, and refuses what does not fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping

import torch

from lazyload.model.extra_state import ExtraState, find_extra_states
from lazyload.model.hooks import Hooks, find_hooks
from lazyload.model.report import LoadReport, mismatch
from lazyload.model.tensors import HOOKS_MAY_MEND, ModelTensor, ModelTensors, looks_emptied
from lazyload.model.ties import SameValues, restore_declared, untie_different
from lazyload.planning.specs import TensorSpec, TensorSpecs
from lazyload.runtime.cast import cast_refusal

# Models compute these tables themselves, and checkpoints carry them in any form or not at all.
ROTARY_TABLES = ("rotary_emb.inv_freq", "rope.freqs")
# Files from before BatchNorm had this counter lack it, and torch accepts them.
MAY_BE_MISSING = (*ROTARY_TABLES, "num_batches_tracked")


@dataclass(frozen=True)
class Match:
    source: str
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
    is_emptied: bool  # what is not loaded may have no values
    report: LoadReport

    def has_any(self, report: LoadReport) -> bool:
        """Whether the checkpoint has any of the model's names."""
        missing = set(report.missing_keys)
        return any(not (name in missing or name.endswith(MAY_BE_MISSING)) for name in self.named)


def match_model(
    source: str,
    model: torch.nn.Module,
    found: ModelTensors,
    specs: TensorSpecs,
    saved_states: Callable[[], Mapping[str, Any]],
    strict: bool,
    same_values: SameValues,
) -> Match:
    """Changes nothing in the model."""
    hooks, is_emptied = find_hooks(model), looks_emptied(model)
    found, untied = untie_different(model, found, specs, same_values)
    (named, tensors), left_untied = restore_declared(model, found, specs, same_values, is_emptied)
    common = {name: entry for name, entry in named.items() if name in specs}
    loaded: dict[ModelTensor, TensorSpec] = {}
    long_tables, faults = {}, []
    for name, entry in common.items():
        spec = specs[name]
        if not entry.fault and name.endswith(ROTARY_TABLES) and spec.shape != entry.tensor.shape:
            if _may_repeat(spec, entry.tensor):
                long_tables[entry] = spec
        elif not (fault := entry.fault or _misfit(spec, entry.tensor)):
            loaded.setdefault(entry, spec)
        elif not (
            name.startswith(hooks.prefixes) and (not entry.fault or entry.fault in HOOKS_MAY_MEND)
        ):
            faults.append(f"{name}: {fault}")

    extra_states, unrestored = find_extra_states(model, specs, saved_states)
    extra_specs = {name: specs[name] for extra in extra_states for name in extra.tensor_names}
    matched, exempt = set(common.values()), (*hooks.prefixes, *unrestored)
    missing = [name for name, entry in named.items() if entry not in matched]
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
    if faults or (strict and any(report)):
        raise mismatch(source, report, faults, bool(common))
    return Match(
        source,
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
        is_emptied,
        report,
    )


def tolerate(report: LoadReport) -> LoadReport:
    return LoadReport(
        [name for name in report.missing_keys if not name.endswith(MAY_BE_MISSING)],
        [name for name in report.unexpected_keys if not name.endswith(ROTARY_TABLES)],
    )


def _may_repeat(spec: TensorSpec, table: torch.Tensor) -> bool:
    if not len(spec.shape) == table.dim() == 1:
        return False
    return 0 < len(table) < spec.shape[0] and spec.shape[0] % len(table) == 0


def _misfit(spec: TensorSpec, tensor: torch.Tensor) -> str:
    faults = []
    if spec.shape != tensor.shape:
        faults.append(
            f"shape {list(spec.shape)} in the checkpoint, {list(tensor.shape)} in the model"
        )
    refusal = cast_refusal(spec.dtype, tensor.dtype)
    if refusal:
        dtype = str(tensor.dtype).rpartition(".")[2]
        faults.append(f"{spec.dtype} in the checkpoint, {dtype} in the model ({refusal})")
    return "; ".join(faults)
