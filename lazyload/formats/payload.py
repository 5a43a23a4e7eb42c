"""Finds the weights in a payload, and gives them flat names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterable, Mapping, Sequence

from lazyload.core import limits
from lazyload.core.expression import Expression
from lazyload.core.manifest import Stored
from lazyload.core.text import listing, size
from lazyload.errors import CheckpointError, damaged, past_limit
from lazyload.formats.arrays import as_tensor, is_array
from lazyload.formats.opaque import Opaque, attributes, members, plain
from lazyload.formats.tensor_file import Deferred, TensorFile

WRAPPER_KEYS = ("module", "model", "state_dict", "model_state_dict")
# What trainers call their own state, where they save it beside bare weights.
TRAINING_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|(grad_)?scaler|data_?loader|train(er|ing)?_state|rng)s?"
    r"(_\d+|_states?|_state_dict)?"
)
LONE_TENSOR_NAME = "tensor"
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


@dataclass(frozen=True)
class Shard:
    """The weights of one rank, and what lay beside them."""

    tensors: dict[str, Expression]
    files: Sequence[TensorFile]
    key: str = ""
    others: Mapping[Any, Any] = field(default_factory=dict)  # as unpickled
    passed_over: Mapping[str, int] = field(default_factory=dict)  # where, and how many tensors
    roots: Sequence[Mapping[Any, Any]] = ()  # the dicts whose keys are these names, as unpickled


Resolve = Callable[[Deferred, str], Expression]


def select(
    file: TensorFile,
    key: str | None,
    may_be_empty: bool = False,
    resolve: Resolve = lambda tensor, name: tensor.resolve(name),
) -> Shard:
    name, walk = file.source.name, _Walk(file.source.name)
    top = as_mapping(file.payload) or {}
    training_state: dict[Any, Any] = {}
    if key is None and _is_module(file.payload):
        key = ""  # a child named `model` is one part of it, as in transformers
    elif key is None:
        wrappers = (key for key in WRAPPER_KEYS if as_mapping(top.get(key)) is not None)
        key = next((key for key in wrappers if walk.branch(top[key]).count), "")
        training_state = {} if key else _training_state(file.payload, walk)
    root, others = _descend(name, file.payload, key) if key else (file.payload, {})
    if training_state:
        root = {k: value for k, value in top.items() if k not in training_state}
    if isinstance(root, (Stored, Deferred)):
        root = {key or LONE_TENSOR_NAME: root}
    tensors = walk.flatten(root, resolve)
    if file.damage:
        raise damaged(name, file.damage)
    if not tensors and not may_be_empty:
        place = f" under the key {key!r}" if key else ""
        keys = f" Its keys are {listing(map(_text, top))}." if top else ""
        raise CheckpointError(
            f"{name} holds no tensors{place}.{keys} Pass the file with the weights."
        )
    _check_expansion(name, tensors, sum([record.nbytes for record in file.records]))

    if not key and len(top) > walk.branch(root).width:
        others = {k: v for k, v in top.items() if k in training_state or not walk.holds_tensors(v)}
    seen: set[int] = (
        {id(tensor) for tensor in tensors.values()} if others or walk.objects else set()
    )
    seen.add(id(root))
    places = [(_text(k), value) for k, value in others.items()] + walk.objects
    counts = {place: _count_unseen(value, seen) for place, value in reversed(places)}
    passed_over = {place: counts[place] for place, _ in places if counts[place]}
    roots = [root] if isinstance(root, dict) else []
    passed_over.update(dict.fromkeys(walk.odd_arrays, 1))
    return Shard(tensors, [file], key, file.annotations or others, passed_over, roots)


def _training_state(payload: Any, walk: _Walk) -> dict[Any, Any]:
    """The entries to pass over where the weights lie at the top level, so that no key has them."""
    whole = walk.branch(payload)
    nested = {text: item.count for text, item in whole.items if type(item) is _Branch}
    state = [text for text in nested if TRAINING_STATE.fullmatch(text)]
    bare = whole.width - len(nested)
    if not state or bare <= sum(nested.values()) - sum(map(nested.__getitem__, state)):
        return {}
    top = as_mapping(payload) or {}
    return {k: value for k, value in top.items() if type(k) is str and TRAINING_STATE.fullmatch(k)}


def choose(name: str, shard: Shard, key: str | None) -> Shard:
    """Applies `key` to names that were joined from several files."""
    prefix = f"{key}." if key else ""
    tensors = {k[len(prefix) :]: v for k, v in shard.tensors.items() if k.startswith(prefix)}
    if not tensors:
        raise CheckpointError(f"{name} holds no tensors{f' under the key {key!r}' if key else ''}.")
    rest = len(shard.tensors) - len(tensors)
    if not rest:
        return replace(shard, tensors=tensors, key=key or shard.key)
    passed_over = {**shard.passed_over, f"names outside {prefix}": rest}
    return Shard(tensors, shard.files, key or "", shard.others, passed_over)


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A dict of any class, or what a pickled module would put in its state dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Opaque):
        return None
    state = attributes(value)
    if _is_module(value):
        hidden = members(state.get("_non_persistent_buffers_set")) or ()
        hidden = {name for name in hidden if type(name) is str}
        buffers = {k: v for k, v in attributes(state.get("_buffers")).items() if k not in hidden}
        return {**attributes(state["_parameters"]), **buffers, **attributes(state["_modules"])}
    if value.entries:
        return value.entries
    # UserDict keeps its items in `data`; other subclasses hand them to their constructor.
    inner = state.get("data", value.arguments[0] if len(value.arguments) == 1 else None)
    return inner if isinstance(inner, dict) else None


def _is_module(value: Any) -> bool:
    return isinstance(value, Opaque) and attributes(value).keys() >= {"_parameters", "_modules"}


def _text(key: Any) -> str:
    if type(key) is str:
        return key
    if isinstance(key, Opaque) and len(key.arguments) == 1 and type(key.arguments[0]) in _SCALARS:
        return str(key.arguments[0])[:200]
    if type(key) in _SCALARS or (type(key) is tuple and _SCALARS.issuperset(map(type, key[:9]))):
        return str(key[:8] if type(key) in (tuple, bytes) else key)[:200]
    return str(plain(key)) if isinstance(key, type) else f"<{getattr(key, 'label', 'key')}>"


def _descend(name: str, value: Any, key: str) -> tuple[Any, dict[Any, Any]]:
    """The value under a dotted key, and all that was passed on the way down."""
    others: dict[Any, Any] = {}
    rest, walked = key, ""
    while rest:
        items = as_mapping(value) or dict(enumerate(members(value) or ())) or attributes(value)
        entries = {_text(k): item for k, item in items.items()}
        steps = [step for step in entries if f"{rest}.".startswith(f"{step}.")]
        if steps:
            step = max(steps, key=len)
            value = entries.pop(step)
        else:  # names that are joined already
            step, prefix = rest, f"{rest}."
            value = {
                k[len(prefix) :]: entries.pop(k) for k in list(entries) if k.startswith(prefix)
            }
            if not value:
                raise CheckpointError(
                    f"{name} has no key {key!r}. Pass one of these as key: "
                    f"{listing(walked + k for k in entries)}."
                )
        others.update((walked + k, item) for k, item in entries.items())
        rest, walked = rest[len(step) + 1 :], f"{walked}{step}."
    return value, others


@dataclass
class _Branch:
    """A container, reduced to the items that lead to tensors."""

    items: list[tuple[str, Any]] = field(default_factory=list)
    count: int = 0
    name_bytes: int = 0
    depth: int = 0

    @property
    def width(self) -> int:
        return len(self.items)


class _Walk:
    """Visits each container once, so that shared references are counted before they multiply."""

    def __init__(self, name: str) -> None:
        self.objects: list[tuple[str, Any]] = []  # among the weights, but not containers
        self.odd_arrays: list[str] = []
        self.array_bytes = 0
        self._name = name
        self._arrays: dict[int, Stored | None] = {}
        self._branches: dict[int, _Branch] = {}

    def holds_tensors(self, value: Any) -> bool:
        if isinstance(value, Opaque) and is_array(value):
            return self._arrays.get(id(value)) is not None
        return isinstance(value, (Stored, Deferred)) or self.branch(value).count > 0

    def branch(self, value: Any, label: str = "payload", level: int = 0) -> _Branch:
        if id(value) in self._branches:
            return self._branches[id(value)]
        self._branches[id(value)] = _Branch()  # what a cycle finds when it comes back here
        branch = _Branch()
        for key, item in self._items(value, label):
            if isinstance(item, Opaque):
                item = self._array(_text(key), item) or item
            if type(item) is Stored or isinstance(item, Deferred):
                text = key if type(key) is str else _text(key)
                branch.items.append((text, item))
                branch.count += 1
                branch.name_bytes += len(text)
            elif type(item) not in _SCALARS:
                self._check_depth(level + 1)
                text = _text(key)
                child = self.branch(item, text, level + 1)
                if child.count:
                    branch.items.append((text, child))
                    branch.count += child.count
                    branch.name_bytes += child.name_bytes + (len(text) + 1) * child.count
                    branch.depth = max(branch.depth, child.depth + 1)
        self._check_depth(branch.depth)
        if branch.count > limits.MAX_TENSORS:
            raise past_limit(self._name, f"it holds more than {limits.MAX_TENSORS:,} tensors")
        if branch.name_bytes > limits.MAX_NAME_BYTES:
            raise past_limit(self._name, f"its names take over {size(limits.MAX_NAME_BYTES)}")
        self._branches[id(value)] = branch
        return branch

    def flatten(self, root: Any, resolve: Resolve) -> dict[str, Expression]:
        tensors: dict[str, Expression] = {}

        def expand(branch: _Branch, prefix: str) -> None:
            for text, item in branch.items:
                name = prefix + text
                if type(item) is _Branch:
                    expand(item, f"{name}.")
                elif name in tensors:
                    raise CheckpointError(
                        f"{self._name} has two tensors whose keys join to the same name, {name!r}. "
                        "Choose one branch with key, or save them under distinct names."
                    )
                else:
                    tensors[name] = item if type(item) is Stored else resolve(item, name)

        expand(self.branch(root), "")
        return tensors

    def _items(self, value: Any, label: str) -> Iterable[tuple[Any, Any]]:
        mapping = as_mapping(value)
        if mapping is not None:
            return mapping.items()
        if type(value) in (list, tuple) or (isinstance(value, Opaque) and value.members):
            return enumerate(members(value))
        if isinstance(value, Opaque):
            self.objects.append((f"{label} ({value.label})", value))
        return ()

    def _array(self, label: str, value: Opaque) -> Stored | None:
        if not is_array(value):
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = as_tensor(self._name, value)
            self.array_bytes += getattr(self._arrays[id(value)], "nbytes", 0)
            if self.array_bytes > limits.MAX_INDEX_BYTES:  # one text can stand in many arrays
                raise past_limit(self._name, f"its arrays take over {size(limits.MAX_INDEX_BYTES)}")
            if not self._arrays[id(value)]:
                self.odd_arrays.append(f"{label} (a numpy array that torch has no dtype for)")
        return self._arrays[id(value)]

    def _check_depth(self, depth: int) -> None:
        if depth > limits.MAX_NESTING:
            raise past_limit(self._name, f"it is nested over {limits.MAX_NESTING} levels deep")


def _count_unseen(value: Any, seen: set[int]) -> int:
    count, pending = 0, [value]
    while pending:
        value = pending.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (Stored, Deferred)):
            count += 1
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, Opaque):
            pending += (value.arguments, value.state, value.entries, value.members)
        else:
            pending += members(value) or ()
    return count


def _check_expansion(name: str, tensors: Mapping[str, Expression], stored_bytes: int) -> None:
    """Refuses a little data that stands for a lot, through strides of 0 or repeated views."""
    total = sum([tensor.nbytes for tensor in tensors.values()]) - limits.EXPANSION_ALLOWANCE_BYTES
    if total <= limits.MAX_EXPANSION * stored_bytes:
        return
    untied = sum(tensor.nbytes for tensor in set(tensors.values()))
    if (
        untied - limits.EXPANSION_ALLOWANCE_BYTES > limits.MAX_EXPANSION * stored_bytes
        or total > limits.MAX_EXPANSION_WITH_TIES * stored_bytes
    ):
        largest = max(tensors, key=lambda key: tensors[key].nbytes)
        raise past_limit(
            name,
            f"its {size(stored_bytes)} of data expand to tensors that are too large; {largest!r} "
            f"alone takes {size(tensors[largest].nbytes)}",
        )
