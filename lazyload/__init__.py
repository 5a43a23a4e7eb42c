"""Stream sharded PyTorch checkpoints to the GPU in a few MiB of host memory."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from lazyload.api.checkpoint import Checkpoint as Checkpoint
    from lazyload.api.checkpoint import open_checkpoint as open_checkpoint
    from lazyload.api.convert import convert as convert
    from lazyload.api.fill import load_into as load_into
    from lazyload.api.lazy import lazy_state_dict as lazy_state_dict
    from lazyload.api.load import iter_tensors as iter_tensors
    from lazyload.api.load import load_tp_checkpoint as load_tp_checkpoint
    from lazyload.api.save import save as save
    from lazyload.errors import CheckpointError as CheckpointError
    from lazyload.integrations.pretrained import from_pretrained as from_pretrained
    from lazyload.model.report import LoadReport as LoadReport
    from lazyload.patching.load import load as load
    from lazyload.patching.patch import patch as patch
    from lazyload.rules import Replicate as Replicate
    from lazyload.rules import Split as Split

__version__ = "0.1.0"

# Each name is imported at its first use, since every process under `lazyload run` imports this.
_MODULES = {
    "Checkpoint": "api.checkpoint",
    "CheckpointError": "errors",
    "LoadReport": "model.report",
    "Replicate": "rules",
    "Split": "rules",
    "convert": "api.convert",
    "from_pretrained": "integrations.pretrained",
    "iter_tensors": "api.load",
    "lazy_state_dict": "api.lazy",
    "load": "patching.load",
    "load_into": "api.fill",
    "load_tp_checkpoint": "api.load",
    "open_checkpoint": "api.checkpoint",
    "patch": "patching.patch",
    "save": "api.save",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            globals()[name] = getattr(importlib.import_module(f"lazyload.{_MODULES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"lazyload.{name}"):
            return importlib.import_module(f"lazyload.{name}")
        raise AttributeError(f"module 'lazyload' has no attribute {name!r}")

    def __dir__() -> List[str]:
        return sorted({*globals(), *_MODULES})
