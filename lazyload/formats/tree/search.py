"""Where a payload's weights lie, when no key says so."""

from __future__ import annotations

import re
from typing import Any, Collection, Iterator, NamedTuple

from lazyload.core.dtypes import UINT8
from lazyload.core.text import listing
from lazyload.core.training_state import is_optimizer_key, is_random_key, is_training_key
from lazyload.errors import NeedsKey, OnlyTrainingState
from lazyload.formats.tree import as_mapping, is_module
from lazyload.formats.tree.flatten import Branch

WRAPPER_KEYS = ("module", "model", "state_dict", "model_state_dict")
RANDOM_STATE_SHAPE = (5056,)  # of torch.get_rng_state()
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")
# An optimizer's tensor whose keys were joined before it was saved.
_FLAT_OPTIMIZER = re.compile(
    rf"(?:^|\.)optim(?:izer)?s?(?:_\w+)?\.(?:[^.]*\.)?state\.|^state\..*\.(?:{'|'.join(_MOMENTS)})$"
)
_AVERAGE = re.compile(r"(?<![a-z])(?:ema|swa)(?![a-z])")


class Place(NamedTuple):
    path: tuple[str, ...] = ()
    left_out: Collection[str] = ()  # the training state among the weights there

    def under(self, step: str) -> Place:
        return self._replace(path=(step, *self.path))


def find_weights(name: str, payload: Branch) -> Place:
    """Raises NeedsKey where there are two readings, or nothing but training state."""
    search = _Search(name)
    if payload.count and search.is_state("", payload):
        raise OnlyTrainingState(
            f"{name} holds only training state, such as an optimizer's or a random generator's, "
            'and no weights. Pass the file with the weights, or key="" to take it as it is.'
        )
    return search.find(payload, "", is_trainers=False) or Place()


def top_wrapper(payload: Branch) -> str:
    """A pickled module's child `model` is only a part of it."""
    return (
        "" if is_module(payload.container) or not payload.depth else _wrapper(dict(payload.items))
    )


class _Search:
    def __init__(self, name: str) -> None:
        self._name = name
        self._states: dict[int, bool] = {}
        self._holders: dict[int, bool] = {}

    def find(self, branch: Branch, prefix: str, is_trainers: bool) -> Place | None:
        """None if the branch is all weights. `is_trainers`: training state lay on the way here."""
        if is_module(branch.container):  # its child `model` is only a part of it
            return None
        if not branch.depth:
            flat = {key for key, _ in branch.items if _is_flat_optimizer(key)}
            return Place((), flat) if flat else None
        items = dict(branch.items)
        state = {key for key, item in items.items() if self.is_state(key, item)}
        # A model may have a `scheduler` or a `sampler` too, so these names alone prove nothing.
        likely = state.union(filter(is_training_key, items))
        rest = _without(items, likely) or _without(items, state)
        # A loss or a step count is no rival of the weights.
        rivals = {key: item for key, item in rest.items() if not _are_scalars(item)} or rest
        nested = {key: item for key, item in rivals.items() if type(item) is Branch}

        wrapper = _wrapper(rest)
        if wrapper:
            is_alone = all(key == wrapper or _AVERAGE.search(key) for key in rivals)
            if state or is_alone or not prefix:
                return self._inside(wrapper, rest[wrapper], prefix)
            if is_trainers:
                raise self._unclear([prefix + wrapper, prefix[:-1]])

        mixed = {key for key, item in nested.items() if self._holds_optimizer(item)}
        nested_count = sum(_beside_state(b) if k in mixed else b.count for k, b in nested.items())
        if len(rivals) - len(nested) > nested_count:  # the weights are bare, so no key has them
            left_out = (items.keys() - rest.keys()) | mixed
            is_sure = any(type(items[k]) is Branch or _is_flat_optimizer(k) for k in left_out)
            return Place((), left_out) if is_sure else None
        if len(rivals) == len(nested) == 1 and (state or items.keys() == rest.keys()):
            ((key, inner),) = nested.items()
            found = self.find(inner, f"{prefix}{key}.", is_trainers or bool(state))
            if found or state or _has_empty_wrapper(branch):
                return (found or Place()).under(key)
        if state or mixed:
            raise self._unclear([prefix + _label(key, item) for key, item in rivals.items()])
        return None

    def is_state(self, key: str, item: Any) -> bool:
        if type(item) is not Branch:
            return _is_flat_optimizer(key) or is_random_key(key) or _is_random_state(item)
        if is_optimizer_key(key) or is_random_key(key) or _is_optimizer(item):
            return True
        if id(item) not in self._states:
            self._states[id(item)] = not is_module(item.container) and (
                all(self.is_state(*each) for each in item.items) or _is_generators(item)
            )
        return self._states[id(item)]

    def _inside(self, wrapper: str, branch: Branch, prefix: str) -> Place:
        """What is under a wrapper keeps its names, unless an optimizer is among it."""
        is_mixed = self._holds_optimizer(branch)
        found = self.find(branch, f"{prefix}{wrapper}.", is_trainers=True) if is_mixed else None
        return (found or Place()).under(wrapper)

    def _holds_optimizer(self, branch: Branch) -> bool:
        if not (branch.depth or any("state." in key for key, _ in branch.items)):
            return False
        if id(branch) not in self._holders:
            self._holders[id(branch)] = not is_module(branch.container) and any(
                is_optimizer_key(key) or _is_optimizer(item) or self._holds_optimizer(item)
                if type(item) is Branch
                else _is_flat_optimizer(key)
                for key, item in branch.items
            )
        return self._holders[id(branch)]

    def _unclear(self, keys: list[str]) -> NeedsKey:
        return NeedsKey(
            f"{self._name} holds training state, and more than one key that may be the weights. "
            f'Choose one: {listing(f"key={key!r}" for key in keys)}. For several, pass key="" with '
            "include."
        )


