"""The weights files of one model."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Callable

from lazyload.conversion.file_set import encode_index, split_into_files
from lazyload.conversion.fingerprint import Fingerprint
from lazyload.conversion.output_options import OutputOptions
from lazyload.conversion.write import file_requests
from lazyload.formats.stamp import Stamp
from lazyload.formats.torch_writer import TorchWriter
from lazyload.formats.writers import SafetensorsWriter, Writer
from lazyload.layouts import converted, deepspeed
from lazyload.layouts.huggingface.files import index_file
from lazyload.planning.catalog import Catalog
from lazyload.planning.requests import plan_reads
from lazyload.planning.specs import TensorSpecs

WRITERS: dict[str, type[Writer]] = {"safetensors": SafetensorsWriter, "pt": TorchWriter}
DEFAULT_TAG = "1"


@dataclass(frozen=True)
class Output:
    name: str  # relative to the destination folder
    nbytes: int
    read_bytes: int
    writer: Callable[[], Writer]  # made when needed, so that memory does not grow with the ranks


def plan_outputs(
    catalog: Catalog, options: OutputOptions, fingerprint: Fingerprint, folder: str
) -> tuple[list[Output], dict[str, bytes]]:
    """Also gives the small files that name them."""
    layout, target, format = catalog.layout, options.target, options.format
    degree = catalog.degree(target)
    # A tag comes from a file, so only its number is taken over. GLM-130B needs a bare one.
    number = re.fullmatch(r"(global_step|iter_)?([0-9]{1,18})", layout.tag)
    tag = str(max(int(number[2]), 1)) if number else DEFAULT_TAG

    scheme = target.quantize or catalog.quantization

    @lru_cache(maxsize=1)
    def stored_names(rank: int) -> dict[str, str]:
        return catalog.stored_names(
            layout.shard(rank if degree == layout.world_size else 0).tensors
        )

    def content(rank: int, chosen: TensorSpecs | None, part: int, parts: int) -> Writer:
        specs = chosen or catalog.specs(rank, target)
        ties = {name: spec.name for name, spec in specs.items() if spec.name != name}
        stored = stored_names(rank)
        rules = {name: catalog.rule_for(stored.get(name, name)) for name in specs}
        stamp = Stamp(
            fingerprint.conversion,
            layout.family,
            rank,
            degree,
            part,
            parts,
            scheme,
            {},
            {name: rule for name, rule in rules.items() if rule is not None},
            frozenset(name for name in specs if layout.is_linear(stored.get(name, name))),
            ties,
            fingerprint.source_copy,
        )
        tensors = {name: spec.tensor for name, spec in specs.items()}
        return WRITERS[format](tensors, stamp, options.metadata)

    contents: dict[str, Callable[[], Writer]] = {}
    indexes = {"latest": tag.encode()} if format == "pt" else {}
    if options.max_shard_bytes:
        specs = catalog.specs(0, target)
        tensors = {name: spec.tensor for name, spec in specs.items()}
        files = split_into_files(tensors, options.max_shard_bytes, options.stem)
        for part, (name, names) in enumerate(files.items()):
            contents[name] = partial(content, 0, {n: specs[n] for n in names}, part, len(files))
        indexes[index_file(options.stem)] = encode_index(tensors, files)
    else:
        for rank in range(degree):
            if format == "pt":
                name = f"{tag}/{deepspeed.rank_file(rank)}"
            elif degree > 1:
                name = converted.rank_file(rank, degree)
            else:
                name = options.file_name or f"{options.stem}.safetensors"
            contents[name] = partial(content, rank, None, 0, 1)

    outputs = []
    for name, make in contents.items():
        writer = make()
        plan = plan_reads(file_requests(writer))
        path = posixpath.join(folder, name)
        outputs.append(Output(path, writer.nbytes, plan.read_bytes, make))
    return outputs, {posixpath.join(folder, name): data for name, data in indexes.items()}
