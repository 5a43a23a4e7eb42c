"""The questions that a load and a save ask of a model's framework."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, ClassVar, Collection, Dict, Iterator, Mapping, NamedTuple, Union

import torch
from torch import nn

from lazyload import lazy
from lazyload.core.dtypes import DType
from lazyload.core.expression import Expression
from lazyload.core.manifest import Shape
from lazyload.engine.engine import ReadOptions
from lazyload.errors import UsageError
from lazyload.frameworks import initial
from lazyload.frameworks.initial import Blanks, Values
from lazyload.frameworks.private_api import PrivateApi, require


class Computed(NamedTuple):
    """A tensor that no expression describes. `make` reads what it needs, and gives all of it."""

    dtype: torch.dtype
    shape: Shape
    make: Callable[[], torch.Tensor]


Tensors = Dict[str, Union[Expression, Computed]]


class Origin(NamedTuple):
    """What a framework may ask about a checkpoint, besides its tensors."""

    name: str
    is_published: bool  # `from_pretrained` would take it, so it is no plain state dict
    settings: Callable[[str], Mapping[str, Any]]  # a JSON file beside the weights, or nothing
    reading: ReadOptions


class Mapped(NamedTuple):
    """A checkpoint in a model's terms."""

    tensors: Tensors  # by the model's names, or else as they are stored
    excused: Collection[str] = ()  # the model's names that this checkpoint need not have
    new: Collection[str] = ()  # those that it lacks, and that may be initialised
    growing: Collection[str] = ()  # those of which it has the first rows only
    head: Collection[str] = ()  # the stored names of a head that the model is without
    part: str = ""  # of a peft model: "base" or "adapter"
    derived: Collection[str] = ()  # they were computed from weights that this one replaces
    copies: Mapping[str, str] = {}  # peft's trainable copies, with their originals


class Published(NamedTuple):
    """The weights that a model's `save_pretrained` would write."""

    stem: str  # of the files' names
    models: Mapping[str, Mapping[str, torch.Tensor]]  # by subfolder
    max_shard_size: int | str | None = None
    index_metadata: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Framework:
    """One model, as its framework knows it. Names are plain: see `wrappers.plain_names`.

    A load asks its questions of a `wrappers.stand_in`, which the answers may change.
    """

    name: ClassVar[str]  # of the package
    apis: ClassVar[tuple[PrivateApi, ...]] = ()
    model: Any

    def check(self) -> None:
        """Raises UsageError if the installed version can't be asked."""
        require(self.name, *self.apis)
        if not lazy.is_supported():
            raise UsageError(lazy.unsupported(f"Asking {self.name} about its model"))

    @cached_property
    def state(self) -> dict[str, torch.Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def map_saved(self, saved: Mapping[str, Expression], origin: Origin) -> Mapped:
        """As `from_pretrained` takes a checkpoint. A plain state dict is taken as it is."""
        readings: list[Tensors] = [dict(saved), self.converted(saved, origin)]
        readings = readings[::-1] if origin.is_published else readings
        tensors = max(readings, key=lambda reading: count_fitting(reading, self.state))
        missing = [name for name in self.state if name not in tensors]
        unexpected = [name for name in tensors if name not in self.state]
        ignored, head = self.ignored(missing, unexpected), self.head_in(saved, unexpected)
        for name in {*ignored, *head}.intersection(unexpected):
            del tensors[name]
        new = missing if self._has_all_layers(tensors) else ()
        return Mapped(tensors, ignored.intersection(missing), new, self.growing(tensors), head)

    def converted(self, saved: Mapping[str, Expression], origin: Origin) -> Tensors:
        """What matches none of the model's names keeps its own."""
        return dict(saved)

    def ignored(self, missing: list[str], unexpected: list[str]) -> set[str]:
        """Those that `from_pretrained` does not mention."""
        return set()

    def head_in(self, saved: Collection[str], unexpected: list[str]) -> list[str]:
        return []

    def growing(self, tensors: Tensors) -> list[str]:
        """The tensors of a vocabulary that is larger in the model."""
        return []

    def initial_values(self, blanks: Blanks, stored: Callable[[str], Any], seed: int) -> Values:
        """On the host, a module at a time. It leaves out those that it can't tell.

        `stored` reads one of the model's tensors from the checkpoint.
        """
        left = dict(blanks)
        for name, values in initial.by_resetting(self.model, blanks, self.initialize, seed):
            del left[name]
            yield name, values
        if left:
            yield from initial.by_building(self.build_again, self.model, left, seed)

    def initialize(self, path: list[nn.Module]) -> None:
        """What the framework does for the last module, after its own `reset_parameters`.

        `path` leads from the model to that module.
        """

    def build_again(self) -> nn.Module:
        raise NotImplementedError

    def quantized_state(self) -> tuple[Mapping[str, Any] | None, Mapping[str, str]]:
        """What a quantizer saves in place of the state dict, if anything, and its metadata."""
        return None, {}

    def kept_wide(self, dtype: DType) -> Collection[str]:
        """The modules that stay in float32 when the rest is cast."""
        return ()

    def publish(
        self, tensors: dict[str, torch.Tensor], ties: Mapping[str, str], folder: Path
    ) -> Published:
        """Writes all but the weights into `folder`, and makes those from the state dict `tensors`.

        `ties` gives each name the first one of its tensor. A save asks the model itself.
        """
        raise NotImplementedError

    def _has_all_layers(self, tensors: Tensors) -> bool:
        """Otherwise the rest is in another file, or under other names, and is not new."""
        others = [f".{name}" for name in tensors if name not in self.state]
        body = getattr(self.model, "base_model", self.model)
        prefix = next((name for name, each in self.model.named_modules() if each is body), "")
        for path, layer in _layers_of(body, prefix and f"{prefix}."):
            found = [name in tensors for name, _ in layer.named_parameters(path)]
            place = ".{}.{}.".format(*f".{path}".split(".")[-2:])
            if not all(found) and (not any(found) or any(place in name for name in others)):
                return False
        return len(others) < len(tensors)


def default_shard_size(base: Any) -> int | str:
    return inspect.signature(base.save_pretrained).parameters["max_shard_size"].default  # type: ignore[no-any-return]


def count_fitting(tensors: Tensors, state: Mapping[str, torch.Tensor]) -> tuple[int, int]:
    """How many of the names match, and how many of their shapes."""
    common = tensors.keys() & state.keys()
    shaped = (name for name in common if not nn.parameter.is_lazy(state[name]))
    return len(common), sum(tensors[name].shape == state[name].shape for name in shaped)


def renamed(tensors: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """No tensor is lost: of two that would get one name, one keeps its own, or all do."""
    result = {name: tensor for name, tensor in tensors.items() if names.get(name, name) == name}
    for old in [name for name in tensors if name not in result]:
        result.setdefault(old if names[old] in result else names[old], tensors[old])
    return result if len(result) == len(tensors) else dict(tensors)


def _layers_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers_of(child, f"{prefix}{name}.")
