"""Inert stand-ins for whatever a pickle names, and their reading as plain data."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import Any

from lazyload.core.dtypes import DType
from lazyload.core.expression import Joined
from lazyload.core.limits import MAX_NESTING
from lazyload.core.manifest import Stored
from lazyload.formats.tensor_file import Deferred

MAX_KEYWORDS = 256
MAX_PLAIN_VALUES = 2_000_000
_SCALARS = (type(None), bool, int, float, str, bytes)
_NUMPY_CODES = dict(
    zip("b1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), "?bBhHiIqQefd")  # noqa: SIM905
)
# Shared by all the objects that have none, and never changed.
_NO_ENTRIES: dict[Any, Any] = {}
_NO_MEMBERS: list[Any] = []


class Opaque:
    """Takes whatever a pickle does to an object, and only remembers it.

    Each global has a subclass of its own, since NEWOBJ accepts only a class.
    """

    __slots__ = ("arguments", "entries", "members", "state")

    label = "object"
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    members: list[Any]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Opaque:
        if len(keywords) > MAX_KEYWORDS:
            raise ValueError("too many keyword arguments")
        self = object.__new__(cls)
        self.arguments, self.state = arguments, None
        self.entries, self.members = _NO_ENTRIES, _NO_MEMBERS
        return self

    def __call__(self, *arguments: Any) -> Opaque:
        return Opaque(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is _NO_ENTRIES:
            self.entries = {}
        self.entries[key] = value

    def append(self, value: Any) -> None:
        if self.members is _NO_MEMBERS:
            self.members = []
        self.members.append(value)

    add = append


def attributes(value: Any) -> dict[Any, Any]:
    """What would be an object's __dict__. A dict stands for itself."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Opaque):
        return {}
    states = value.state if type(value.state) is tuple else (value.state,)
    return next((state for state in states if isinstance(state, dict)), value.entries)


def members(value: Any) -> Any:
    """The items of a list, tuple or set, in any pickle protocol; None for anything else."""
    if type(value) in (list, tuple, set, frozenset):
        return value
    if not isinstance(value, Opaque):
        return None
    if value.label in ("builtins.set", "builtins.frozenset") and value.arguments:
        return value.arguments[0] if type(value.arguments[0]) is list else None
    return value.members or None


def plain(value: Any) -> Any:
    """Dicts, lists, tuples and scalars. An object gives its attributes, or text that names it."""
    return _Simplifier().simplify(value)


class _Simplifier:
    def __init__(self) -> None:
        self._path: set[int] = set()
        self._budget = MAX_PLAIN_VALUES  # shared references can multiply a small pickle

    def simplify(self, value: Any) -> Any:
        self._budget -= 1
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._path:
            return "<cycle>"
        if len(self._path) >= MAX_NESTING or self._budget < 0:
            return "<more>"
        self._path.add(id(value))
        result = self._compound(value)
        self._path.remove(id(value))
        return result

    def _compound(self, value: Any) -> Any:
        if isinstance(value, (Stored, Joined)):
            return f"<tensor {value.dtype} {list(value.shape)}>"
        if isinstance(value, Deferred):
            return "<tensor>"
        if isinstance(value, DType):
            return f"torch.{value}"
        if isinstance(value, dict):
            return {self._key(key): self.simplify(item) for key, item in value.items()}
        if members(value) is not None:
            items = [self.simplify(item) for item in members(value)]
            return tuple(items) if type(value) is tuple else items
        if isinstance(value, bytearray):
            self._budget -= len(value) // 64
            return bytes(value)
        if isinstance(value, Opaque):
            return self._object(value)
        return f"<{getattr(value, 'label', type(value).__name__)}>"

    def _key(self, key: Any) -> Any:
        simple = self.simplify(key)
        return simple if isinstance(simple, _SCALARS) else f"<{getattr(key, 'label', 'key')}>"

    def _object(self, value: Opaque) -> Any:
        if value.entries or attributes(value):
            return self._compound(value.entries or attributes(value))
        arguments = [self.simplify(argument) for argument in value.arguments]
        self._budget -= sum(len(text) // 64 for text in arguments if isinstance(text, str))
        with suppress(AttributeError, LookupError, TypeError, ValueError, struct.error):
            if value.label == "_codecs.encode":  # bytes, in protocol 2
                return arguments[0].encode("latin-1")
            if value.label.startswith("pathlib.") and self._budget >= 0:
                return "/".join(arguments).replace("//", "/")
            if value.label.endswith("multiarray.scalar"):
                order = ">" if value.arguments[0].state[1] == ">" else "<"
                return struct.unpack(order + _NUMPY_CODES[arguments[0]], arguments[1])[0]
            if value.label == "numpy.dtype":
                return arguments[0]
        if len(arguments) == 1 and not value.label.startswith("datetime."):  # mostly enums
            return arguments[0]
        return f"<{value.label}>"
