"""The call that wraps a framework's from_pretrained. It imports the framework only once it runs."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lazyload.api.arguments import parse_reading
from lazyload.api.lazy import require_lazy_tensors
from lazyload.api.options import AnyPath, ReadingOptions, names_in, takes
from lazyload.errors import UsageError
from lazyload.integrations.stub_snapshot import (
    Stubs,
    download,
    opened_directly,
    remote_folder,
    write_stub_snapshot,
)
from lazyload.integrations.weights import Weights
from lazyload.storage.base import Folder
from lazyload.storage.hub import HubStorage

FRAMEWORKS = ("diffusers", "transformers")
_PATH_KEYWORDS = ("pretrained_model_name_or_path", "pretrained_model_or_path")


@takes(ReadingOptions)
def from_pretrained(cls: Any, path: AnyPath | None = None, *args: Any, **kwargs: Any) -> Any:
    """Returns what `cls.from_pretrained(path, *args, **kwargs)` does, with the weights streamed.

    `cls` is a model or Auto class of transformers, or a model or pipeline class of diffusers.
    """
    require_lazy_tensors("from_pretrained")
    frameworks = _frameworks_of(cls)
    keyword = next((name for name in _PATH_KEYWORDS if name in kwargs), None)
    if path is None and keyword:
        path = kwargs.pop(keyword)
    options = {name: kwargs.pop(name) for name in names_in(ReadingOptions) if name in kwargs}
    weights = Weights(parse_reading(options), options.get("progress"), is_strict=True)
    with ExitStack() as stack:
        integrations = [importlib.import_module(f"lazyload.integrations.{n}") for n in frameworks]
        for integration in integrations:
            stack.enter_context(integration.streaming(weights))
        remote = None if path is None else remote_folder(os.fsdecode(path), kwargs)
        if remote is None:
            return cls.from_pretrained(path, *args, **kwargs)
        root = _lasting_folder()
        stubs = weights.stubs
        stubs.update(write_stub_snapshot(remote, kwargs.get("subfolder") or "", root))
        stack.callback(_remove_stubs, stubs)
        download(stubs, opened_directly(stubs, kwargs.get("quantization_config")))
        result = cls.from_pretrained(str(root), *args, **kwargs)
    _rename_source(result, str(root), _name_of(remote))
    return result


def _lasting_folder() -> Path:
    """It stays until the process ends: tokenizers and offloaded layers read their files later."""
    folder, owner = Path(os.path.abspath(tempfile.mkdtemp(prefix="lazyload-"))), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _remove_stubs(stubs: Stubs) -> None:
    for path in stubs:
        os.unlink(path)


def _name_of(remote: Folder) -> str:
    """The frameworks and peft know a model on the hub by its repository's name."""
    return remote.tree.repository if isinstance(remote.tree, HubStorage) else str(remote.path)


def _rename_source(result: Any, root: str, name: str) -> None:
    """A model records where it came from, and saves that in its config and in adapters."""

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
