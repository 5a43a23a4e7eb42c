"""Replaces the loaders of each library, once the program itself has imported it."""

from __future__ import annotations

import importlib
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterator

from lazyload.core.text import log
from lazyload.errors import UsageError
from lazyload.patching.imports import after_import

if TYPE_CHECKING:
    from lazyload.api.options import Options


@contextmanager
def patched(options: Options) -> Iterator[None]:
    with ExitStack() as stack:
        libraries = {
            "torch": _patch_torch,
            "safetensors": _patch_safetensors,
            "safetensors.torch": _patch_safetensors,
            "transformers.modeling_utils": _patch_framework,
            "diffusers.models.modeling_utils": _patch_framework,
        }
        actions = {name: partial(_try, enter, options, stack) for name, enter in libraries.items()}
        with after_import(actions):
            yield


def _try(
    enter: Callable[..., None], options: Options, stack: ExitStack, module: ModuleType
) -> None:
    """The program's import must not fail for a version that lazyload does not know."""
    try:
        enter(options, stack, module)
    except UsageError as error:
        log.warning("%s Until then, %s is left as it is.", error, module.__name__)


def _patch_torch(options: Options, stack: ExitStack, _: ModuleType) -> None:
    from lazyload.patching import loaders, overwrites

    stack.enter_context(loaders.streaming_torch(options))
    stack.enter_context(overwrites.guarding_torch())


def _patch_safetensors(options: Options, stack: ExitStack, module: ModuleType) -> None:
    from lazyload.patching import loaders, overwrites

    stack.enter_context(loaders.streaming_safetensors(options, module))
    if module.__name__ == "safetensors.torch":
        stack.enter_context(overwrites.guarding_safetensors())


def _patch_framework(options: Options, stack: ExitStack, module: ModuleType) -> None:
    from lazyload import lazy
    from lazyload.api.arguments import parse_reading
    from lazyload.integrations.weights import Weights

    name = module.__name__.partition(".")[0]
    if not lazy.is_supported():
        log.info("%s", lazy.unsupported(f"Streaming in {name}' from_pretrained"))
        return
    integration = importlib.import_module(f"lazyload.integrations.{name}")
    weights = Weights(parse_reading(options), options.get("progress"))
    stack.enter_context(integration.streaming(weights))
