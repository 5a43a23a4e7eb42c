"""Megatron's fused tensors that `torch_dist` stores in parts, as KEY.PART."""

from __future__ import annotations

import re
from typing import Any, Mapping

from lazyload.core.expression import Expression
from lazyload.core.slicing import concatenate
from lazyload.errors import CheckpointError
from lazyload.layouts.base import positive
from lazyload.rules import HeadSplit, Replicate, Rule, Split

_PART = re.compile(r"(.*[._](?:weight|bias))\.([A-Za-z]+)", re.DOTALL)
# The parts in their order, and the setting that counts the groups which no cut may pass through.
_ORDERS = {
    frozenset(parts): (parts, setting)
    for parts, setting in (
        (("z", "x", "B", "C", "dt"), "mamba_num_groups"),
        (("x", "B", "C"), "mamba_num_groups"),
        (("query", "key", "value", "z", "beta", "alpha"), "linear_num_key_heads"),
        (("query", "key", "value"), "linear_num_key_heads"),
    )
}
# The rest of a mixer whose `in_proj` is stored so.
_MIXER: dict[str, Rule] = {
    **dict.fromkeys(("A_log", "D", "dt_bias", "norm.weight"), Split(0)),
    "out_proj.weight": Split(1),
    "out_proj.bias": Replicate(),
}


def join_parts(
    source: str, tensors: Mapping[str, Expression], args: Mapping[str, Any]
) -> tuple[dict[str, Expression], dict[str, Rule], list[str]]:
    """Also gives the rules that the parts settle, and the tensors whose parts are not known."""
    groups: dict[str, dict[str, Expression]] = {}
    for name, tensor in tensors.items():
        match = _PART.fullmatch(name)
        groups.setdefault(match[1] if match else name, {})[match[2] if match else ""] = tensor
    joined: dict[str, Expression] = {}
    rules: dict[str, Rule] = {}
    unknown = []
    for name, group in groups.items():
        order, setting = _ORDERS.get(frozenset(group), ((), ""))
        if not order:
            joined.update({f"{name}.{part}" if part else name: t for part, t in group.items()})
            if "" not in group:
                unknown.append(name)
            continue
        parts = [group[part] for part in order]
        if len({(t.dtype, t.shape[1:]) for t in parts}) > 1 or not all(map(_has_rows, parts)):
            raise CheckpointError(f"{source}: the parts of {name!r} differ, and can't be joined.")
        joined[name], rows = concatenate(parts, 0), tuple(part.shape[0] for part in parts)
        heads = positive(args.get(setting))
        rules[name] = HeadSplit(0, rows, heads) if heads else Split(0, rows)
        if name.endswith(".in_proj.weight"):
            mixer = name[: -len("in_proj.weight")]
            rules.update({mixer + leaf: rule for leaf, rule in _MIXER.items()})
    return joined, rules, unknown


def _has_rows(tensor: Expression) -> bool:
    return bool(tensor.shape and tensor.shape[0])
