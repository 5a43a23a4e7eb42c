"""A save, from the snapshot of a state to its files in place."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping

from torch import nn

from lazyload.conversion.write import stream_tensors
from lazyload.core.collector import collector_paused
from lazyload.core.expression import Expression
from lazyload.core.text import log, name_tensors
from lazyload.distributed.exchange import Exchange
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.errors import CheckpointError, UsageError
from lazyload.formats.pickler import TensorRef, ordered
from lazyload.formats.torch_writer import TorchWriter
from lazyload.frameworks import framework_of
from lazyload.frameworks.base import Framework
from lazyload.frameworks.wrappers import plain_names, unwrap
from lazyload.layouts import open_layout
from lazyload.layouts.base import Query
from lazyload.layouts.huggingface.files import ADAPTER, TORCH_SUFFIXES
from lazyload.lazy.expressions import read_options_of
from lazyload.planning.specs import Target
from lazyload.runtime.calculate import calculate
from lazyload.runtime.dtensor import local_tensor
from lazyload.saving.agreement import agree
from lazyload.saving.contents import Contents, pretrained_contents
from lazyload.saving.files import Files, folder_of, safetensors_file, stamp_for, torch_file
from lazyload.saving.shards import hold
from lazyload.saving.snapshot import Snapshot, take_snapshot
from lazyload.saving.transform import transform_folder, transformed
from lazyload.saving.write import Writing, write_files


@dataclass(frozen=True)
class SaveOptions:
    path: Path
    target: Target
    max_shard_bytes: int | None
    force: bool
    buffer_bytes: int
    progress: bool | None
    parse_size: Callable[[int | str], int]  # for a framework's own default

    @property
    def is_torch(self) -> bool:
        return self.path.suffix in TORCH_SUFFIXES

    @property
    def is_file(self) -> bool:
        return self.is_torch or self.path.suffix == ".safetensors"


def save_state(
    state: Any, snapshot: Snapshot, options: SaveOptions, exchange: Exchange, cleanup: ExitStack
) -> list[Path]:
    framework = framework_of(unwrap(state)) if isinstance(state, nn.Module) else None
    metadata: Mapping[str, str] = {}
    if framework and not options.is_file and snapshot.is_mapping:  # else the module was refused
        own, metadata = framework.quantized_state()
        plain = plain_names(framework.model)
        if wrapped := [name for name in own or () if plain(name) != name]:
            raise UsageError(
                f"The quantizer would store {name_tensors(wrapped)} under a wrapper's names, so "
                "nothing was saved. Compile layers with layer.compile(), which keeps their names."
            )
        snapshot = take_snapshot(own) if own else snapshot
    _check(snapshot, options)
    found, is_first = snapshot.tensors, exchange.index == 0
    reading = read_options_of(local_tensor(each.tensor) for each in found.values())
    reading = replace(reading, buffer_bytes=options.buffer_bytes)
    with collector_paused():
        held = {name: hold(name, each.tensor) for name, each in found.items()}
    buffers = {name for name, each in found.items() if each.is_buffer}
    values = {**snapshot.values, **_settings(options)}
    tensors, spans_hosts = agree(exchange, held, values, buffers, partial(_checksums, reading))
    with collector_paused():
        if options.is_file:
            files = _plan_file(tensors, snapshot, options)
        else:
            contents = Contents({"": tensors})
            if framework:
                real = {name: each.tensor for name, each in found.items()}
                contents = pretrained_contents(framework, tensors, real, reading, is_first)
            files = _plan_folder(replace(contents, metadata=metadata), framework, options, is_first)
    force = options.force or options.is_file
    write_files(files, Writing(exchange, reading, spans_hosts, force, options.progress), cleanup)
    if is_first and options.force:
        _warn_if_hidden(files)
    return [files.destination.folder / name for name in files.writers]


def _check(snapshot: Snapshot, options: SaveOptions) -> None:
    for fault in snapshot.faults:
        raise fault
    is_nested = snapshot.not_flat or not snapshot.is_mapping
    if options.target.is_compressed and options.is_file:
        raise UsageError(
            f"quantize={options.target.quantize!r} writes a folder, whose config describes the "
            f"scheme, and {options.path.name} is one file."
        )
    if options.target.scheme and is_nested:
        raise UsageError("quantize takes a module or a flat dict, and not a training state.")
    if not options.is_torch and is_nested:
        what = name_tensors(snapshot.not_flat) if snapshot.is_mapping else "The state"
        raise UsageError(
            f"{what} can't be stored in safetensors, which takes a module or a flat dict of names "
            "and tensors. Nothing was saved. For a nested state, name a .pt file."
        )
    if options.is_file and options.max_shard_bytes:
        raise UsageError(f"max_shard_size needs a folder, and {options.path.name} is one file.")


def _warn_if_hidden(files: Files) -> None:
    """`force` leaves other families' files alone, and a load may take those first."""
    for name, stem in files.destination.stems.items():
        folder = files.destination.folder / name
        with suppress(CheckpointError):  # a load will then say so itself
            layout = open_layout(str(folder), Query())
            if stem != ADAPTER and (layout.stem, Path(layout.name)) != (stem, folder):
                log.warning(
                    "%s also holds an earlier checkpoint (%s), which lazyload would load in place "
                    "of the one just saved. Move that away.",
                    folder,
                    layout.family,
                )


def _settings(options: SaveOptions) -> dict[str, str]:
    """Hosts may know one place by different paths, so only its kind must be equal."""
    return {
        "the path": options.path.suffix if options.is_file else "a folder",
        "dtype": str(options.target.dtype),
        "quantize": str(options.target.quantize),
        "max_shard_size": str(options.max_shard_bytes),
    }


def _checksums(reading: ReadOptions, tensors: Mapping[str, Expression]) -> dict[str, int]:
    writer = TorchWriter(tensors, stamp_for(tensors), {})
    return stream_tensors(None, writer, reading, calculate, Progress())


def _plan_file(tensors: dict[str, Expression], snapshot: Snapshot, options: SaveOptions) -> Files:
    tensors = transformed(tensors, options.target, lambda name: snapshot.tensors[name].is_weight)
    if not options.is_torch:
        return safetensors_file(options.path, tensors)
    if options.target.scheme:  # the state is flat, and has gained scales
        return torch_file(options.path, tensors, ordered({n: TensorRef(n) for n in tensors}))
    return torch_file(options.path, tensors, snapshot.payload)


def _plan_folder(
    contents: Contents, framework: Framework | None, options: SaveOptions, is_first: bool
) -> Files:
    dtype = options.target.dtype
    wide = framework.kept_wide(dtype) if framework and dtype else ()
    transform_folder(contents, options.target, wide, is_first)
    default = options.parse_size(contents.max_shard_size) if contents.max_shard_size else None
    return folder_of(options.path, contents, options.max_shard_bytes or default)
