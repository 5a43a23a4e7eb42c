"""A payload's tree as the Python objects that were saved. Nothing that it names is run."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Callable, Mapping

import numpy
import torch

from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression
from lazyload.core.limits import MAX_INDEX_BYTES, MAX_NESTING
from lazyload.core.manifest import BYTESWAP, Inline
from lazyload.errors import CheckpointError, damaged, past_limit
from lazyload.formats.arrays import as_tensor, is_array
from lazyload.formats.opaque import Opaque, members, plain
from lazyload.formats.tensor_file import Deferred
from lazyload.formats.tree import SCALARS, is_tensor, key_text
from lazyload.runtime import torch_private

MakeTensor = Callable[[str, Expression], Any]
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)}


class NotPlainData(CheckpointError):
    """A value can be rebuilt only by running the code that the file names."""


def rebuild(
    source: str,
    tree: Any,
    make_tensor: MakeTensor,
    name: str = "",
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Any:
    """Each tensor becomes `make_tensor(its flat name, it)`. `name` is that of `tree` itself.

    What the file holds once under several names is built once, under the first. `functions` has the
    caller's own, by flat name. Each stands for a saved function that is called the same.
    """
    return _Builder(source, make_tensor, functions or {}).build(tree, name)


class _Builder:
    def __init__(self, source: str, make_tensor: MakeTensor, functions: Mapping[str, Any]) -> None:
        self._source, self._make_tensor, self._functions = source, make_tensor, functions
        self._built: dict[int, Any] = {}
        self._open: set[int] = set()
        self._items_left = MAX_INDEX_BYTES  # many objects can copy one shared text or list

    def build(self, value: Any, name: str) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self._open:
            raise self._refusal(name, "contains itself")
        if id(value) not in self._built:
            if len(self._open) > MAX_NESTING:
                raise past_limit(self._source, f"it is nested over {MAX_NESTING} levels deep")
            self._open.add(id(value))
            self._built[id(value)] = self._compound(value, name)
            self._open.remove(id(value))
        return self._built[id(value)]

    def _compound(self, value: Any, name: str) -> Any:
        if is_tensor(value):
            tensor = value.resolve(name) if isinstance(value, Deferred) else value
            return self._make_tensor(name, tensor)
        if isinstance(value, DType) and hasattr(torch, value.name):
            return getattr(torch, value.name)
        if type(value) is dict:
            return self._entries(value, name)
        if isinstance(value, dict):
            ordered: Any = OrderedDict(self._entries(value, name))
            versions = getattr(value, "module_versions", None)
            if versions is not None:
                torch_private.set_module_versions(ordered, self.build(versions, name))
            return ordered
        if type(value) in (list, tuple, set, frozenset):
            return self._make(type(value), [self._items(value, name)], name)
        if type(value) is bytearray:
            return value
        if name in self._functions and _is_called(value, self._functions[name].__name__):
            return self._functions[name]
        if isinstance(value, Opaque):
            return self._object(value, name)
        raise self._refusal(name, f"is {getattr(value, 'label', 'a storage')}")

    def _entries(self, entries: dict[Any, Any], name: str) -> dict[Any, Any]:
        prefix = f"{name}." if name else ""
        pairs = [
            (self.build(key, name), self.build(item, prefix + key_text(key)))
            for key, item in entries.items()
        ]
        return dict(self._make(dict, [pairs], name))

    def _items(self, items: Any, name: str) -> list[Any]:
        prefix = f"{name}." if name else ""
        return [
            item if type(item) in SCALARS else self.build(item, f"{prefix}{index}")
            for index, item in enumerate(items)
        ]

    def _object(self, value: Opaque, name: str) -> Any:
        label, given = value.label, value.arguments
        if is_array(value):
            return self._array(value, name)
        if label.startswith("numpy.") and label.endswith("multiarray.scalar"):
            if type(plain(value)) in (bool, int, float):
                return numpy.dtype(given[0].arguments[0]).type(plain(value))
        elif label == "collections.defaultdict":
            factory = getattr(given[0], "label", "") if given else ""
            if not given or (isinstance(given[0], type) and factory in _FACTORIES):
                return defaultdict(_FACTORIES.get(factory), self._entries(value.entries, name))
        elif label == "collections.deque":
            return self._make(deque, [self._items(members(value) or (), name), *given[1:2]], name)
        elif label in _CONSTRUCTORS:
            arguments = [self.build(argument, name) for argument in given]
            self._spend(sum(len(each) for each in arguments if hasattr(each, "__len__")))
            return self._make(_CONSTRUCTORS[label], arguments, name)
        kind = "a method or another object" if type(value) is Opaque else f"an object of {label}"
        raise self._refusal(name, f"is {kind}")

    def _make(self, kind: Callable[..., Any], arguments: list[Any], name: str) -> Any:
        try:
            return kind(*arguments)
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError):
            raise damaged(self._source, f"the value of {name!r} is invalid") from None

    def _array(self, value: Opaque, name: str) -> Any:
        stored = as_tensor(self._source, value)
        if stored is None or not isinstance(stored.record.source, Inline):
            raise self._refusal(name, "is a numpy array of text or objects")
        self._spend(stored.nbytes)
        dtype = numpy.dtype(stored.dtype.name).newbyteorder(">" if stored.fixes & BYTESWAP else "=")
        data = bytearray(stored.record.source.data)
        return numpy.ndarray(stored.shape, dtype, data, strides=stored.byte_strides)

    def _spend(self, items: int) -> None:
        self._items_left -= items
        if self._items_left < 0:
            raise past_limit(self._source, f"its values hold over {MAX_INDEX_BYTES:,} items")

    def _refusal(self, name: str, fault: str) -> NotPlainData:
        return NotPlainData(
            f"{self._source}: {repr(name) if name else 'its payload'} {fault}, which is not plain "
            "data, and lazyload runs no code from a file. If you trust the file, read that value "
            "with torch.load(weights_only=False)."
        )


def _is_called(function: Any, name: str) -> bool:
    """A bound method is pickled as its owner and its name."""
    if isinstance(function, Opaque):
        return function.arguments[1:] == (name,)
    return bool(getattr(function, "label", "").endswith(f".{name}"))


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.Counter": Counter,
    "torch.device": torch.device,
}
