"""What a conversion is asked to write, checked against a source and adapted to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Mapping

from lazyload.conversion.metadata import output_metadata
from lazyload.core.text import name_tensors
from lazyload.errors import UsageError
from lazyload.layouts.base import Layout
from lazyload.layouts.corrections import HF_CONFIG
from lazyload.layouts.huggingface import HuggingFace, files, precision
from lazyload.layouts.parts import not_the_whole
from lazyload.planning.catalog import Catalog
from lazyload.planning.specs import Target


@dataclass(frozen=True)
class OutputOptions:
    target: Target
    format: str
    file_name: str  # empty when the destination is a folder
    max_shard_bytes: int | None
    stem: str = files.MODEL  # of the names of one rank's safetensors
    metadata: Mapping[str, str] = field(default_factory=dict)  # for each safetensors header
    notes: tuple[str, ...] = ()  # where it departs from what was asked


def adapt_options(options: OutputOptions, catalog: Catalog) -> OutputOptions:
    layout, target = catalog.layout, options.target
    _check(options, layout, catalog.degree(target))
    stem, max_shard_bytes, notes = library_stem(layout) or files.MODEL, options.max_shard_bytes, []
    if stem == files.ADAPTER and max_shard_bytes:
        max_shard_bytes = None
        notes.append("peft reads no sharded adapter, so it is written as one file")
    kept = precision.kept_wide(layout, target.dtype) if target.dtype else set()
    stored = [n for n, t in layout.probe.tensors.items() if n in kept and t.dtype != target.dtype]
    spared = catalog.selection.choose(catalog.name, stored)
    if spared:
        target = replace(target, spared=frozenset(spared))
        notes.append(
            f"the model keeps these in float32, so they are not cast: {name_tensors(spared)}"
        )
    if target.is_compressed:
        notes += catalog.compressed(target).notes
    has_header = options.format == "safetensors"
    metadata, warnings = output_metadata(catalog, target, has_header, bool(max_shard_bytes))
    return OutputOptions(
        target,
        options.format,
        options.file_name,
        max_shard_bytes,
        stem,
        metadata,
        (*notes, *warnings),
    )


def library_stem(layout: Layout) -> str:
    """Empty unless transformers, diffusers or peft wrote the folder, before it was split or not."""
    if layout.stem or layout.family != HuggingFace.family:
        return layout.stem
    if layout.config_file(HF_CONFIG) is None:
        return files.ADAPTER if layout.config_file("adapter_config.json") else files.MODEL
    is_diffusers = precision.DIFFUSERS_MARK in layout.settings(HF_CONFIG)
    return files.DIFFUSERS if is_diffusers else files.MODEL


def _check(options: OutputOptions, layout: Layout, degree: int) -> None:
    if layout.is_part:
        raise not_the_whole(layout.name)
    if options.target.is_compressed and (options.file_name or options.format != "safetensors"):
        raise UsageError(
            f"--quantize {options.target.quantize} writes a folder of safetensors, whose config "
            "describes the scheme. Name a folder as the destination, and leave --format out."
        )
    if options.file_name and degree > 1:
        raise UsageError(
            f"{layout.name} has {degree} ranks, and {options.file_name} holds one. Pass "
            "--world-size 1 to merge them, or name a folder as the destination."
        )
    if options.file_name and options.format != "safetensors":
        raise UsageError(
            f"--format {options.format} writes a folder, so it can't be named {options.file_name}."
        )
    if options.max_shard_bytes and (
        options.file_name or degree > 1 or options.format != "safetensors"
    ):
        raise UsageError(
            "--max-shard-size writes one rank as safetensors into a folder. Name a folder, and "
            "pass --world-size 1 if there are several ranks."
        )
