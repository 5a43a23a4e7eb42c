"""Reads torch's pickles without importing or calling anything that they name."""

from __future__ import annotations

import io
import pickle
from functools import partial
from math import prod
from typing import Any, Callable, NamedTuple

from lazyload.core import limits
from lazyload.core.dtypes import DTYPES, UINT8, DType
from lazyload.core.expression import Expression
from lazyload.core.extension import native
from lazyload.core.manifest import CONJUGATE, NEGATE, Record, Shape, Stored
from lazyload.core.strides import span_bytes, unless_contiguous
from lazyload.errors import CheckpointError, cut_off, damaged, past_limit
from lazyload.formats.opaque import Opaque
from lazyload.formats.tensor_classes import RankPart, packed_weight, wrapped_weight, wrapper_for
from lazyload.formats.tensor_file import Deferred

# Takes a storage's key and its size in bytes; None if the file has no such record.
FindRecord = Callable[[str, int], "Record | None"]

_STORAGES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage}
_STORAGES.update(dict.fromkeys(("UntypedStorage", "_UntypedStorage"), UINT8))
_QUANTIZED_STORAGES = {"QInt32Storage": DTYPES["int32"]}
_QUANTIZED_STORAGES.update(
    dict.fromkeys(("QInt8Storage", "QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"), UINT8)
)

_UNLOADABLE = {
    "sparse": "is a sparse tensor. Save it dense, with .to_dense()",
    "meta": "is a meta tensor, saved without its values. Save the model once it is filled",
    "qtensor": "is a torch-quantized tensor. Save it as floats, with .dequantize()",
    "nested": "is a nested tensor. Save its parts, with .unbind()",
    "": "is a kind of tensor that keeps its values elsewhere (a subclass, say). Save it as a plain "
    "tensor",
}
_new = tuple.__new__  # skips a named tuple's own constructor, which is Python code


class Unloadable(Deferred):
    def __init__(self, source_name: str, reason: str) -> None:
        self._source_name, self._reason = source_name, reason

    def __setstate__(self, _: object) -> None:
        pass

    def resolve(self, name: str) -> Expression:
        raise CheckpointError(f"{self._source_name}: {name!r} {self._reason}.")


class _Storage(NamedTuple):
    dtype: DType
    record: Record
    offset_bytes: int
    nbytes: int


class _Dict(dict):  # type: ignore[type-arg]
    """An OrderedDict. Of its attributes, only a state dict's `_metadata` is kept."""

    module_versions: Any = None

    def __setstate__(self, state: Any) -> None:
        self.module_versions = state.get("_metadata") if isinstance(state, dict) else None


class _Hook(partial):  # type: ignore[type-arg]
    """One of our functions, in a form that a pickle can call but not alter."""

    def __setstate__(self, _: object) -> None:
        raise ValueError("a function is given a state")


def pickle_length(name: str, data: bytes) -> int:
    """0 if `data` ends before the pickle does."""
    try:
        return native.scan_pickle(data, limits.MAX_NESTING, limits.MAX_OBJECTS, limits.MAX_TENSORS)
    except native.LimitError as fault:
        raise past_limit(name, f"its pickle {fault}") from None
    except native.FileError as fault:
        raise damaged(name, f"its pickle {fault}") from None


def is_shape(value: object) -> bool:
    return (
        type(value) is tuple
        and len(value) <= limits.MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 1 << 63 for n in value)
    )


def check_size(name: str, shape: Shape, dtype: DType) -> int:
    """The tensor's bytes. The other lengths of an empty tensor count too, as they do for torch."""
    if prod(filter(None, shape)) * dtype.itemsize > limits.MAX_TENSOR_BYTES:
        raise past_limit(name, f"a tensor of shape {list(shape)} is too large")
    return prod(shape) * dtype.itemsize


