"""`load` for what torch.load does not open: a safetensors file, or a folder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lazyload import lazy
from lazyload.core import totals
from lazyload.core.expression import Expression, sources_of
from lazyload.core.manifest import Inflated, Source
from lazyload.core.text import log, printable
from lazyload.patching.held_files import hold_in_place
from lazyload.patching.storages import NotStreamable
from lazyload.patching.tensors import Tensors, empty_storage
from lazyload.planning.specs import distinct_bytes
from lazyload.runtime import devices, torch_private
from lazyload.runtime.rebuild import rebuild

if TYPE_CHECKING:
    from lazyload.api.options import Options


def load_tree(name: str, tree: Any, map_location: Any, options: Options) -> Any:
    """`map_location` chooses one device, as if every tensor had been saved from the CPU."""
    restore = torch_private.storage_restorer(map_location)
    device: torch.device = restore(empty_storage(0, devices.CPU), "cpu").device

    stored: dict[str, Expression] = {}  # in the order in which `rebuild` asks for them

    def note(flat_name: str, tensor: Expression) -> None:
        stored[f"{flat_name} ({len(stored)})" if flat_name in stored else flat_name] = tensor

    rebuild(name, tree, note)
    try:
        for source in sources_of(list(stored.values())):
            file = source.deflated if isinstance(source, Inflated) else source
            if isinstance(file, Source):
                hold_in_place(file)
    except NotStreamable as obstacle:
        log.warning("%s must stay unchanged until it is read: %s", printable(name), obstacle)

    tensors, names = Tensors(stored, options, is_open_ended=False), iter(stored)
    if not lazy.is_supported():
        tensors.reader.check(stored)
    totals.add(distinct_bytes(tensors.specs))
    return rebuild(name, tree, lambda *_: tensors.get(next(names), device))
