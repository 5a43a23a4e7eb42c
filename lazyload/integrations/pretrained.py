"""The call that wraps a framework's from_pretrained. It imports the framework only once it runs."""

from __future__ import annotations

import importlib
import importlib.util
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lazyload.api.arguments import parse_reading
from lazyload.api.lazy import require_lazy_tensors
from lazyload.api.options import AnyPath, ReadingOptions, names_in, takes
from lazyload.errors import UsageError
from lazyload.integrations.stub_snapshot import remote_folder, write_stub_snapshot
from lazyload.integrations.weights import Weights
from lazyload.storage import scheme_of

FRAMEWORKS = ("diffusers", "transformers")


@takes(ReadingOptions)
def from_pretrained(
    cls: Any,
    path: AnyPath,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Returns what `cls.from_pretrained(path, *args, **kwargs)` does, with the weights streamed.

    `cls` is a model or Auto class of transformers, or a model or pipeline class of diffusers.
    """
    require_lazy_tensors("from_pretrained")
    frameworks = _frameworks_of(cls)
    options = {name: kwargs.pop(name) for name in names_in(ReadingOptions) if name in kwargs}
    weights = Weights(parse_reading(options), options.get("progress"))
    with ExitStack() as stack:
        integrations = [importlib.import_module(f"lazyload.integrations.{n}") for n in frameworks]
        for integration in integrations:
            stack.enter_context(integration.streaming(weights))
        remote = remote_folder(os.fsdecode(path), kwargs)
        if remote is None:
            return cls.from_pretrained(path, *args, **kwargs)
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="lazyload-"))
        weights.remote = write_stub_snapshot(remote, kwargs.get("subfolder") or "", Path(root))
        result = cls.from_pretrained(root, *args, **kwargs)
    _rename_source(result, root, str(remote.path if scheme_of(os.fsdecode(path)) else path))
    return result


def _rename_source(result: Any, root: str, name: str) -> None:
    """A model records where it came from, and the stub snapshot is gone by now."""

    def is_stale(text: object) -> bool:
        return str(text).startswith(root)

    def renamed(text: object) -> str:
        return name + str(text)[len(root) :]

    first = result[0] if isinstance(result, tuple) else result
    parts = [first, *getattr(first, "components", {}).values()]
    for part in parts:
        for holder in part.modules() if hasattr(part, "modules") else [part]:
            config = getattr(holder, "config", None)
            if hasattr(holder, "register_to_config"):
                stale = {key: text for key, text in holder.config.items() if is_stale(text)}
                holder.register_to_config(**{key: renamed(text) for key, text in stale.items()})
            elif config is not None and is_stale(getattr(config, "name_or_path", None)):
                config.name_or_path = renamed(config.name_or_path)
            if is_stale(getattr(holder, "__dict__", {}).get("name_or_path")):
                holder.name_or_path = renamed(holder.name_or_path)


def _frameworks_of(cls: Any) -> list[str]:
    modules = [base.__module__ for base in getattr(cls, "__mro__", ())]
    found = [name for name in FRAMEWORKS if any(m.startswith(f"{name}.") for m in modules)]
    if not (found and hasattr(cls, "from_pretrained")):
        raise UsageError(
            f"from_pretrained takes a class of transformers or diffusers, not {cls!r}. For any "
            "other model, use load_into or lazy_state_dict."
        )
    is_pipeline = any(m.startswith(("diffusers.pipelines.", "diffusers.modular")) for m in modules)
    return list(FRAMEWORKS) if is_pipeline and importlib.util.find_spec("transformers") else found
