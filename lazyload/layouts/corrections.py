"""What a conversion changes in the config files that it copies."""

from __future__ import annotations

import json
from typing import Any

from lazyload.core.dtypes import DType
from lazyload.core.manifest import Source
from lazyload.core.text import log
from lazyload.errors import CheckpointError
from lazyload.formats.side_files import encode_yaml, read_json, read_yaml

HF_CONFIG, NEMO_CONFIG, SAT_CONFIG = "config.json", "model_config.yaml", "model_config.json"
NAMED_WEIGHTS = "transformers_weights"
DTYPE_KEYS = ("dtype", "torch_dtype")


def correct(name: str, source: Source, world_size: int, dtype: DType | None) -> Source | bytes:
    """The source itself if nothing in it changes."""
    if name not in (HF_CONFIG, NEMO_CONFIG, SAT_CONFIG):
        return source
    try:
        settings = read_yaml(source) if name == NEMO_CONFIG else read_json(source)
    except CheckpointError as error:
        log.warning("%s It is copied without corrections.", error)
        return source
    if name == HF_CONFIG:
        changed = with_dtype(settings, dtype) if dtype else dict(settings)
        changed.pop(NAMED_WEIGHTS, None)  # the weights get the usual names
        return source if changed == settings else encode_json(changed)
    if name == SAT_CONFIG:
        return encode_json({**settings, "model_parallel_size": world_size})
    degrees = {"tensor_model_parallel_size": world_size, "pipeline_model_parallel_size": 1}
    if all(settings.get(key, 1) == degree for key, degree in degrees.items()):
        return source
    return encode_yaml({**settings, **degrees})


def encode_json(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode()


def with_dtype(settings: dict[str, Any], dtype: DType, levels: int = 3) -> dict[str, Any]:
    """Each tower of a model has a config of its own."""
    changed = dict(settings)
    for key, value in settings.items():
        if key in DTYPE_KEYS:
            changed[key] = dtype.name
        elif levels and isinstance(value, dict) and "model_type" in value:
            changed[key] = with_dtype(value, dtype, levels - 1)
    return changed
