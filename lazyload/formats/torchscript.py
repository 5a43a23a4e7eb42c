"""A TorchScript archive's objects as modules. Its code is only searched, never run."""

from __future__ import annotations

import re
from typing import Any, Callable

from lazyload.formats.opaque import Opaque
from lazyload.formats.tree import count_unseen, is_tensor
from lazyload.formats.unpickler import Unloadable

MARK = "constants.pkl"
_CLASS = re.compile(
    r"^class (\w+)(\(Module\))?:\n"
    r"(?:  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?)?",
    re.MULTILINE,
)
_PACKED = (
    "is packed by TorchScript's own code, as quantized layers are. If you trust the file, save "
    "torch.jit.load(path).state_dict(), dequantized"
)


def as_modules(name: str, root: Any, read_code: Callable[[str], str]) -> None:
    """Gives each object a pickled module's state. `read_code` takes a path in the archive."""
    files: dict[str, dict[str, re.Match[str]]] = {}
    searched: set[int] = set()

    def declaration(value: Opaque) -> re.Match[str] | None:
        module, _, class_name = value.label.rpartition(".")
        if module not in files:
            code = read_code(f"code/{module.replace('.', '/')}.py")
            files[module] = {match[1]: match for match in _CLASS.finditer(code)}
        return files[module].get(class_name)

    pending, seen = [root] if _is_scripted(root) else [], {id(root)}
    for value in pending:
        state = value.state
        if not isinstance(state, dict):
            state = {}
            if count_unseen(value.state, searched):
                value.state = {"_parameters": {"_state": Unloadable(name, _PACKED)}, "_modules": {}}
                continue
        tensors = {key: item for key, item in state.items() if is_tensor(item)}
        declared = declaration(value)
        if declared and not declared[2]:  # a plain class, which no state dict looks into
            state = tensors = {}
        elif declared and declared[4] is not None:  # older archives don't list their buffers
            listed = re.findall(r'"([^"]*)"', declared[3] + declared[4])
            tensors = {key: tensors[key] for key in listed if key in tensors}
        children = {key: item for key, item in state.items() if _is_scripted(item)}
        value.state = {"_parameters": tensors, "_modules": children}
        for child in children.values():
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def _is_scripted(value: Any) -> bool:
    return isinstance(value, Opaque) and value.label.startswith("__torch__.")
