"""Says what a call passes over, or takes on trust."""

from __future__ import annotations

import logging

from lazyload.core.text import listing, log, name_tensors
from lazyload.core.training_state import mentions_training_state
from lazyload.layouts.base import Layout
from lazyload.layouts.huggingface.files import ADAPTER
from lazyload.planning.catalog import Catalog
from lazyload.planning.specs import Target
from lazyload.quantization.glm import unknown_linear

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def log_omissions(catalog: Catalog, target: Target, records_rules: bool = False) -> None:
    layout, source = catalog.layout, catalog.name
    if target.world_size not in (None, layout.lone_degree) and (layout.lone_degree or 1) > 1:
        log.warning(
            "%s is one rank of %d, and is loaded alone. To use them all, pass its folder.",
            source,
            layout.lone_degree,
        )
    _log_passed_over(layout)
    log_notes(layout)
    adapter = _adapter_beside(layout)
    if adapter:
        log.warning(
            "%s: the adapter %s lies beside these weights, and is not applied. peft applies it.",
            source,
            adapter,
        )
    is_glms = target.scheme and not target.is_compressed
    unknown = unknown_linear(layout.probe.tensors, layout.is_linear) if is_glms else []
    unknown = list(catalog.selection.choose(catalog.name, unknown).values())
    if unknown:
        log.warning(
            "%s: quantize does not know these layers, so they stay floats: %s",
            source,
            name_tensors(unknown),
        )
    if records_rules or catalog.degree(target) != layout.world_size:
        for warning, names in layout.rule_warnings().items():
            if not all(map(catalog.rules.first_match, names)):
                log.warning("%s: %s", source, warning)


def log_notes(layout: Layout) -> None:
    for note in layout.notes:
        log.warning("%s: %s", layout.name, note)


def _log_passed_over(layout: Layout) -> None:
    shard = layout.probe
    if shard.passed_over:
        routine = all(map(mentions_training_state, shard.passed_over))
        log.log(
            logging.INFO if routine else logging.WARNING,
            "%s: took the weights from %s, and passed over the tensors under %s. Choose with key.",
            layout.name,
            repr(shard.key) if shard.key else "the payload",
            listing(f"{place} ({count})" for place, count in shard.passed_over.items()),
        )


def _adapter_beside(layout: Layout) -> str | None:
    is_adapter = any(file.source.name.endswith(_ADAPTER_FILES) for file in layout.probe.files)
    if is_adapter or layout.stem == ADAPTER:
        return None
    return next(filter(layout.folder.has, _ADAPTER_FILES), None)