def _without(items: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: item for key, item in items.items() if key not in keys}


def _wrapper(items: dict[str, Any]) -> str:
    found = (key for key in WRAPPER_KEYS if type(items.get(key)) is Branch)
    return next((key for key in found if as_mapping(items[key].container) is not None), "")


def _has_empty_wrapper(branch: Branch) -> bool:
    saved = as_mapping(branch.container) or {}
    return any(key in saved and saved[key] in (None, {}) for key in WRAPPER_KEYS)


def _label(key: str, item: Any) -> str:
    inner = top_wrapper(item) if type(item) is Branch else ""
    return f"{key}.{inner}" if inner else key


def _beside_state(branch: Branch) -> int:
    """The number of tensors that may be weights, in a branch that also holds an optimizer."""
    items = (item for key, item in branch.items if not is_training_key(key))
    return sum(item.count if type(item) is Branch else 1 for item in items)


def _leaves(item: Any) -> Iterator[Any]:
    pending = [item]
    while pending:
        item = pending.pop()
        if type(item) is Branch:
            pending += (inner for _, inner in item.items)
        else:
            yield item


def _are_scalars(item: Any) -> bool:
    return all(getattr(leaf, "shape", None) in ((), (1,)) for leaf in _leaves(item))


def _is_flat_optimizer(key: str) -> bool:
    return "state." in key and _FLAT_OPTIMIZER.search(key) is not None


def _is_optimizer(branch: Branch) -> bool:
    """A distributed checkpoint's `param_groups` are not read, so the moments tell there."""
    saved = as_mapping(branch.container) or {}
    if "state" not in saved or "param_groups" in saved:
        return "state" in saved
    parameters = (as_mapping(saved["state"]) or {}).values()
    return bool(parameters) and all(
        any(moment in (as_mapping(each) or ()) for moment in _MOMENTS) for each in parameters
    )


def _is_random_state(tensor: Any) -> bool:
    return getattr(tensor, "shape", None) == RANDOM_STATE_SHAPE and tensor.dtype is UINT8


def _is_generators(branch: Branch) -> bool:
    """torch's random state, with those of numpy and the GPUs, which are vectors of integers."""
    return all(
        len(getattr(leaf, "shape", None) or ()) == 1 and leaf.dtype.kind not in ("float", "raw")
        for leaf in _leaves(branch)
    ) and any(_is_random_state(item) for _, item in branch.items)
