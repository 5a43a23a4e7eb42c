"""Writes a payload as the pickle of a torch.save archive, in what `weights_only` accepts.

By hand, because a Pickler would have to import torch to name its functions. Nothing is memoized,
so equal payloads give equal bytes, whichever objects they share.
"""

from __future__ import annotations

import pickle
import struct
from math import prod
from typing import Any, Callable, Mapping, NamedTuple

from lazyload.core.expression import Expression
from lazyload.core.strides import contiguous_strides

MAX_INTEGER_BITS = 8 * 255 - 1  # `weights_only` lacks the opcode for longer ones


class Global(NamedTuple):
    module: str
    name: str


class Call(NamedTuple):
    """An object, as `__reduce__` gives it."""

    function: Global
    arguments: tuple[Any, ...] = ()
    items: Mapping[Any, Any] | None = None
    attributes: dict[str, Any] | None = None


class TensorRef(NamedTuple):
    """Stands in a payload for one of the writer's tensors."""

    name: str
    requires_grad: bool = False
    is_parameter: bool = False


class _Storage(NamedTuple):
    description: tuple[Any, ...]


def ordered(items: Mapping[Any, Any], attributes: dict[str, Any] | None = None) -> Call:
    return Call(Global("collections", "OrderedDict"), (), items, attributes)


def dumps(payload: Any, find: Callable[[str], tuple[str, Expression]]) -> bytes:
    """`find` gives a tensor's storage key and the tensor."""
    return pickle.PROTO + b"\x02" + _Pickler(find).dump(payload) + pickle.STOP


class _Pickler(NamedTuple):
    """Closures that call each other would be a cycle, and keep the caller's tensors alive."""

    find: Callable[[str], tuple[str, Expression]]

    def dump(self, value: Any) -> bytes:
        kind, dump = type(value), self.dump
        if kind in _SCALARS:
            return _SCALARS[kind](value)
        if kind is tuple:
            return b"".join((pickle.MARK, *map(dump, value), pickle.TUPLE))
        if kind is list:
            return b"".join((pickle.EMPTY_LIST, pickle.MARK, *map(dump, value), pickle.APPENDS))
        if kind is dict:
            return pickle.EMPTY_DICT + self.dump_items(value)
        if kind is _Storage:
            return dump(value.description) + pickle.BINPERSID
        if kind is TensorRef:
            return dump(_rebuilding(value, *self.find(value.name)))
        function, arguments, items, attributes = value
        made = dump(function) + dump(arguments) + pickle.REDUCE + self.dump_items(items or {})
        return made + dump(attributes) + pickle.BUILD if attributes else made

    def dump_items(self, items: Mapping[Any, Any]) -> bytes:
        return b"".join([self.dump(k) + self.dump(v) + pickle.SETITEM for k, v in items.items()])


def _rebuilding(ref: TensorRef, key: str, tensor: Expression) -> Call:
    dtype, shape, nbytes = tensor[:3]
    if dtype.storage:
        kind, length, version, extra = Global("torch", dtype.storage), prod(shape), 2, []
    else:
        kind, length, version = Global("torch.storage", "UntypedStorage"), nbytes, 3
        extra = [Global("torch", dtype.name)]
    storage, no_hooks = _Storage(("storage", kind, key, "cpu", length)), ordered({})
    view = storage, 0, tuple(shape), contiguous_strides(shape, 1)
    arguments = (*view, ref.requires_grad and not ref.is_parameter, no_hooks, *extra)
    call = Call(Global("torch._utils", f"_rebuild_tensor_v{version}"), arguments)
    if ref.is_parameter:
        return Call(
            Global("torch._utils", "_rebuild_parameter"), (call, ref.requires_grad, no_hooks)
        )
    return call


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    if value.bit_length() < 32:
        return pickle.BININT + struct.pack("<i", value)
    nbytes = value.bit_length() // 8 + 1
    return pickle.LONG1 + bytes([nbytes]) + value.to_bytes(nbytes, "little", signed=True)


_SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: pickle.NONE,
    bool: lambda value: pickle.NEWTRUE if value else pickle.NEWFALSE,
    int: _integer,
    float: lambda value: pickle.BINFLOAT + struct.pack(">d", value),
    str: _text,
    Global: lambda value: pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode(),
}
