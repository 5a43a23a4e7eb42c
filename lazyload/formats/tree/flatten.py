"""The flat view of a tree: each tensor under its keys, joined by dots."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Mapping, Tuple

from lazyload.core import limits
from lazyload.core.expression import Expression, Joined
from lazyload.core.manifest import Stored
from lazyload.core.text import size
from lazyload.errors import CheckpointError, damaged, past_limit
from lazyload.formats.arrays import as_tensor, is_array
from lazyload.formats.opaque import Opaque, members
from lazyload.formats.tensor_file import Deferred
from lazyload.formats.tree import SCALARS, as_mapping, is_tensor, key_text

KeyPath = Tuple[Any, ...]
Resolve = Callable[[Deferred, str], Expression]


def resolve_now(tensor: Deferred, name: str) -> Expression:
    return tensor.resolve(name)


@dataclass
class Branch:
    """A container, reduced to the items that lead to tensors."""

    items: list[tuple[str, Any]] = field(default_factory=list)
    count: int = 0
    name_bytes: int = 0
    depth: int = 0
    container: Any = None

    @property
    def width(self) -> int:
        return len(self.items)


class Flattener:
    """Visits each container once, so that shared references are counted before they multiply."""

    def __init__(self, name: str) -> None:
        self.objects: list[tuple[str, Any]] = []  # among the weights, but not containers
        self.odd_arrays: list[str] = []
        self.array_bytes = 0
        self._name = name
        self._arrays: dict[int, Stored | None] = {}
        self._branches: dict[int, Branch] = {}
        self._values: dict[int, dict[Any, Any]] = {}

    def holds_tensors(self, value: Any) -> bool:
        if isinstance(value, Opaque) and is_array(value):
            return self._arrays.get(id(value)) is not None
        return is_tensor(value) or self.branch(value).count > 0

    def branch(self, value: Any, label: str = "payload", level: int = 0) -> Branch:
        if id(value) in self._branches:
            return self._branches[id(value)]
        self._branches[id(value)] = Branch()  # what a cycle finds when it comes back here
        branch = Branch(container=value)
        for key, item in self._items(value, label):
            if isinstance(item, Opaque):
                item = self._array(key_text(key), item) or item
            if type(item) is Stored or is_tensor(item):
                text = key if type(key) is str else key_text(key)
                branch.items.append((text, item))
                branch.count += 1
                branch.name_bytes += len(text)
            elif type(item) not in SCALARS:
                self._check_depth(level + 1)
                text = key_text(key)
                child = self.branch(item, text, level + 1)
                if child.count:
                    branch.items.append((text, child))
                    branch.count += child.count
                    branch.name_bytes += child.name_bytes + (len(text) + 1) * child.count
                    branch.depth = max(branch.depth, child.depth + 1)
        self._check_depth(branch.depth)
        if branch.count > limits.MAX_TENSORS:
            raise past_limit(self._name, f"it holds more than {limits.MAX_TENSORS:,} tensors")
        if branch.name_bytes > limits.MAX_NAME_BYTES:
            raise past_limit(self._name, f"its names take over {size(limits.MAX_NAME_BYTES)}")
        self._branches[id(value)] = branch
        return branch

    def flatten(self, root: Any, resolve: Resolve = resolve_now) -> dict[str, Expression]:
        tensors: dict[str, Expression] = {}

        def expand(branch: Branch, prefix: str) -> None:
            for text, item in branch.items:
                name = prefix + text
                if type(item) is Branch:
                    expand(item, f"{name}.")
                elif name in tensors:
                    raise CheckpointError(
                        f"{self._name} has two tensors whose keys join to the same name, {name!r}. "
                        "Choose one branch with key, or save them under distinct names."
                    )
                elif type(item) is Stored or type(item) is Joined:
                    tensors[name] = item
                else:
                    tensors[name] = resolve(item, name)

        expand(self.branch(root), "")
        return tensors

    def values(self, container: Any) -> dict[Any, Any]:
        """What `flatten` leaves out of a container, under the same keys."""
        if id(container) not in self._values:
            found = self._values[id(container)] = {}
            branch = self.branch(container)
            items = as_mapping(container) or dict(enumerate(members(container) or ()))
            if branch.depth or len(items) > branch.width:
                for key, item in items.items():
                    if not self.holds_tensors(item):
                        found[key] = item
                    elif (isinstance(item, dict) or type(item) in (list, tuple)) and (
                        inner := self.values(item)
                    ):
                        found[key] = inner
        return self._values[id(container)]

    def _items(self, value: Any, label: str) -> Iterable[tuple[Any, Any]]:
        mapping = as_mapping(value)
        if mapping is not None:
            return mapping.items()
        if type(value) in (list, tuple) or (isinstance(value, Opaque) and value.members):
            return enumerate(members(value))
        if isinstance(value, Opaque):
            self.objects.append((f"{label} ({value.label})", value))
        return ()

    def _array(self, label: str, value: Opaque) -> Stored | None:
        if not is_array(value):
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = as_tensor(self._name, value)
            self.array_bytes += getattr(self._arrays[id(value)], "nbytes", 0)
            if self.array_bytes > limits.MAX_INDEX_BYTES:  # one text can stand in many arrays
                raise past_limit(self._name, f"its arrays take over {size(limits.MAX_INDEX_BYTES)}")
            if not self._arrays[id(value)]:
                self.odd_arrays.append(f"{label} (a numpy array that torch has no dtype for)")
        return self._arrays[id(value)]

    def _check_depth(self, depth: int) -> None:
        if depth > limits.MAX_NESTING:
            raise past_limit(self._name, f"it is nested over {limits.MAX_NESTING} levels deep")


class _Node(dict):  # type: ignore[type-arg]
    """A container that `unflatten` made. A leaf may be a dict too."""


def unflatten(name: str, leaves: Iterable[tuple[KeyPath, Any]]) -> dict[Any, Any]:
    """As torch.distributed.checkpoint nests: integers index lists, whose gaps hold None."""
    top, slots_left = _Node(), limits.MAX_OBJECTS
    for path, leaf in leaves:
        node = top
        for step in path[:-1]:
            node = node.setdefault(step, _Node())
            if type(node) is not _Node:
                break
        if type(node) is not _Node or path[-1] in node:
            raise damaged(name, f"its entry for {'.'.join(map(str, path))!r} is invalid")
        node[path[-1]] = leaf

    def finish(node: Any) -> Any:
        nonlocal slots_left
        if type(node) is not _Node:
            return node
        if not all(type(step) is int and step >= 0 for step in node):
            return {step: finish(item) for step, item in node.items()}
        slots_left -= max(node) + 1
        if slots_left < 0:
            raise past_limit(name, f"it holds over {limits.MAX_OBJECTS:,} objects")
        return [finish(node.get(index)) for index in range(max(node) + 1)]

    return {step: finish(item) for step, item in top.items()}


def check_expansion(name: str, tensors: Mapping[str, Expression], stored_bytes: int) -> None:
    """Refuses a little data that stands for a lot, through strides of 0 or repeated views."""
    total = sum([tensor.nbytes for tensor in tensors.values()]) - limits.EXPANSION_ALLOWANCE_BYTES
    if total <= limits.MAX_EXPANSION * stored_bytes:
        return
    untied = sum(tensor.nbytes for tensor in set(tensors.values()))
    if (
        untied - limits.EXPANSION_ALLOWANCE_BYTES > limits.MAX_EXPANSION * stored_bytes
        or total > limits.MAX_EXPANSION_WITH_TIES * stored_bytes
    ):
        largest = max(tensors, key=lambda key: tensors[key].nbytes)
        raise past_limit(
            name,
            f"its {size(stored_bytes)} of data expand to tensors that are too large; {largest!r} "
            f"alone takes {size(tensors[largest].nbytes)}",
        )