class Unpickler(pickle.Unpickler):
    """`damage` tells of the first tensor that the file does not hold properly."""

    def __init__(
        self, name: str, data: bytes, find_record: FindRecord = lambda *_: None, fixes: int = 0
    ) -> None:
        # Buffered, so that the unpickler takes the data in blocks instead of by the opcode.
        super().__init__(io.BufferedReader(io.BytesIO(data)), encoding="utf-8", errors="replace")
        self.damage = ""
        self._name, self._data, self._find_record, self._fixes = name, data, find_record, fixes
        self._globals: dict[str, Any] = {}
        self._geometries: dict[tuple[Any, ...], tuple[Shape, int, Shape | None, int]] = {}
        self._pairs_left = limits.MAX_OBJECTS

    def load(self) -> Any:
        if not pickle_length(self._name, self._data):
            raise cut_off(self._name, "its pickle ends early")
        try:
            return super().load()
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # a bad pickle can make the unpickler raise nearly anything
            raise damaged(self._name, f"its pickle is invalid ({error!s:.200})") from None
        finally:
            self._globals.clear()
            self.memo = {}

    def find_class(self, module: str, name: str) -> Any:
        label = f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}"
        return self._global(label, self._stand_in)

    def persistent_load(self, identity: Any) -> Any:
        if type(identity) is str:
            raise CheckpointError(
                f"{self._name} was saved with pickle_protocol=0, which torch.load can't read "
                "either. Save it again with the default protocol."
            )
        if identity[0] == "module":  # the legacy format keeps a class's source beside it
            return identity[1] if isinstance(identity[1], type) else Opaque
        _, dtype, key, _, count = identity[:5]
        if type(dtype) is not DType:
            return Unloadable(self._name, "is in a kind of storage that lazyload does not know")
        if type(count) is not int or count < 0 or type(key) is not str:
            raise ValueError("a storage is misdescribed")
        nbytes = count * dtype.itemsize
        record = self._find_record(key, nbytes)
        if record is None:
            return self._broken(f"lies in the record data/{key:.200}, which is missing")
        if record.nbytes < nbytes:
            return self._broken(
                f"needs {nbytes:,} bytes, but the record data/{key:.200} is too small, with "
                f"{record.nbytes:,}"
            )
        if len(identity) > 5 and identity[5] is not None:  # before torch 0.4, storages had views
            _, first, length = identity[5]
            if not is_shape((first, length)) or first + length > count:
                return self._broken("reaches outside its storage")
            return _Storage(dtype, record, first * dtype.itemsize, length * dtype.itemsize)
        return _new(_Storage, (dtype, record, 0, nbytes))

    def _global(self, label: str, make: Callable[[str], Any]) -> Any:
        if label not in self._globals:
            if len(self._globals) >= limits.MAX_CLASSES:
                raise past_limit(self._name, f"it names over {limits.MAX_CLASSES:,} classes")
            self._globals[label] = make(label)
        return self._globals[label]

    def _stand_in(self, label: str) -> Any:
        module, _, name = label.rpartition(".")
        if module in ("torch", "torch.cuda", "torch.storage"):
            dtype = DTYPES.get(name) or _STORAGES.get(name) or _QUANTIZED_STORAGES.get(name)
            if dtype:
                return dtype
        hook = _HOOKS.get(label)
        if hook:
            return _Hook(hook, self)
        if module.startswith("torch") and name.startswith("_rebuild"):
            reason = next(reason for word, reason in _UNLOADABLE.items() if word in name)
            return _Hook(lambda *_: Unloadable(self._name, reason))
        wrapper = wrapper_for(module, name)
        if wrapper:
            return type(name, (wrapper,), {"label": label, "source_name": self._name})
        return _opaque_class(label)

    def _attribute(self, owner: Any, name: Any, *_: Any) -> Any:
        """Before protocol 4, a class inside a class is pickled as a call of getattr."""
        if isinstance(owner, type) and type(name) is str:
            return self._global(f"{getattr(owner, 'label', '')[:200]}.{name[:200]}", _opaque_class)
        return Opaque(owner, name)

    def _instance(self, cls: Any, base: Any, content: Any) -> Any:
        """Before protocol 2, every object is made so. `content` is that of a built-in base."""
        made = cls if isinstance(cls, type) else Opaque
        instance = made() if content is None else made(content)
        if type(content) is list and isinstance(instance, Opaque):
            instance.members = content
        return instance

    def _broken(self, fault: str) -> Unloadable:
        self.damage = self.damage or f"a tensor {fault}"
        return Unloadable(self._name, f"{fault}. The file is damaged: download or copy it again")

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = None,
        hooks: Any = None,
        bits: Any = None,
    ) -> Any:
        if type(storage) is not _Storage:
            return self._same_tensor(storage if type(storage) is Unloadable else None)
        dtype, record, start, storage_bytes = storage
        if type(offset) is not int or offset < 0:
            return self._broken("starts outside its storage")
        geometry = self._geometries.get((dtype, shape, strides))  # few shapes occur
        if geometry is None:
            if not (is_shape(shape) and is_shape(strides) and len(shape) == len(strides)):
                return self._broken("has an invalid shape or strides")
            geometry = self._measure(record, dtype, shape, strides)
        shape, nbytes, byte_strides, span = geometry
        offset = offset * dtype.itemsize if nbytes else 0
        if offset + span > storage_bytes:
            return self._broken(
                f"reaches outside its storage: {offset + span:,} bytes into {storage_bytes:,}"
            )
        fixes = self._fixes if dtype.itemsize > 1 else 0
        if bits:
            fixes |= CONJUGATE if bits.get("conj") and dtype.kind == "complex" else 0
            fixes |= NEGATE if bits.get("neg") else 0
        return _new(Stored, (dtype, shape, nbytes, record, start + offset, byte_strides, fixes))

    def _measure(
        self, record: Record, dtype: DType, shape: Shape, strides: Shape
    ) -> tuple[Shape, int, Shape | None, int]:
        nbytes = check_size(self._name, shape, dtype)
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        kept = unless_contiguous(shape, in_bytes, dtype.itemsize)
        geometry = shape, nbytes, kept, span_bytes(Stored(dtype, shape, nbytes, record, 0, kept))
        self._geometries[dtype, shape, strides] = geometry
        return geometry

    def _untyped_tensor(self, storage: Any, *arguments: Any) -> Any:
        offset, shape, strides, _, _, dtype, *bits = arguments
        if type(dtype) is not DType:
            label = getattr(dtype, "label", "")
            return Unloadable(self._name, f"has the unknown dtype {label}. Upgrade lazyload")
        if type(storage) is _Storage:
            storage = storage._replace(dtype=dtype)
        return self._tensor(storage, offset, shape, strides, None, None, *bits)

    def _same_tensor(self, tensor: Any, *_: Any) -> Any:
        if type(tensor) is Stored or isinstance(tensor, Deferred):
            return tensor
        return Unloadable(self._name, _UNLOADABLE[""])

    def _subclass(self, rebuild: Any, cls: Any, arguments: Any, state: Any) -> Any:
        if isinstance(cls, type) and issubclass(cls, RankPart):
            return cls(state)
        weight = wrapped_weight(cls, state)
        if weight is not None:
            return self._same_tensor(weight)
        if packed := packed_weight(self._name, cls, arguments, state):
            return packed
        # Only in a tuple has the scan counted what the arguments cost to hash.
        known = type(rebuild) is _Hook and type(arguments) is tuple
        return self._same_tensor(rebuild(*arguments) if known else None)

    def _size(self, lengths: Any) -> Any:
        return lengths if is_shape(lengths) else Opaque(lengths)

    def _ordered_dict(self, pairs: Any = ()) -> _Dict:
        if not pairs:
            return _Dict()
        self._pairs_left -= len(pairs)  # Python 2 passed the items here
        if self._pairs_left < 0:
            raise past_limit(self._name, f"it holds over {limits.MAX_OBJECTS:,} objects")
        return _Dict((key if type(key) is str else Opaque(key), value) for key, value in pairs)


def _opaque_class(label: str) -> type[Opaque]:
    return type("Opaque", (Opaque,), {"__slots__": (), "label": label})


_HOOKS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": Unpickler._tensor,
    "torch._utils._rebuild_tensor_v2": Unpickler._tensor,
    "torch._utils._rebuild_tensor_v3": Unpickler._untyped_tensor,
    "torch._utils._rebuild_parameter": Unpickler._same_tensor,
    "torch._utils._rebuild_parameter_with_state": Unpickler._same_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Unpickler._same_tensor,
    "torch._tensor._rebuild_from_type": Unpickler._subclass,
    "torch._tensor._rebuild_from_type_v2": Unpickler._subclass,
    "torch.tensor._rebuild_from_type": Unpickler._subclass,
    "torch.Size": Unpickler._size,
    "collections.OrderedDict": Unpickler._ordered_dict,
    "builtins.getattr": Unpickler._attribute,
    "copy_reg._reconstructor": Unpickler._instance,
    "copyreg._reconstructor": Unpickler._instance,
}
