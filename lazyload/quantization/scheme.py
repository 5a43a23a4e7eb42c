"""What every quantization scheme answers, about the weights that it stores and those it makes."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from lazyload.core.dtypes import DType
from lazyload.core.expression import WHOLE_AXIS, Expression, Quantizer, quantized
from lazyload.layouts.base import Layout
from lazyload.rules import Replicate, Rule, Split, Unsettled

Tensors = Mapping[str, Expression]


class StoredScheme:
    """A way to store a weight as codes and scales, which is recognised in a checkpoint."""

    # Whether a scale's rule follows from its weight's, whatever the caller's rules say of it.
    overrides_rules = False

    def weight_of(self, layout: Layout, name: str) -> str | None:
        """The weight that `name` is a scale of, if this scheme stored it."""
        raise NotImplementedError

    def group_size(
        self, layout: Layout, weight: str, scale: str, axis: int
    ) -> int | Unsettled | None:
        """How many of the weight's indexes along `axis` share a scale. None if it can't be told."""
        raise NotImplementedError

    def scale_rule(self, layout: Layout, weight: str, scale: str, rule: Rule | None) -> Rule | None:
        """How a scale is divided among ranks, if its weight is divided by `rule`."""
        shape, scales = (layout.probe.tensors[name].shape for name in (weight, scale))
        if not isinstance(rule, Split) or not -len(shape) <= rule.axis < len(shape):
            return rule
        axis = rule.axis % len(shape)
        size = self.group_size(layout, weight, scale, axis)
        if not isinstance(size, int):
            return size
        if size == WHOLE_AXIS:
            return Replicate()
        if scales[axis] * size != shape[axis]:
            return Unsettled(
                f"a quantized weight is not made of whole blocks of {size}, so that a cut would "
                "pass through a block"
            )
        return replace(rule, axis=axis)  # the scales divide evenly just if no cut passes a block


class Scheme:
    """One that `quantize` can name."""

    name: str
    fingerprint: int | str  # what tells its conversions from others

    def quantizer(self, dtype: DType) -> Quantizer:
        """For a weight of this dtype."""
        raise NotImplementedError

    def apply(self, name: str, weight: Expression) -> dict[str, Expression]:
        """The tensors that stand for a weight, by their names."""
        own = self.quantizer(weight.dtype)
        return {name + each.suffix: quantized(weight, own, each) for each in own.results}
