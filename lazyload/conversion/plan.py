"""All that a conversion will write, planned before any of it is."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from lazyload.conversion.destination import Destination
from lazyload.conversion.fingerprint import Fingerprint, source_files, take_fingerprint
from lazyload.conversion.output_options import OutputOptions, adapt_options, library_stem
from lazyload.conversion.outputs import Output, plan_outputs
from lazyload.core.manifest import Source
from lazyload.core.text import listing
from lazyload.core.training_state import mentions_training_state
from lazyload.formats.side_files import read_json
from lazyload.layouts.corrections import HF_CONFIG, encode_json
from lazyload.layouts.huggingface.diffusers import INDEX_FILES
from lazyload.layouts.side_files import TRAINING, Search, SideFiles, find_side_files
from lazyload.planning.catalog import Catalog
from lazyload.quantization import GLM_SCHEMES
from lazyload.quantization.glm import saved_scheme
from lazyload.storage.base import Folder


@dataclass
class Conversion:
    destination: Destination
    fingerprint: Fingerprint
    outputs: list[Output] = field(default_factory=list)
    source_paths: set[str] = field(default_factory=set)  # its files, and the folders it is known by
    side_paths: set[str] = field(default_factory=set)  # all that lies beside the source's weights
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    notes: list[str] = field(default_factory=list)

    def omissions(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        return "; ".join(f"{listing(names)} ({reason})" for reason, names in by_reason.items())


def plan_conversion(
    catalogs: Mapping[str, Catalog], pipeline: Folder | None, options: OutputOptions, path: Path
) -> Conversion:
    """`catalogs` has a pipeline's components by their names, or else one model under ""."""
    models = [
        (name, catalog, adapt_options(options, catalog)) for name, catalog in catalogs.items()
    ]
    fingerprint = take_fingerprint(models)
    destination = Destination(path, bool(options.file_name))
    conversion = Conversion(destination, fingerprint)
    for folder, catalog, own_options in models:
        layout = catalog.layout
        outputs, indexes = plan_outputs(catalog, own_options, fingerprint, folder)
        conversion.outputs += outputs
        destination.weights.update((output.name, output.nbytes) for output in outputs)
        destination.indexes.update(indexes)
        destination.stems[folder] = own_options.stem
        conversion.notes += (f"{layout.name}: {note}" for note in own_options.notes)
        conversion.source_paths.update(
            [catalog.path, layout.name, *([layout.folder.parent.path] if layout.tag else ())],
            layout.inputs,
            (extent.path for file in source_files(catalog) for extent in file.source.extents),
        )
        root = pipeline or layout.root
        if root and not options.file_name:
            found = find_side_files(_search(catalog, root, path))
            _add_side_files(conversion, found, _corrected(found, catalog, own_options), folder)
        passed_over = layout.probe.passed_over if layout.root else ()
        for place in filter(mentions_training_state, passed_over):
            conversion.left_out[f"the tensors under {place}"] = TRAINING
    if pipeline:
        handled = {posixpath.join(pipeline.path, name) for name in catalogs}
        search = Search([pipeline], pipeline, str(path), handled, is_pipeline=True)
        found = find_side_files(search)
        _add_side_files(conversion, found, found.copied, "")
        for name in filter(pipeline.has, INDEX_FILES):
            destination.side_files.pop(name, b"")
            conversion.left_out.pop(name, "")
            destination.indexes[name] = pipeline.file(name)
    sources = (source for source in destination.side_files.values() if isinstance(source, Source))
    conversion.source_paths.update(extent.path for source in sources for extent in source.extents)
    return conversion


def _corrected(
    found: SideFiles, catalog: Catalog, options: OutputOptions
) -> dict[str, Source | bytes]:
    target = options.target
    configs = catalog.layout.correct_configs(found.copied, catalog.degree(target), target.dtype)
    if target.is_compressed:
        entry = catalog.compressed(target).quantization_config
        config = configs.get(HF_CONFIG) or encode_json(catalog.layout.settings(HF_CONFIG))
        return {**configs, HF_CONFIG: _mark_quantized(config, entry)}
    # A model that was saved with GLM's own quantized layers has the code to read them.
    is_glms = saved_scheme(catalog.layout.probe.tensors)
    scheme = target.quantize or (None if is_glms else catalog.quantization)
    if scheme in GLM_SCHEMES and HF_CONFIG in configs:
        configs[HF_CONFIG] = _mark_quantized(configs[HF_CONFIG], GLM_SCHEMES[scheme].config_entry())
    return configs


def _mark_quantized(config: Source | bytes, entry: dict[str, Any]) -> bytes:
    settings = json.loads(config) if isinstance(config, bytes) else read_json(config)
    return encode_json({**settings, "quantization_config": entry})


def _search(catalog: Catalog, root: Folder, destination: Path) -> Search:
    layout = catalog.layout
    sources = [file.source for file in source_files(catalog)]
    handled = {source.name for source in sources}
    handled.update(layout.inputs)
    if layout.index_file:
        handled.add(posixpath.join(layout.folder.path, layout.index_file))
    nbytes = sum(source.nbytes for source in sources)
    stem = library_stem(layout)
    return Search(layout.config_folders, root, str(destination), handled, stem, nbytes)


def _add_side_files(
    conversion: Conversion, found: SideFiles, files: Mapping[str, Source | bytes], folder: str
) -> None:
    destination = conversion.destination
    conversion.side_paths.update(found.paths)
    written = [*destination.indexes, *destination.weights]
    taken = {*written, *map(posixpath.dirname, written)}
    for name, source in files.items():
        path = posixpath.join(folder, name)
        if path in taken:
            found.left_out[name] = "its name is taken by the new files"
        else:
            destination.side_files.setdefault(path, source)
    for name, reason in found.left_out.items():
        path = posixpath.join(folder, name)
        if path not in destination.side_files:
            conversion.left_out[path] = reason
