"""All that a conversion will write, planned before any of it is."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping

from lazyload.conversion.carry import TRAINING, Surroundings, find_side_files
from lazyload.conversion.form import Form, fit_form, library_stem
from lazyload.conversion.identity import identify, source_files
from lazyload.conversion.outputs import Output, plan_outputs
from lazyload.core.manifest import Source
from lazyload.core.text import listing
from lazyload.formats.side_files import read_json
from lazyload.layouts.corrections import HF_CONFIG, encode_json
from lazyload.layouts.huggingface.diffusers import INDEX_FILES
from lazyload.planning.catalog import Catalog
from lazyload.planning.omissions import is_training_state
from lazyload.quantization import SCHEMES
from lazyload.quantization.glm import saved_scheme
from lazyload.storage.base import Folder, Storage


@dataclass
class Conversion:
    """Its names are paths relative to the destination folder."""

    identity: str
    witness: str  # see `Stamp`
    outputs: list[Output] = field(default_factory=list)
    configs: dict[str, Source | bytes] = field(default_factory=dict)  # and all other side files
    # What makes other loaders see the checkpoint, so it is written last.
    finals: dict[str, Source | bytes] = field(default_factory=dict)
    stems: dict[str, str] = field(default_factory=dict)  # by each folder that gets a model
    source_paths: set[str] = field(default_factory=set)  # its files, and the folders it is known by
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [*(output.name for output in self.outputs), *self.configs, *self.finals]

    def omissions(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        return "; ".join(f"{listing(names)} ({reason})" for reason, names in by_reason.items())


def plan_conversion(
    catalogs: Mapping[str, Catalog], pipeline: Folder | None, form: Form, destination: Path
) -> Conversion:
    """`catalogs` has a pipeline's components by their names, or else one model under ""."""
    models = [(name, catalog, fit_form(form, catalog)) for name, catalog in catalogs.items()]
    identity = identify(models)
    conversion = Conversion(*identity)
    for folder, catalog, own_form in models:
        layout = catalog.layout
        outputs, finals = plan_outputs(catalog, own_form, identity, folder)
        conversion.outputs += outputs
        conversion.finals.update(finals)
        conversion.stems[folder] = own_form.stem
        conversion.notes += (f"{layout.name}: {note}" for note in own_form.notes)
        conversion.source_paths.update(
            [catalog.path, layout.name, *([layout.folder.parent.path] if layout.tag else ())],
            (extent.path for file in source_files(catalog) for extent in file.source.extents),
        )
        if not form.file_name:
            _add_configs(conversion, catalog, own_form, folder)
            _add_side_files(conversion, _surroundings(catalog, pipeline, destination), folder)
        for place in filter(is_training_state, layout.probe.passed_over) if layout.root else ():
            conversion.left_out[f"the tensors under {place}"] = TRAINING
    if pipeline:
        handled = {posixpath.join(pipeline.path, name) for name in catalogs}
        around = Surroundings([pipeline], pipeline, destination, handled, is_pipeline=True)
        _add_side_files(conversion, around, "")
        for name in filter(pipeline.has, INDEX_FILES):
            conversion.configs.pop(name, b"")
            conversion.left_out.pop(name, "")
            conversion.finals[name] = pipeline.file(name)
    sources = (source for source in conversion.configs.values() if isinstance(source, Source))
    conversion.source_paths.update(extent.path for source in sources for extent in source.extents)
    return conversion


def _add_configs(conversion: Conversion, catalog: Catalog, form: Form, folder: str) -> None:
    target = form.target
    configs = catalog.layout.config_files(catalog.degree(target), target.dtype)
    # A model that was saved with GLM's own quantized layers has the code to read them.
    is_glms = saved_scheme(catalog.layout.probe.tensors)
    scheme = target.quantize or (None if is_glms else catalog.quantization)
    if scheme in SCHEMES and HF_CONFIG in configs:
        configs[HF_CONFIG] = _mark_quantized(configs[HF_CONFIG], scheme)
    conversion.configs.update({posixpath.join(folder, n): file for n, file in configs.items()})


def _mark_quantized(config: Source | bytes, scheme: str) -> bytes:
    settings = json.loads(config) if isinstance(config, bytes) else read_json(config)
    return encode_json({**settings, "quantization_config": SCHEMES[scheme].config_entry()})


def _surroundings(
    catalog: Catalog, pipeline: Folder | None, destination: Path
) -> Surroundings | None:
    layout, root = catalog.layout, pipeline or catalog.layout.root
    if root is None:
        return None
    folders = [
        folder
        for folder in layout.config_folders
        if f"{folder.path}/".startswith(f"{root.path}/") or not isinstance(folder.tree, Storage)
    ]
    sources = [file.source for file in source_files(catalog)]
    handled = {source.name for source in sources}
    if layout.index_file:
        handled.add(posixpath.join(layout.folder.path, layout.index_file))
    nbytes = sum(source.nbytes for source in sources)
    return Surroundings(folders, root, destination, handled, library_stem(layout), nbytes)


def _add_side_files(conversion: Conversion, around: Surroundings | None, folder: str) -> None:
    if around is None:
        return
    found = find_side_files(around)
    written = [*conversion.finals, *(output.name for output in conversion.outputs)]
    taken = {*written, *map(posixpath.dirname, written)}
    for name, source in found.carried.items():
        path = posixpath.join(folder, name)
        if path in taken:
            found.left_out[name] = "its name is taken by the new files"
        else:
            conversion.configs.setdefault(path, source)
    for name, reason in found.left_out.items():
        path = posixpath.join(folder, name)
        if path not in conversion.configs:
            conversion.left_out[path] = reason
