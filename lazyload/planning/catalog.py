"""An opened checkpoint with the caller's rules, and the tensors that it has for each rank."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Collection, Iterable, Mapping

from lazyload.core.expression import Expression
from lazyload.core.text import counted
from lazyload.errors import CheckpointError, UsageError
from lazyload.layouts.base import Layout
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.parts import not_the_whole
from lazyload.planning.reshard import reshard
from lazyload.planning.selection import Selection
from lazyload.planning.specs import Target, TensorSpecs, make_specs
from lazyload.quantization import find_weight
from lazyload.quantization.glm import saved_scheme
from lazyload.quantization.model import QuantizedModel, quantize_model
from lazyload.quantization.packed import packed_names
from lazyload.rules import Replicate, Rule, RuleIndex, Split


@dataclass(frozen=True)
class Catalog:
    """Here a rank is always one of the degree that is loaded for, from 0. Saved ones are shards."""

    path: str
    layout: Layout
    rules: RuleIndex[Rule]
    selection: Selection = field(default_factory=Selection)

    @property
    def name(self) -> str:
        return self.layout.name

    @property
    def quantization(self) -> str | None:
        """How the saved weights are quantized, as far as that can be told."""
        shard = self.layout.probe
        stamp = shard.files[0].stamp if shard.files else None
        return stamp.quantize if stamp else saved_scheme(shard.tensors)

    def rule_for(self, name: str) -> Rule | None:
        given = self.rules.first_match(name)
        scheme, weight = find_weight(self.layout, name) or (None, "")
        if scheme and (scheme.overrides_rules or not given):
            given = scheme.scale_rule(self.layout, weight, name, self.rule_for(weight)) or given
        return given or self.layout.rule_for(name)

    def degree(self, target: Target) -> int:
        """The number of ranks that this can serve. One shard of several serves only its own."""
        layout = self.layout
        if layout.lone_shard is not None and target.world_size == (layout.lone_degree or 0):
            return 1
        return target.world_size or layout.world_size

    def resolve_rank(self, given: int, target: Target) -> int:
        """The caller's number, checked. For one shard of several, that is the shard's own."""
        degree, lone_shard = self.degree(target), self.layout.lone_shard
        if degree == 1 and lone_shard is not None:
            if given != lone_shard:
                raise CheckpointError(
                    f"{self.name} is the file of rank {lone_shard}, so rank {given} is out "
                    "of range for it. Pass its folder, or leave rank out."
                )
            return 0
        if not 0 <= given < degree:
            raise CheckpointError(
                f"{self.name}: rank {given} is out of range for {counted(degree, 'rank')} "
                f"(0 to {degree - 1}). To load it for another number of ranks, pass world_size."
            )
        return given

    def specs(self, rank: int, target: Target) -> TensorSpecs:
        if target.is_compressed:
            return make_specs(self.name, self.compressed(target).tensors, Target(), bool)
        layout, degree = self.layout, self.degree(target)
        if layout.is_part and target.world_size not in (None, layout.lone_degree):
            raise not_the_whole(self.name)
        is_saved = degree == layout.world_size
        shards = [s.tensors for s in ([layout.shard(rank)] if is_saved else layout.all_shards())]
        stored = self.stored_names(shards[0])
        if target.dtype:  # by the stored names, since the selection may hide what marks them
            packed = self.selection.choose(self.name, packed_names(shards[0]))
            target = replace(target, spared=target.spared.union(packed))
        if self.selection:
            left_out = shards[0].keys() - stored.values()
            shards = [{n: t for n, t in shard.items() if n not in left_out} for shard in shards]
        tensors: Mapping[str, Expression] = shards[0]
        if degree % layout.world_size:
            self._check_scales_merge(tensors, degree)
        if not is_saved:
            tensors = reshard(self.name, shards, self.rule_for, rank, degree)
        if not self.selection:
            return make_specs(self.name, tensors, target, layout.is_linear)
        renamed = {new: tensors[name] for new, name in stored.items()}
        return make_specs(self.name, renamed, target, lambda new: layout.is_linear(stored[new]))

    def compressed(self, target: Target) -> QuantizedModel:
        """For a target that `is_compressed`."""
        if self.degree(target) > 1:
            raise UsageError(
                f"{target.quantize} is for a whole model, which transformers and vLLM split as "
                f"they load it, and {self.name} would have {self.degree(target)} ranks. Pass "
                "--world-size 1."
            )
        specs = self.specs(0, replace(target, scheme=None))
        tensors = {name: spec.tensor for name, spec in specs.items()}
        config = self.layout.settings(HF_CONFIG) if self.layout.root else {}  # a file comes alone
        return quantize_model(self.name, tensors, config, str(target.quantize))

    def _check_scales_merge(self, names: Iterable[str], degree: int) -> None:
        for name in names:
            _, weight = find_weight(self.layout, name) or (None, "")
            is_split = weight and isinstance(self.rule_for(weight), Split)
            if is_split and isinstance(self.rule_for(name), Replicate):
                raise CheckpointError(
                    f"{self.name} can't be resharded to {counted(degree, 'rank')}: {weight!r} is "
                    "quantized, and each shard's columns have their own scales, so they can't be "
                    "merged. Load the fp16 source with world_size and quantize instead."
                )

    def stored_names(self, names: Collection[str]) -> dict[str, str]:
        """Those of a shard that are wanted, by their new names. Empty if all are, as they are."""
        if not self.selection:
            return {}
        self.selection.check(self.name, names)
        chosen = self.selection.choose(self.name, names)
        if not chosen:
            raise CheckpointError(f"{self.name}: include and exclude leave none of its tensors.")
        return chosen

    def extra_states(self, rank: int, target: Target) -> dict[str, Any]:
        """What get_extra_state gave, as unpickled. Nothing tells how to reshard it."""
        layout = self.layout
        is_saved = self.degree(target) == layout.world_size
        roots = layout.shard_with_values(rank).roots if is_saved else ()
        found = {k: v for root in roots for k, v in root.items() if _is_extra_state(k)}
        return {new: found[name] for new, name in self.selection.choose(self.name, found).items()}


def _is_extra_state(key: object) -> bool:
    return type(key) is str and key.rpartition(".")[2] == "_extra_state"
