"""Stands in for an open safetensors file. The library itself checks it and answers about it."""

from __future__ import annotations

import inspect
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Mapping

import torch

from lazyload import lazy
from lazyload.core import totals
from lazyload.core.collector import collector_paused
from lazyload.errors import UsageError
from lazyload.formats import open_file
from lazyload.patching.held_files import hold
from lazyload.patching.storages import NotStreamable
from lazyload.patching.tensors import Tensors
from lazyload.runtime import devices

if TYPE_CHECKING:
    from lazyload.api.options import Options


def open_safetensors(safe_open: Any, given: Mapping[str, Any], options: Options) -> SafeOpen:
    """Raises CheckpointError or OSError where the call should go to `safe_open` instead."""
    device = _device_of(given.get("device", "cpu"))
    if given.keys() - {"filename", "framework", "device"} - _known_options(safe_open, given):
        raise NotStreamable("it has options that lazyload does not know")
    source = hold(given["filename"], os.path.abspath(given["filename"]))
    try:
        handle = safe_open(str(source.extents[0].path), "np")
    except Exception as error:  # the library's error has no public class in some releases
        raise NotStreamable(f"safetensors refuses it ({error})") from None
    with collector_paused():
        tensors = Tensors(open_file(source).payload, options, is_open_ended=True)
    for name, spec in tensors.specs.items():
        devices.torch_dtype(spec.dtype, name)
    return SafeOpen(handle, tensors, device)


def _known_options(safe_open: Any, given: Mapping[str, Any]) -> set[str]:
    with suppress(ValueError):  # an old release states no signature
        if given.get("backend") in ("mmap", "pread"):
            return {"backend"} & inspect.signature(safe_open).parameters.keys()
    return set()


def _device_of(device: Any) -> torch.device:
    if type(device) in (str, int) or device is None:
        with suppress(UsageError):
            resolved = devices.resolve_device("cpu" if device is None else device)
            if resolved.type == "cuda" or device in ("cpu", None):
                return resolved
    raise NotStreamable(f"it is wanted on the device {device!r}")


class SafeOpen:
    def __init__(self, handle: Any, tensors: Tensors, device: torch.device) -> None:
        self._handle, self._tensors, self._device = handle, tensors, device
        self._seen: set[str] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._handle)  # for isinstance

    def __enter__(self) -> SafeOpen:
        return self

    def __exit__(self, *error: Any) -> None:
        self._handle.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        """The handle gives numpy's arrays, so only what holds no values is taken from it."""
        if name not in ("keys", "metadata", "offset_keys"):
            raise AttributeError(f"'safe_open' object has no attribute {name!r}")
        return getattr(self._handle, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        self._handle.get_slice(name)  # raises for an unknown name, or once the file is closed
        return self._tensor(name)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        names = self._handle.offset_keys()
        self._start(names)
        with collector_paused():
            return {name: self._tensor(name) for name in names}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._handle.get_slice(name), lambda: self._tensor(name))

    def _tensor(self, name: str) -> torch.Tensor:
        self._start([name])
        return self._tensors.get(name, self._device)

    def _start(self, names: list[str]) -> None:
        new = [name for name in names if name not in self._seen]
        if not lazy.is_supported():
            self._tensors.reader.check(new)
        totals.add(sum(self._tensors.specs[name].nbytes for name in new))
        self._seen.update(new)


class _Slice:
    def __init__(self, described: Any, whole: Callable[[], torch.Tensor]) -> None:
        self.get_shape, self.get_dtype = described.get_shape, described.get_dtype
        self._whole = whole

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._whole()[index]
