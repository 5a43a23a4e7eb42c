"""Watches a model's loading code: runs its copies together, and notes which tensors it writes."""

from __future__ import annotations

import dis
import sys
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.lazy.copying import copy_at_once
from lazyload.lazy.reader import Reader
from lazyload.lazy.tensor import AssigningData, LazyTensor
from lazyload.model.tensors import ModelTensor
from lazyload.planning.requests import Request
from lazyload.planning.specs import TensorSpecs
from lazyload.runtime import torch_private
from lazyload.runtime.dtensor import local_tensor
from lazyload.runtime.memory import storage_id

# The commonest calls that touch no values.
_DESCRIBE = {"size", "dim", "numel", "is_floating_point", "_set_grad_enabled"} | {
    f"{name}.__get__" for name in ("shape", "ndim", "dtype", "device", "is_meta", "requires_grad")
}
# These move no version counter. Code that takes a tensor's memory is taken to write to it.
_WRITE_UNSEEN = {"data.__set__", "data_ptr", "numpy", "__array__", "__dlpack__"}


class BatchingReader(Reader):
    """Holds back the requests of a copy, so that many copies make one run."""

    def __init__(self, specs: TensorSpecs, options: ReadOptions, progress: Progress) -> None:
        super().__init__(specs, options, _Borrowed(progress), is_strict=True)
        self.failure: Exception | None = None  # loading code may catch it, and go on
        self._holding: int | None = None
        self._storages: set[int] = set()
        self._requests: list[Request] = []
        self._targets: list[torch.Tensor] = []

    def hold(self, storage: int | None) -> None:
        """Other reads, such as those for a temporary tensor, still run at once."""
        if storage in self._storages:  # the copies may overlap, and a run has no order
            self.flush()
        self._holding = storage

    def fill(self, requests: Sequence[Request], targets: Sequence[torch.Tensor]) -> None:
        if self._holding is None or {*map(storage_id, targets)} != {self._holding}:
            super().fill(requests, targets)
        else:
            self._storages.add(self._holding)
            self._requests += requests
            self._targets += [target.detach() for target in targets]  # whatever becomes of them

    def flush(self) -> None:
        requests, targets = self._requests, self._targets
        self._storages, self._requests, self._targets = set(), [], []
        try:
            if requests:
                with torch_private.no_functions():  # `Copies` need not watch this
                    super().fill(requests, targets)
        except Exception as error:
            self.failure = self.failure or error
            raise


class _Borrowed(Progress):
    """Another's progress, which the reader must not close."""

    def __init__(self, progress: Progress) -> None:
        vars(self).update(advance=progress.advance, idle=progress.idle, is_ahead=progress.is_ahead)


