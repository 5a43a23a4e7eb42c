"""A payload is a tree: containers, plain values, placeholders for objects, and tensors.

A tensor is a `Stored`, a `Joined`, or a `Deferred` that resolves to one of them.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from lazyload.core.expression import Joined
from lazyload.core.manifest import Stored
from lazyload.core.text import listing
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import Opaque, attributes, members, plain
from lazyload.formats.tensor_file import Deferred

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
ABSENT: Any = object()


def is_tensor(value: Any) -> bool:
    return isinstance(value, (Stored, Joined, Deferred))


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A dict of any class, or what a pickled module would put in its state dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Opaque):
        return None
    state = attributes(value)
    if is_module(value):
        hidden = members(state.get("_non_persistent_buffers_set")) or ()
        hidden = {name for name in hidden if type(name) is str}
        buffers = {k: v for k, v in attributes(state.get("_buffers")).items() if k not in hidden}
        return {**attributes(state["_parameters"]), **buffers, **attributes(state["_modules"])}
    if value.entries:
        return value.entries
    # UserDict keeps its items in `data`; other subclasses hand them to their constructor.
    inner = state.get("data", value.arguments[0] if len(value.arguments) == 1 else None)
    return inner if isinstance(inner, dict) else None


def is_module(value: Any) -> bool:
    return isinstance(value, Opaque) and attributes(value).keys() >= {"_parameters", "_modules"}


def key_text(key: Any) -> str:
    """A key as it stands in a flat name."""
    if type(key) is str:
        return key
    if isinstance(key, Opaque) and len(key.arguments) == 1 and type(key.arguments[0]) in SCALARS:
        return str(key.arguments[0])[:200]
    if type(key) in SCALARS or (type(key) is tuple and SCALARS.issuperset(map(type, key[:9]))):
        return str(key[:8] if type(key) in (tuple, bytes) else key)[:200]
    return str(plain(key)) if isinstance(key, type) else f"<{getattr(key, 'label', 'key')}>"


def lookup(tree: Any, path: Sequence[Any]) -> Any:
    """The value under these keys, or ABSENT. A distributed checkpoint has each key as text."""
    for key in path:
        mapping = as_mapping(tree)
        if mapping is not None:
            tree = mapping.get(key, mapping.get(str(key), ABSENT))
        elif type(tree) in (list, tuple) and type(key) is int and 0 <= key < len(tree):
            tree = tree[key]
        else:
            return ABSENT
    return tree


def descend(name: str, value: Any, key: str) -> tuple[Any, dict[Any, Any]]:
    """The value under a dotted key, and all that was passed on the way down."""
    others: dict[Any, Any] = {}
    rest, walked = key, ""
    while rest:
        items = as_mapping(value) or dict(enumerate(members(value) or ())) or attributes(value)
        entries = {key_text(k): item for k, item in items.items()}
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


def count_unseen(value: Any, seen: set[int]) -> int:
    """The tensors anywhere in `value`, objects included, whose ids are not yet in `seen`."""
    count, pending = 0, [value]
    while pending:
        value = pending.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if is_tensor(value):
            count += 1
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, Opaque):
            pending += (value.arguments, value.state, value.entries, value.members)
        else:
            pending += members(value) or ()
    return count
