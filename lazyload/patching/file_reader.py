"""The reader of tensors that no block ever ends. It can also map them."""

from __future__ import annotations

import mmap
import os
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Iterable

import torch

from lazyload.api.arguments import parse_reading
from lazyload.core.expression import Expression
from lazyload.core.manifest import Source, Stored
from lazyload.distributed.group import may_have_neighbours
from lazyload.engine.engine import Engine
from lazyload.engine.progress import show_progress
from lazyload.lazy.joint import OpenEndedReader
from lazyload.planning.specs import TensorSpecs, distinct_bytes
from lazyload.runtime import devices
from lazyload.storage.held import HeldPath

if TYPE_CHECKING:
    from lazyload.api.options import Options
    from lazyload.lazy.buffer import Buffer

# Without it, the kernel refuses a private mapping that is larger than the host's memory.
MAP_NORESERVE = 0x4000


class FileReader(OpenEndedReader):
    def __init__(self, specs: TensorSpecs, options: Options, keeps_rereads: bool) -> None:
        reading = replace(parse_reading(options), is_shared=may_have_neighbours())
        # A bar would stay open for as long as the tensors live, so it must be asked for.
        progress = show_progress("loading", distinct_bytes(specs), bool(options.get("progress")))
        super().__init__(specs, reading, progress)
        weakref.finalize(self, progress.close)
        self.keeps_rereads, self._first_pid = keeps_rereads, os.getpid()
        self._mappings: dict[Source, mmap.mmap] = {}

    def before_whole_read(self, buffer: Buffer) -> None:
        """A DataLoader's workers would have shared their parent's memory. They share the file's."""
        spec = self._specs.get(buffer.name)
        is_as_saved = spec and spec.tensor is buffer.source and buffer.device.type == "cpu"
        if is_as_saved and os.getpid() != self._first_pid and buffer.real is None:
            mapped = self.mapped(buffer.name)
            if mapped is not None:
                self.check([buffer.name])
                buffer.real = mapped.view(-1)

    def mapped(self, name: str) -> torch.Tensor | None:
        """Writes to it stay in this process. None unless its values lie in a local file as is."""
        tensor = self._specs[name].tensor
        flat = self._map(tensor, devices.torch_dtype(tensor.dtype, name), tensor.dtype.itemsize)
        with torch.inference_mode(False):
            return None if flat is None else flat.view(tensor.shape).detach()

    def mapped_bytes(self, name: str) -> torch.Tensor | None:
        """These need not be aligned."""
        return self._map(self._specs[name].tensor, torch.uint8, 1)

    def check(self, names: Iterable[str]) -> None:
        """Reads these against their checksums, since nothing sees a mapped tensor being read."""
        specs = [self._specs[name] for name in names]
        if specs and self.options.verify:
            with Engine(specs, self.options, self._progress) as engine:
                engine.finish()

    def _map(self, tensor: Expression, dtype: torch.dtype, itemsize: int) -> torch.Tensor | None:
        if type(tensor) is not Stored or tensor.byte_strides or tensor.fixes or not tensor.nbytes:
            return None
        source = tensor.record.source
        if not isinstance(source, Source) or len(source.extents) != 1:
            return None
        path = source.extents[0].path
        offset = source.extents[0].offset + tensor.record.offset + tensor.offset_bytes
        if not isinstance(path, HeldPath) or offset % itemsize:
            return None
        if source not in self._mappings:
            try:
                with open(path, "rb") as file:
                    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
                    self._mappings[source] = mmap.mmap(file.fileno(), 0, flags)
            except OSError:  # a limit on the address space, or a mount that maps no files
                return None
        count = tensor.nbytes // itemsize
        with torch.inference_mode(False):
            return torch.frombuffer(self._mappings[source], dtype=dtype, count=count, offset=offset)