class Copies(AssigningData):
    """A copy from a lazy tensor waits until the model's own code could see its result.

    That is, until such code resumes after the copy, a post-hook runs, or any operation is given
    a real tensor.
    """

    def __init__(
        self,
        model: nn.Module,
        reader: BatchingReader,
        done: Iterable[tuple[torch.Tensor, torch.Tensor]],  # the target and source of past copies
        watched: Iterable[ModelTensor],
        blank: Iterable[ModelTensor],  # those of `watched` whose memory is uninitialised
    ) -> None:
        super().__init__()
        self.errors: list[Exception] = []  # of copies; load_state_dict keeps only their text
        self._model, self._reader = model, reader
        self._done = {(id(target), _storage(target), id(source)) for target, source in done}
        self._before = {entry: _mark(entry.tensor) for entry in watched}
        self._blank = {self._before[entry][0]: entry for entry in blank}
        self._written: set[int] = set()

    def is_written(self, entry: ModelTensor) -> bool:
        before = self._before[entry]
        return before[0] in self._written or before != _mark(entry.tensor)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._model.modules():
                hooks = torch_private.load_post_hooks(module)
                for key, hook in hooks.items():
                    hooks[key] = partial(self._run_post_hook, hook)
                    stack.callback(_restore, hooks, key, hook)
            stack.enter_context(
                self._model.register_load_state_dict_post_hook(lambda *_: self._reader.flush())
            )
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name == "shape.__get__" and type(args[0]) is LazyTensor:
            with torch_private.no_subclass_functions():  # half of the time is the second dispatch
                return func(*args)
        if name in _DESCRIBE:
            return func(*args, **kwargs)
        call = partial(super().__torch_function__, func, types, args, kwargs)
        try:
            if (
                name == "copy_"
                and len(args) > 1
                and type(args[1]) is LazyTensor is not type(args[0])
            ):
                return self._copy(call, args[0], args[1], sys._getframe(1))
            return self._operate(call, name, args, kwargs)
        except Exception as error:
            if name == "copy_":
                self.errors.append(error)
            raise

    def _copy(self, call: Callable[[], Any], target: Any, source: Any, caller: FrameType) -> Any:
        storage = _storage(target)
        if (id(target), storage, id(source)) in self._done and storage not in self._written:
            return target
        self._zero_if_blank(storage, target)
        self._reader.hold(storage)
        try:
            with torch_private.no_subclass_functions():
                is_copied = type(target) is nn.Parameter and copy_at_once(target, source)
            result = target if is_copied else call()
        finally:
            self._reader.hold(None)
        self._written.add(storage)
        if not _returns_to_torch(caller, self._model):
            self._reader.flush()
        return result

    def _operate(self, call: Callable[[], Any], name: str, args: Any, kwargs: Any) -> Any:
        if (out := kwargs.get("out")) is not None:
            name += "_"  # it works in place, on the first of these leaves
        leaves = torch_private.tree_leaves((out, args, kwargs))
        real = [t for t in leaves if isinstance(t, torch.Tensor) and type(t) is not LazyTensor]
        if not real:
            return call()
        self._reader.flush()
        before = list(map(_mark, real))
        for index, (storage, _) in enumerate(before):
            is_target = not index and name in ("copy_", "data.__set__")
            self._zero_if_blank(storage, real[0] if is_target else None)
        result = call()
        self._written.update(old[0] for t, old in zip(real, before) if _mark(t) != old)
        has_no_version = before[0][1] is None  # it is an inference tensor
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in _WRITE_UNSEEN or (has_no_version and is_in_place):
            self._written.add(before[0][0])
        if is_in_place and name.startswith("_foreach_"):  # it may move no version counter either
            self._written.update(map(_storage, real[: len(args[0])]))
        return result

    def _zero_if_blank(self, storage: int, overwritten: torch.Tensor | None) -> None:
        """Before its first use, since the code may write only a part."""
        if (entry := self._blank.pop(storage, None)) and not self.is_written(entry):
            whole = local_tensor(entry.tensor)
            if overwritten is None or local_tensor(overwritten).numel() != whole.numel():
                whole.data.zero_()

    def _run_post_hook(self, hook: Any, *args: Any) -> Any:
        if torch_private.is_fsdp_hook(hook):  # `ModelTensor.connect` does its work
            return None
        self._reader.flush()
        result = hook(*args)
        self._reader.flush()
        return result


def _restore(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:  # a hook may remove itself
        hooks[key] = hook


@lru_cache(maxsize=256)
def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return f"{getattr(func.__self__, '__name__', '')}.{name}" if is_property else name


def _storage(tensor: torch.Tensor) -> int:
    with torch_private.no_subclass_functions():
        return storage_id(local_tensor(tensor))


def _mark(tensor: torch.Tensor) -> tuple[int, int | None]:
    """Its storage and its version."""
    with torch_private.no_subclass_functions():
        return _storage(tensor), None if tensor.is_inference() else torch_private.version_of(tensor)


def _returns_to_torch(frame: FrameType | None, model: nn.Module) -> bool:
    """Whether none of the calls in progress, up to load_state_dict, has foreign code left to run.

    Such code could hand the tensor to a C++ extension, which no mode of torch's would see. Most
    overrides of `_load_from_state_dict` have none, since they end with the call to `super()`.
    """
    while frame:
        if frame.f_code is nn.Module.load_state_dict.__code__ and frame.f_locals["self"] is model:
            return True
        is_torch = frame.f_globals.get("__name__") in torch_private.KNOWN_LOADERS
        if not (is_torch or _is_last_call(frame.f_code, frame.f_lasti)):
            return False
        frame = frame.f_back
    return False


@lru_cache(maxsize=256)
def _is_last_call(code: CodeType, offset: int) -> bool:
    later = (step.opname for step in dis.get_instructions(code) if step.offset > offset)
    return next((n for n in later if n not in ("POP_TOP", "LOAD_CONST")), "").startswith("RETURN_")
