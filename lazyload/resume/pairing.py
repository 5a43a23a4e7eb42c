"""Pairs an optimizer's parameters with those of a saved state dict, by position or by name."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from lazyload.core.text import counted, name_tensors

Group = Mapping[str, Any]
Names = Mapping[torch.Tensor, Sequence[str]]


class Unpaired(Exception):
    """The saved groups can't be this optimizer's."""


class Pairing(NamedTuple):
    """For each of the optimizer's groups, what `load_state_dict` is to get."""

    groups: list[dict[str, Any]]  # "params" has the saved id of each parameter, or None
    missing: list[str]
    unexpected: list[str]


def pair(
    groups: Sequence[Group],
    saved: Sequence[Group],
    names: Names,
    rename: Callable[[str], str],
    is_ordered: bool,
) -> Pairing:
    """`names` has those of the parameters in their modules, as far as they are known.

    `is_ordered` says that the saved groups list their parameters as the optimizer did.
    """
    ids = [each for group in saved for each in group["params"]]
    known = [[_names(group, n, names) for n in range(len(group["params"]))] for group in groups]
    if ids and all(type(each) is str for each in ids) and any(map(any, known)):
        return _by_name(known, saved, "params", rename)
    if not is_ordered:
        raise Unpaired("it was saved flattened, by name alone, so pass its model in the same dict")
    # torch goes by position even if `param_names` show that the order has changed.
    own, theirs = _param_names(groups), _param_names(saved)
    if own and own != theirs and len(own) == len(ids) == len(set(own)) and {*own} == {*theirs}:
        known = [[[name] for name in group["param_names"]] for group in groups]
        return _by_name(known, saved, "param_names", str)
    return _by_position(groups, saved)


def _names(group: Group, index: int, names: Names) -> list[str]:
    return [
        *names.get(group["params"][index], ()),
        *group.get("param_names", ())[index : index + 1],
    ]


def _param_names(groups: Sequence[Group]) -> list[str]:
    lists: list[Any] = [group.get("param_names") for group in groups]
    if all(type(own) is list and len(own) == len(g["params"]) for own, g in zip(lists, groups)):
        return [str(name) for own in lists for name in own]
    return []


def _by_position(groups: Sequence[Group], saved: Sequence[Group]) -> Pairing:
    if len(groups) != len(saved):
        raise Unpaired(
            f"{counted(len(saved), 'parameter group')} in the checkpoint, {len(groups)} in the "
            "optimizer"
        )
    for index, (own, theirs) in enumerate(zip(groups, saved)):
        if len(own["params"]) != len(theirs["params"]):
            raise Unpaired(
                f"group {index} has {counted(len(theirs['params']), 'parameter')} in the "
                f"checkpoint, {len(own['params'])} in the optimizer"
            )
    return Pairing([dict(group) for group in saved], [], [])


def _by_name(
    known: list[list[list[str]]], saved: Sequence[Group], field: str, rename: Callable[[str], str]
) -> Pairing:
    """`known` has the names of each group's parameters. A tied one has several."""
    homes = {
        rename(name): (index, saved_id)
        for index, group in enumerate(saved)
        for name, saved_id in zip(group[field], group["params"])
    }
    arranged, missing, taken = [], [], set()
    for index, group in enumerate(known):
        found = [next((name for name in own if name in homes), None) for own in group]
        for position, (own, name) in enumerate(zip(group, found)):
            if name is None:
                missing.append(own[0] if own else f"parameter {position} of group {index}")
            elif name in taken:
                raise Unpaired(f"two of the optimizer's parameters are called {name!r}")
            else:
                taken.add(name)
        sources = {homes[name][0] for name in found if name is not None}
        if len(sources) > 1:
            raise Unpaired(
                f"group {index} holds parameters that were saved in different groups: "
                f"{name_tensors({homes[name][0]: name for name in found if name}.values())}"
            )
        if not (sources or group) and index < len(saved) and not saved[index]["params"]:
            sources = {index}
        settings = dict(saved[sources.pop()]) if sources else {}
        settings.pop("param_names", None)  # in the saved order; torch keeps the optimizer's own
        ids = [None if name is None else homes[name][1] for name in found]
        arranged.append({**settings, "params": ids})
    return Pairing(arranged, missing, [name for name in homes if name not in taken])
