"""What `dtype` and `quantize` do to the tensors of a save, and to its config."""

from __future__ import annotations

import json
from fnmatch import fnmatchcase
from typing import Callable, Collection, Mapping

from lazyload.core.expression import Expression, cast
from lazyload.core.manifest import Inline, Stored
from lazyload.core.text import log
from lazyload.errors import UsageError
from lazyload.layouts.base import Layout
from lazyload.layouts.corrections import HF_CONFIG, encode_json, with_dtype
from lazyload.layouts.huggingface.precision import is_under
from lazyload.planning.specs import Target
from lazyload.quantization.glm import GlmScheme
from lazyload.quantization.model import quantize_model
from lazyload.quantization.packed import packed_names
from lazyload.saving.contents import Contents
from lazyload.saving.shards import absent

SOURCE = "The state"


def transformed(
    tensors: Mapping[str, Expression], target: Target, is_weight: Callable[[str], bool]
) -> dict[str, Expression]:
    """With GLM's schemes only. Tied names stay one object, and stored scales are not cast."""
    dtype, scheme = target.dtype, target.scheme
    spared = packed_names(tensors) if dtype else ()
    linear = scheme.select(SOURCE, tensors, _is_linear) if isinstance(scheme, GlmScheme) else ()
    results: dict[str, Expression] = {}
    casts: dict[int, Expression] = {}
    for name, tensor in tensors.items():
        if dtype and tensor.dtype.kind == "float" and name not in spared and is_weight(name):
            tensor = casts.setdefault(id(tensor), cast(tensor, dtype))
        results.update(scheme.apply(name, tensor) if scheme and name in linear else {name: tensor})
    return results


def transform_folder(
    contents: Contents, target: Target, wide: Collection[str], is_first: bool
) -> None:
    """`wide` has the modules that stay in float32."""
    for folder, tensors in contents.models.items():
        contents.models[folder] = transformed(tensors, target, lambda n: not is_under(n, wide))
    config = stored = json.loads(contents.side_files.get(HF_CONFIG, b"{}"))
    if target.dtype:
        config = with_dtype(config, target.dtype)
    if target.is_compressed:
        if "model_type" not in config:
            raise UsageError(
                f"quantize={target.quantize!r} needs a transformers model, in whose config the "
                "scheme is written. Save this state without it, and pass the result to `lazyload "
                "convert` with --config, or as --adapter."
            )
        tensors = contents.models[""]
        model = quantize_model(SOURCE, tensors, config, str(target.quantize))
        config = {**config, "quantization_config": model.quantization_config}
        for note in model.notes if is_first else ():
            log.warning("%s", note)
        contents.models[""] = {
            name: t
            if is_first or name in tensors or not _is_constant(t)
            else absent(name, t, t.shape)
            for name, t in model.tensors.items()
        }
    elif isinstance(target.scheme, GlmScheme) and config:
        config = {**config, "quantization_config": target.scheme.config_entry()}
    if config != stored:
        contents.side_files[HF_CONFIG] = encode_json(config)


def _is_linear(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in Layout.linear)


def _is_constant(tensor: Expression) -> bool:
    """Every rank has it, and one is to write it."""
    return type(tensor) is Stored and type(tensor.record.source) is Inline
