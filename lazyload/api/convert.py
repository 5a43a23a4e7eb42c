"""The call that converts."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

from lazyload.api.arguments import (
    check_choice,
    check_local,
    open_catalog,
    parse_path,
    parse_reading,
    parse_rules,
    parse_size,
    parse_target,
)
from lazyload.api.options import AnyPath, ConvertOptions, Options, takes
from lazyload.conversion.destination import Destination
from lazyload.conversion.form import Form
from lazyload.conversion.outputs import WRITERS, Output
from lazyload.conversion.plan import Conversion, plan_conversion
from lazyload.conversion.survey import check_not_hidden, open_workspace
from lazyload.conversion.workspace import Workspace
from lazyload.conversion.write import stream_tensors, write_file
from lazyload.core.collector import collector_paused
from lazyload.core.text import listing, log, printable
from lazyload.engine.progress import Progress, show_progress
from lazyload.engine.staging import Block
from lazyload.errors import CheckpointError, UsageError
from lazyload.layouts import open_components
from lazyload.layouts.huggingface.diffusers import SeveralModels
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import log_omissions
from lazyload.storage.base import Folder

if TYPE_CHECKING:
    from typing_extensions import Unpack

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


@takes(ConvertOptions)
def convert(
    source: AnyPath,
    destination: AnyPath,
    *,
    format: str = "safetensors",
    max_shard_size: int | str | None = None,
    force: bool = False,
    **options: Unpack[ConvertOptions],
) -> list[Path]:
    """Streams a checkpoint into new files, and returns the weights files in rank order.

    Args:
        source: Anything that `load_tp_checkpoint` reads. It is never written.
            A diffusers pipeline is converted component by component.
        destination: One file if it ends in ".safetensors"; else a folder with a file for each rank.
        format: "safetensors", or "pt" for `latest` and `<tag>/mp_rank_XX_model_states.pt`.
        max_shard_size: Bytes, or text such as "5GB". Writes one rank with a Hugging Face index.
        force: Replace a checkpoint at the destination, once the new one is whole.

    `dtype` spares what the model's folder says to keep in float32. The folder's other files are
    copied, and a warning lists any that are not.

    An interrupted conversion resumes when it
    is called again. Under torchrun the processes share the files, and each returns when all exist.
    """
    check_choice("format", format, tuple(WRITERS))
    check_local("The destination", destination)
    reading = parse_reading(options)
    target, progress = parse_target(options), options.get("progress")
    max_shard_bytes = (
        None if max_shard_size is None else parse_size("max_shard_size", max_shard_size)
    )
    path = Path(parse_path(destination))
    is_file = path.suffix == ".safetensors"
    process, processes = _place_in_job()
    form = Form(target, format, path.name if is_file else "", max_shard_bytes)
    with collector_paused():
        catalogs, pipeline = _open_models(source, options, form)
        conversion = plan_conversion(catalogs, pipeline, form, path)
    # Ranks that are cut from one shard may each want a part of the same bytes.
    is_shared = any(c.degree(target) > c.layout.world_size for c in catalogs.values())
    reading = replace(reading, is_shared=is_shared)
    if process == 0:
        for catalog in catalogs.values():
            log_omissions(catalog, target, records_rules=True)
        _log_plan(conversion, path)

    def write(output: Output, display: Progress, temporary: str) -> None:
        write_file(temporary, output.writer(), reading, _calculate, display)

    def checksums(output: Output) -> dict[str, int]:
        return stream_tensors(None, output.writer(), reading, _calculate, Progress())

    place = Destination(path, is_file, conversion, checksums)
    job = _job_name(conversion.identity) if processes > 1 else None
    try:
        with open_workspace(place, force, job) as workspace:
            share = conversion.outputs[process::processes]
            _produce(workspace, share, write, progress if process == 0 else False)
            workspace.commit()
        if force and not is_file:
            check_not_hidden(place)
    except OSError as error:
        raise CheckpointError(
            f"{path} can't be written: {error.strerror or error}. Once that is mended, run the "
            "same command again; it resumes."
        ) from None
    return place.paths


def _open_models(
    source: AnyPath, options: Options, form: Form
) -> tuple[dict[str, Catalog], Folder | None]:
    """One model, or a pipeline's components and its folder."""
    try:
        return {"": open_catalog(source, options)}, None
    except SeveralModels as error:
        pipeline, components = error.folder, error.components
    is_plain = form.format == "safetensors" and not (form.file_name or form.target.scheme)
    is_whole = options.get("key") is None and options.get("include") is None
    is_whole = is_whole and not any(map(options.get, ("exclude", "rename", "rules")))
    if not (is_plain and is_whole) or form.target.world_size not in (None, 1):
        raise UsageError(
            f"{pipeline.path} is a diffusers pipeline, which converts to a folder of safetensors, "
            "with --dtype, --variant and --max-shard-size. For anything else, pass the folder of "
            f"one of its components: {listing(components)}."
        )
    layouts = open_components(pipeline, components, options.get("variant"))
    path, no_rules = parse_path(source), parse_rules(None)
    return {name: Catalog(path, layout, no_rules) for name, layout in layouts.items()}, pipeline


def _log_plan(conversion: Conversion, path: Path) -> None:
    if path.suffix in TORCH_SUFFIXES:
        log.warning(
            "%s will be a folder, in spite of its name. Only a name that ends in .safetensors "
            "gives one file. With --format pt, the folder holds files for torch.load.",
            printable(str(path)),
        )
    for note in conversion.notes:
        log.warning("%s", printable(note))
    if conversion.left_out:
        log.warning("left out of %s: %s", printable(str(path)), conversion.omissions())


def _produce(
    workspace: Workspace,
    share: list[Output],
    write: Callable[[Output, Progress, str], None],
    progress: bool | None,
) -> None:
    """The other processes' files come last, in case those died or never came."""
    pending = workspace.pending()
    names = {output.name for output in pending}
    own = [output for output in share if output.name in names]
    total_bytes = sum(output.read_bytes for output in own)
    try:
        with show_progress("converting", total_bytes, progress, long=True) as display:
            for outputs, wait in ((own, False), (pending[::-1], False), (pending, True)):
                for output in outputs:
                    workspace.produce(output, partial(write, output, display), wait)
    except BaseException:
        workspace.abandon()
        raise


def _calculate(name: str, block: Block, operands: Iterator[Block]) -> None:
    from lazyload.runtime.calculate import calculate  # most conversions never import torch

    calculate(name, block, operands)


def _place_in_job() -> tuple[int, int]:
    """From torchrun's variables, since a process group would need torch."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), max(int(size), 1)) if rank.isdigit() and size.isdigit() else (0, 1)


def _job_name(identity: str) -> str:
    """Not MASTER_ADDR, which the hosts of one job may spell differently."""
    settings = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
    return hashlib.sha256(ascii((identity, settings)).encode()).hexdigest()[:32]
