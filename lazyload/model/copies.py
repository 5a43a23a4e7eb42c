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

    @contextmanager
    def holding(self, storage: int) -> Iterator[None]:
        """Other reads, such as those for a temporary tensor, still run at once."""
        if storage in self._storages:  # the copies may overlap, and a run has no order
            self.flush()
        self._holding = storage
        try:
            yield
        finally:
            self._holding = None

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
        self._done = {(id(target), _mark(target)[0], id(source)) for target, source in done}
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
        call = partial(super().__torch_function__, func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in _DESCRIBE:
            return call()
        if (out := (kwargs or {}).get("out")) is not None:
            name += "_"  # it works in place, on the first of these leaves
        is_copy = name == "copy_" and len(args) > 1 and isinstance(args[1], LazyTensor)
        leaves = args[:1] if is_copy else torch_private.tree_leaves((out, args, kwargs))
        real = [t for t in leaves if isinstance(t, torch.Tensor) and not isinstance(t, LazyTensor)]
        if not real:
            return call()
        try:
            if is_copy:
                return self._copy(call, args[0], args[1], sys._getframe(1))
            self._reader.flush()
            return self._operate(call, name, real)
        except Exception as error:
            if name == "copy_":
                self.errors.append(error)
            raise

    def _copy(self, call: Callable[[], Any], target: Any, source: Any, caller: FrameType) -> Any:
        storage, _ = _mark(target)
        if (id(target), storage, id(source)) in self._done and storage not in self._written:
            return target
        with self._reader.holding(storage):
            result = self._operate(call, "copy_", [target])
        if not _returns_to_torch(caller, self._model):
            self._reader.flush()
        return result

    def _operate(self, call: Callable[[], Any], name: str, tensors: list[torch.Tensor]) -> Any:
        before = [_mark(tensor) for tensor in tensors]
        for index, (storage, _) in enumerate(before):
            if (entry := self._blank.pop(storage, None)) and not self.is_written(entry):
                whole, part = local_tensor(entry.tensor), local_tensor(tensors[index])
                is_overwritten = not index and name in ("copy_", "data.__set__")
                if not (is_overwritten and part.numel() == whole.numel()):
                    whole.data.zero_()  # the code may write only a part
        result = call()
        self._written.update(old[0] for t, old in zip(tensors, before) if _mark(t) != old)
        has_no_version = before[0][1] is None  # it is an inference tensor
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if name in _WRITE_UNSEEN or (has_no_version and is_in_place):
            self._written.add(before[0][0])
        return result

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


def _mark(tensor: torch.Tensor) -> tuple[int, int | None]:
    """Its storage and its version."""
    with torch_private.no_subclass_functions():
        version = None if tensor.is_inference() else torch_private.version_of(tensor)
        return storage_id(local_tensor(tensor)), version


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
