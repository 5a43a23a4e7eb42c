"""Chooses the weights in a payload, and keeps what lay beside them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Mapping, NamedTuple, Sequence

from lazyload.core.expression import Expression
from lazyload.core.text import listing
from lazyload.errors import CheckpointError, NeedsKey, NoWeights, damaged
from lazyload.formats.opaque import members
from lazyload.formats.tensor_file import TensorFile
from lazyload.formats.tree import as_mapping, count_unseen, descend, is_tensor, key_text
from lazyload.formats.tree.flatten import Flattener, Resolve, check_expansion, resolve_now
from lazyload.formats.tree.search import Place, find_weights, top_wrapper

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
    others: Mapping[Any, Any]  # those from the way down to the weights have dotted keys
    metadata: Mapping[Any, Any]  # the same; nested as saved, unless the caller gave a key


def select(
    file: TensorFile, key: str | None, may_be_empty: bool = False, resolve: Resolve = resolve_now
) -> Shard:
    """With `may_be_empty`, a payload whose weights can't be told gives none."""
    name, walk, error = file.source.name, Flattener(file.source.name), CheckpointError
    if key is None and file.stamp:  # it holds what a conversion was asked for
        key = top_wrapper(walk.branch(file.payload))
    elif key is None:
        error = NoWeights
    key, root, others, metadata = partition(name, file.payload, key, walk, may_be_empty)
    tensors = walk.flatten(root, resolve)
    if file.damage:
        raise damaged(name, file.damage)
    if not tensors and not may_be_empty:
        place, top = f" under the key {key!r}" if key else "", as_mapping(file.payload)
        keys = f" Its keys are {listing(map(key_text, top))}." if top else ""
        raise error(f"{name} holds no tensors{place}.{keys} Pass the file with the weights.")
    check_expansion(name, tensors, sum([record.nbytes for record in file.records]))

    seen = {id(root), *(map(id, tensors.values()) if others or walk.objects else ())}
    places = [(key_text(k), value) for k, value in others.items()] + walk.objects
    counts = {place: count_unseen(value, seen) for place, value in reversed(places)}
    passed_over = {place: counts[place] for place, _ in places if counts[place]}
    passed_over.update(dict.fromkeys(walk.odd_arrays, 1))
    roots = [root if isinstance(root, dict) else tensors]
    return Shard(
        tensors, [file], key, file.annotations or metadata, passed_over, roots, file.payload
    )


def partition(
    name: str, payload: Any, key: str | None, walk: Flattener, may_be_empty: bool = False
) -> Partition:
    """Tells the branch that holds the weights from the rest. Without `key`, it is looked for."""
    try:
        place = find_weights(name, walk.branch(payload)) if key is None else Place()
    except NeedsKey:
        if not may_be_empty:
            raise
        return Partition("", {}, _items(payload), _items(payload))
    key = key or ".".join(place.path)
    root, others = descend(name, payload, key)
    if is_tensor(root):
        return Partition(key, {key or LONE_TENSOR_NAME: root}, others, others)
    state = _beside(root, Place((), place.left_out)) if place.left_out else {}
    if state:
        root = {k: value for k, value in _items(root).items() if k not in state}
    if key:
        others.update((f"{key}.{key_text(k)}", value) for k, value in state.items())
        is_deep = len(place.path) > 1 or state
        return Partition(key, root, others, _beside(payload, place) if is_deep else others)
    found = {**walk.values(payload), **state} if as_mapping(payload) else state
    others = {k: found[k] for k in _items(payload) if k in found} if found else {}
    return Partition("", root, others, others)


def _beside(container: Any, place: Place) -> dict[Any, Any]:
    """The tree without the weights."""
    items = _items(container)
    if not place.path:
        return {k: value for k, value in items.items() if key_text(k) in place.left_out}
    beside = {}
    for k, value in items.items():
        if key_text(k) != place.path[0]:
            beside[k] = value
        elif inner := _beside(value, place._replace(path=place.path[1:])):
            beside[k] = inner
    return beside


def _items(container: Any) -> Mapping[Any, Any]:
    return as_mapping(container) or dict(enumerate(members(container) or ()))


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
