"""One rank of a new degree, as cuts and joins of the saved ranks' tensors. Reads nothing."""

from __future__ import annotations

import json
from functools import reduce
from math import gcd
from typing import Callable, Sequence

from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import Expression, arithmetic, cast
from lazyload.core.slicing import concatenate, narrow
from lazyload.core.text import MAX_LISTED, counted, listing, name_tensors, without_numbers
from lazyload.errors import CheckpointError
from lazyload.quantization.fp8 import BLOCK_SCALE_SUFFIX
from lazyload.quantization.scheme import Tensors
from lazyload.rules import HeadSplit, Mean, Replicate, Rule, Split, Sum, Unsettled


class MissingRules(CheckpointError):
    """Shows the rules to give as Python. `for_command_line` shows them as JSON."""

    for_command_line: CheckpointError

    @classmethod
    def about(cls, cause: str, patterns: list[str]) -> MissingRules:
        error = cls(
            f"{cause}Give each a rule, Split(axis) or Replicate(), as the model divides it:\n"
            + "  rules={\n"
            + "".join(f"      {pattern!r}: ...,\n" for pattern in patterns)
            + "  }"
        )
        error.for_command_line = CheckpointError(
            f'{cause}Give each a rule, {{"axis": 0}}, {{"axis": 1}} or "replicate", as the model '
            "divides it, in a file for --rules:\n"
            + json.dumps(dict.fromkeys(patterns, "..."), indent=2)
        )
        return error


def reshard(
    source: str,
    shards: Sequence[Tensors],
    rule_for: Callable[[str], Rule | None],
    rank: int,
    world_size: int,
) -> dict[str, Expression]:
    _check_agreement(source, shards)
    refusal = f"{source} can't be resharded from {counted(len(shards), 'rank')} to {world_size}"
    rules = _resolve_rules(refusal, shards[0], rule_for)
    result: dict[str, Expression] = {}
    for name, rule in rules.items():
        copies = [shard[name] for shard in shards]
        if isinstance(rule, Split):
            result[name] = _split(refusal, name, copies, rule, rank, world_size)
        elif isinstance(rule, Replicate) or (isinstance(rule, Mean) and len(copies) == 1):
            result[name] = copies[rank * len(copies) // world_size]  # from a file read anyway
        elif copies[0].dtype.kind == "float":
            divisor = world_size if isinstance(rule, Sum) else len(copies)
            result[name] = _sum(copies, divisor)
        else:
            raise CheckpointError(
                f"{refusal}: {name!r} is {copies[0].dtype}, which can't be summed."
            )
    return result


def _check_agreement(source: str, shards: Sequence[Tensors]) -> None:
    first = shards[0]
    for index, shard in enumerate(shards):
        odd = [name for name in {**first, **shard} if name not in first or name not in shard]
        fault = f"names: only one of them has {name_tensors(odd)}" if odd else ""
        for name in () if odd else first:
            (dtype, shape), (other_dtype, other_shape) = first[name][:2], shard[name][:2]
            if shape != other_shape:
                fault = f"the shape of {name!r}: {list(shape)} and {list(other_shape)}"
            elif dtype is not other_dtype:
                fault = f"the dtype of {name!r}: {dtype} and {other_dtype}"
        if odd and all(".experts." in name for name in odd):
            raise CheckpointError(
                f"{source}: each rank holds its own experts, such as {name_tensors(odd[:1])}, and "
                f"no rule reshards those. Load it with world_size={len(shards)}."
            )
        if fault:
            raise CheckpointError(
                f"{source}: the shards of rank 0 and rank {index} disagree on {fault}. They may be "
                "from different checkpoints."
            )


def _resolve_rules(
    refusal: str, tensors: Tensors, rule_for: Callable[[str], Rule | None]
) -> dict[str, Rule]:
    rules = {name: rule_for(name) for name in tensors}
    unknown = [name for name, rule in rules.items() if rule is None or isinstance(rule, Unsettled)]
    if unknown:
        reasons = dict.fromkeys(r.reason for r in rules.values() if isinstance(r, Unsettled))
        patterns = list(dict.fromkeys(map(without_numbers, unknown)))[:MAX_LISTED]
        raise MissingRules.about(
            f"{refusal}: there is no rule for {name_tensors(unknown)}.\n"
            + "".join(f"Why: {reason}.\n" for reason in reasons),
            [pattern[:200] for pattern in patterns],
        )
    return {name: rule for name, rule in rules.items() if rule is not None}


def _split(
    refusal: str, name: str, copies: list[Expression], rule: Split, rank: int, world_size: int
) -> Expression:
    refusal, shape = f"{refusal}: {name!r}", copies[0].shape
    if not -len(shape) <= rule.axis < len(shape):
        raise CheckpointError(
            f"{refusal} has shape {list(shape)}, with no axis {rule.axis} to split."
        )
    axis = rule.axis % len(shape)
    if isinstance(rule, HeadSplit):
        if rule.repeats and len(copies) % rule.heads == 0:
            copies = copies[:: len(copies) // rule.heads]
        if rule.repeats and world_size % rule.heads == 0:
            rank, world_size = rank * rule.heads // world_size, rule.heads
        if rule.heads % world_size:
            raise CheckpointError(
                f"{refusal} has {rule.heads} attention heads (or groups of them), which do not "
                f"divide among {world_size} ranks. Choose a world_size among "
                f"{_divisors(rule.heads)}."
            )
    parts = [part // reduce(gcd, rule.parts) for part in rule.parts]
    unit, rest = divmod(shape[axis], sum(parts))
    if rest:
        raise CheckpointError(
            f"{refusal} has {shape[axis]} along axis {axis}, which can't be cut in the ratio "
            f"{rule.parts}."
        )
    if unit * len(copies) % world_size:
        is_scale = name.endswith(BLOCK_SCALE_SUFFIX)
        why = ", so that a cut would pass through an FP8 block" if is_scale else ""
        raise CheckpointError(
            f"{refusal} has {shape[axis] * len(copies)} along axis {axis}, which does not divide "
            f"evenly{why}. Choose a world_size among {_divisors(unit * len(copies))}."
        )

    slices, offset = [], 0
    for part in parts if unit else ():
        held, wanted = part * unit, part * unit * len(copies) // world_size
        start, stop = rank * wanted, (rank + 1) * wanted
        for index in range(start // held, -(-stop // held)):
            first, last = max(start - index * held, 0), min(stop - index * held, held)
            slices.append(narrow(copies[index], axis, offset + first, offset + last))
        offset += held
    return concatenate(slices or copies[:1], axis)


def _sum(copies: list[Expression], divisor: int) -> Expression:
    dtype = copies[0].dtype
    wide = dtype if dtype.itemsize >= 4 else DTYPES["float32"]
    total = arithmetic("add", *(cast(copy, wide) for copy in copies))
    return cast(arithmetic("div", total, divisor), dtype)


def _divisors(count: int) -> str:
    return listing(str(n) for n in range(1, min(count, 64) + 1) if count % n == 0)
