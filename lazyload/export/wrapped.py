"""The base's tensors among those of a model that was saved inside peft's wrappers."""

from __future__ import annotations

import re

from lazyload.core.text import name_tensors
from lazyload.errors import CheckpointError
from lazyload.export.folders import Adapter
from lazyload.export.lora import HOLDERS
from lazyload.export.names import without_wrappers
from lazyload.quantization.scheme import Tensors

_PREFIX = re.compile(r"^(.*\.)?base_model\.model\.")
_TRAINED = re.compile(
    r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_\w+)\."
)
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](?=\.|$)")


def base_names(source: str, tensors: Tensors, adapter: Adapter | None) -> dict[str, str] | None:
    """The source's names, by the base's. None unless it holds peft's layers.

    What peft trained is left out, since the adapter has that too, and the config to merge it by.
    """
    trained = {name for name in tensors if _TRAINED.search(name)}
    if not any(".base_layer." in n or (n in trained and _PREFIX.match(n)) for n in tensors):
        return None  # some models have layers of their own that are called lora_A
    names, held = {_plain(n): n for n in tensors if n not in trained}, _factors(tensors)
    layers = {name.rpartition(".")[0] for name in names}
    if any(factor.rpartition(".")[0] not in layers for factor, _ in held):
        raise CheckpointError(
            f"{source} holds an adapter, without the weights of its base. Pass the base as the "
            "source, and the folder with adapter_config.json as --adapter."
        )
    if adapter is None:
        raise CheckpointError(
            f"{source} holds peft's layers, which transformers does not open. To merge them, "
            "pass the folder with adapter_config.json as --adapter."
        )
    given = _factors(adapter.weights.tensors)
    if held and held != given:  # PiSSA's converted adapter, say, is not for this changed base
        raise CheckpointError(
            f"{source} holds peft's layers, and those of {adapter.settings.source} differ in "
            f"{name_tensors(sorted({name for name, _ in held ^ given}))}. Pass the adapter that "
            "was saved with it, or else that adapter's base as the source."
        )
    if len(names) + len(trained) < len(tensors):
        raise CheckpointError(
            f"{source} holds more than one model. Choose with --key or --exclude."
        )
    return names


def _plain(name: str) -> str:
    return HOLDERS.sub("", _PREFIX.sub("", without_wrappers(name)))


def _factors(tensors: Tensors) -> set[tuple[str, object]]:
    """Without the name that an adapter has in a live model."""
    found = ((_FACTOR.search(_plain(name)), tensor) for name, tensor in tensors.items())
    return {(name.string[: name.end()], tensor.shape) for name, tensor in found if name}
