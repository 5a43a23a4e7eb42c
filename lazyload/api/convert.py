"""The call that converts."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ContextManager, Iterator

from lazyload.api.arguments import (
    check_choice,
    check_local,
    open_catalog,
    parse_path,
    parse_reading,
    parse_rules,
    parse_size,
    parse_source,
    parse_target,
)
from lazyload.api.options import AnyPath, ConvertOptions, Options, takes
from lazyload.conversion.checks import check_not_hidden, check_source_is_safe
from lazyload.conversion.job import place_in_job, run_job
from lazyload.conversion.output_options import OutputOptions
from lazyload.conversion.outputs import WRITERS, Output
from lazyload.conversion.plan import Conversion, plan_conversion
from lazyload.conversion.write import stream_tensors, write_file
from lazyload.core.collector import collector_paused
from lazyload.core.text import listing, log
from lazyload.engine.progress import Progress
from lazyload.engine.staging import Block
from lazyload.errors import CheckpointError, UsageError
from lazyload.export.folders import open_adapter, open_model_folder
from lazyload.export.layout import Exported
from lazyload.frameworks.skeleton import describe_model
from lazyload.layouts import open_components
from lazyload.layouts.huggingface.diffusers import SeveralModels
from lazyload.layouts.huggingface.files import TORCH_SUFFIXES
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import log_omissions
from lazyload.storage.base import Folder

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes(ConvertOptions)
def convert(
    source: AnyPath,
    destination: AnyPath,
    *,
    adapter: AnyPath | None = None,
    config: AnyPath | None = None,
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
        adapter: The folder or URL of a peft LoRA, which is merged in before any cast.
        config: A folder or URL whose config and tokenizer go with weights that have none.
        format: "safetensors", or "pt" for `latest` and `<tag>/mp_rank_XX_model_states.pt`.
        max_shard_size: Bytes, or text such as "5GB". Writes one rank with a Hugging Face index.
        force: Replace a checkpoint at the destination, once the new one is whole.

    `dtype` spares what the model's folder says to keep in float32. The folder's other files are
    copied, and a warning lists any that are not.

    An interrupted conversion resumes when it is called again. Under torchrun the processes share
    the files, and each returns when all exist.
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
    if config is not None:  # transformers opens whole tensors
        target = replace(target, world_size=target.world_size or 1)
    wanted = OutputOptions(target, format, path.name if is_file else "", max_shard_bytes)
    with collector_paused():
        catalogs, pipeline = _open_models(source, options, wanted)
        if adapter is not None or config is not None:
            if pipeline:
                raise UsageError(
                    f"{pipeline.path} is a diffusers pipeline, and --adapter and --config are for "
                    f"one model. Pass the folder of one of its components: {listing(catalogs)}."
                )
            target = replace(target, world_size=catalogs[""].degree(target))
            wanted = replace(wanted, target=target)
            catalogs = {"": _export(catalogs[""], config, adapter)}
        conversion = plan_conversion(catalogs, pipeline, wanted, path)
    # Ranks that are cut from one shard may each want a part of the same bytes.
    is_shared = any(c.degree(target) > c.layout.world_size for c in catalogs.values())
    reading = replace(reading, is_shared=is_shared)
    if place_in_job()[0] == 0:
        for catalog in catalogs.values():
            log_omissions(catalog, target, records_rules=True)
        _log_plan(conversion, path)

    def write(output: Output, display: Progress, temporary: str) -> None:
        write_file(temporary, output.writer(), reading, _calculate, display)

    def checksums(output: Output) -> dict[str, int]:
        return stream_tensors(None, output.writer(), reading, _calculate, Progress())

    try:
        check_source_is_safe(conversion)
        with nullcontext() if adapter is None else _one_thread():
            run_job(conversion, force, write, checksums, progress)
        if force and not is_file:
            check_not_hidden(conversion)
    except OSError as error:
        raise CheckpointError(
            f"{path} can't be written: {error.strerror or error}. Once that is mended, run the "
            "same command again; it resumes."
        ) from None
    return [conversion.destination.folder / output.name for output in conversion.outputs]


def _open_models(
    source: AnyPath, options: Options, wanted: OutputOptions
) -> tuple[dict[str, Catalog], Folder | None]:
    """One model, or a pipeline's components and its folder."""
    try:
        return {"": open_catalog(source, options)}, None
    except SeveralModels as error:
        pipeline, components = error.folder, error.components
    is_plain = wanted.format == "safetensors" and not (wanted.file_name or wanted.target.scheme)
    is_whole = options.get("key") is None and options.get("include") is None
    is_whole = is_whole and not any(map(options.get, ("exclude", "rename", "rules")))
    if not (is_plain and is_whole) or wanted.target.world_size not in (None, 1):
        raise UsageError(
            f"{pipeline.path} is a diffusers pipeline, which converts to a folder of safetensors, "
            "with --dtype, --variant and --max-shard-size. For anything else, pass the folder of "
            f"one of its components: {listing(components)}."
        )
    layouts = open_components(pipeline, components, options.get("variant"))
    path, no_rules = parse_path(source), parse_rules(None)
    return {name: Catalog(path, layout, no_rules) for name, layout in layouts.items()}, pipeline


def _export(source: Catalog, config: AnyPath | None, adapter: AnyPath | None) -> Catalog:
    layout = Exported(source)
    model = None if config is None else open_model_folder(parse_source(config))
    lora = None if adapter is None else open_adapter(parse_source(adapter))
    if not (model and any(".base_layer." in name for name in model.reference)):  # as Phi-4 has
        layout.take_base(lora)
    if model:
        layout.take_config(model, describe_model)
    if lora:
        layout.merge(lora, describe_model)
    return Catalog(source.path, layout, parse_rules(None))


def _log_plan(conversion: Conversion, path: Path) -> None:
    if path.suffix in TORCH_SUFFIXES:
        log.warning(
            "%s will be a folder, in spite of its name. Only a name that ends in .safetensors "
            "gives one file. With --format pt, the folder holds files for torch.load.",
            path,
        )
    for note in conversion.notes:
        log.warning("%s", note)
    if conversion.left_out:
        log.warning("left out of %s: %s", path, conversion.omissions())


def _one_thread() -> ContextManager[None]:
    from lazyload.runtime.calculate import one_thread

    return one_thread()


def _calculate(name: str, block: Block, operands: Iterator[Block]) -> None:
    from lazyload.runtime.calculate import calculate  # most conversions never import torch

    calculate(name, block, operands)
