"""Chooses the weights in a payload, and keeps what lay beside them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Mapping, NamedTuple, Sequence

from lazyload.core.expression import Expression
from lazyload.core.text import listing
from lazyload.core.training_state import is_training_key
from lazyload.errors import CheckpointError, damaged
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping, count_unseen, descend, is_module, is_tensor, key_text
from lazyload.formats.tree.flatten import Branch, Flattener, Resolve, check_expansion, resolve_now

WRAPPER_KEYS = ("module", "model", "state_dict", "model_state_dict")
LONE_TENSOR_NAME = "tensor"


@dataclass(frozen=True)
class Shard:
    """The weights of one rank, and what lay beside them."""

    tensors: dict[str, Expression]
    files: Sequence[TensorFile]
    key: str = ""
    others: Mapping[Any, Any] = field(default_factory=dict)  # as unpickled
    passed_over: Mapping[str, int] = field(default_factory=dict)  # where, and how many tensors
    roots: Sequence[Mapping[Any, Any]] = ()  # the dicts whose keys are these names, as unpickled
    payload: Any = None  # the whole tree, unless the weights were joined from several

    @property
    def tree(self) -> Any:
        """Joined weights stand under their key, or under "model", if anything lay beside them."""
        if self.payload is not None:
            return self.payload
        named = {k: self.tensors.get(k, value) for root in self.roots for k, value in root.items()}
        weights = named or self.tensors
        others = {} if self.files and self.files[0].annotations else self.others
        beside = {key: value for key, value in others.items() if key not in weights}
        return {**beside, self.key or "model": weights} if beside or self.key else weights


class Partition(NamedTuple):
    key: str
    weights: Any
    others: Mapping[Any, Any]


def select(
    file: TensorFile, key: str | None, may_be_empty: bool = False, resolve: Resolve = resolve_now
) -> Shard:
    name, walk = file.source.name, Flattener(file.source.name)
    key, root, others = partition(name, file.payload, key, walk)
    tensors = walk.flatten(root, resolve)
    if file.damage:
        raise damaged(name, file.damage)
    if not tensors and not may_be_empty:
        place, top = f" under the key {key!r}" if key else "", as_mapping(file.payload)
        keys = f" Its keys are {listing(map(key_text, top))}." if top else ""
        raise CheckpointError(
            f"{name} holds no tensors{place}.{keys} Pass the file with the weights."
        )
    check_expansion(name, tensors, sum([record.nbytes for record in file.records]))

    seen = {id(root), *(map(id, tensors.values()) if others or walk.objects else ())}
    places = [(key_text(k), value) for k, value in others.items()] + walk.objects
    counts = {place: count_unseen(value, seen) for place, value in reversed(places)}
    passed_over = {place: counts[place] for place, _ in places if counts[place]}
    passed_over.update(dict.fromkeys(walk.odd_arrays, 1))
    roots = [root if isinstance(root, dict) else tensors]
    return Shard(tensors, [file], key, file.annotations or others, passed_over, roots, file.payload)


def partition(name: str, payload: Any, key: str | None, walk: Flattener) -> Partition:
    """Tells the branch that holds the weights from the rest. Without `key`, it is looked for."""
    top = as_mapping(payload) or {}
    training_state: dict[Any, Any] = {}
    if key is None and not is_module(payload):  # a module's child `model` is only a part of it
        wrappers = (key for key in WRAPPER_KEYS if as_mapping(top.get(key)) is not None)
        key = next((key for key in wrappers if walk.branch(top[key]).count), "")
        training_state = {} if key else _training_state(payload, walk)
    if key:
        root, others = descend(name, payload, key)
        return Partition(key, {key: root} if is_tensor(root) else root, others)
    if is_tensor(payload):
        return Partition("", {LONE_TENSOR_NAME: payload}, {})
    root = {k: v for k, v in top.items() if k not in training_state} if training_state else payload
    found = {**walk.values(payload), **training_state} if top else {}
    return Partition("", root, {k: found[k] for k in top if k in found} if found else {})


def _training_state(payload: Any, walk: Flattener) -> dict[Any, Any]:
    """The entries to pass over where the weights lie at the top level, so that no key has them."""
    whole = walk.branch(payload)
    nested = {text: item.count for text, item in whole.items if type(item) is Branch}
    state = [text for text in nested if is_training_key(text)]
    bare = whole.width - len(nested)
    if not state or bare <= sum(nested.values()) - sum(map(nested.__getitem__, state)):
        return {}
    top = as_mapping(payload) or {}
    return {k: value for k, value in top.items() if type(k) is str and is_training_key(k)}


def choose(name: str, shard: Shard, key: str | None) -> Shard:
    """Applies `key` to names that were joined from several files."""
    prefix = f"{key}." if key else ""
    tensors = {k[len(prefix) :]: v for k, v in shard.tensors.items() if k.startswith(prefix)}
    if not tensors:
        raise CheckpointError(f"{name} holds no tensors{f' under the key {key!r}' if key else ''}.")
    rest = len(shard.tensors) - len(tensors)
    if not key:
        return shard
    if not rest:
        return replace(shard, tensors=tensors, key=key, roots=())
    passed_over = {**shard.passed_over, f"names outside {prefix}": rest}
    return Shard(tensors, shard.files, key, shard.others, passed_over)
