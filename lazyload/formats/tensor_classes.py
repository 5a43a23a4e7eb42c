"""Stand-ins for the classes of torch that a pickle fills with a tensor after it makes them."""

from __future__ import annotations

import re
from typing import Any

from lazyload.core.expression import Expression
from lazyload.core.manifest import Stored
from lazyload.errors import CheckpointError, damaged
from lazyload.formats.opaque import Opaque, attributes, members
from lazyload.formats.tensor_file import Deferred

VARIABLE_STATE_LENGTH = 5  # the tensor, its gradient, the hooks, and two flags
_PARAMETER_MARKS = ("_is_param", "_is_hf_initialized")
# torchao's wrappers for training in float8, and where each keeps the weight in full precision.
_TRAINING_WRAPPERS = (
    (re.compile(r"(torchao|float8_experimental)\..*\.WeightWith\w+Float8CastTensor"), "_tensor"),
    (re.compile(r"torchao\..*\.(\w*TrainingWeightWrapper|ScaledGroupedMM)Tensor"), "_data"),
)


class Wrapper(Deferred):
    """Each file has subclasses of its own, which know its name."""

    __slots__ = ("content",)

    source_name = ""
    content: Any

    def __new__(cls, content: Any = None, *_: Any) -> Wrapper:
        self = object.__new__(cls)
        self.content = content
        return self

    def __setstate__(self, state: Any) -> None:
        self.content = state


class Variable(Wrapper):
    """A Parameter from before torch 1.0."""

    def __setstate__(self, state: Any) -> None:
        if type(state) is tuple and len(state) == VARIABLE_STATE_LENGTH:
            self.content = state[0]

    def resolve(self, name: str) -> Expression:
        if isinstance(self.content, Deferred) and not isinstance(self.content, Variable):
            return self.content.resolve(name)
        if type(self.content) is not Stored:
            raise damaged(self.source_name, f"the parameter {name!r} holds no tensor")
        return self.content


class RankPart(Wrapper):
    """What one rank holds of a tensor that lies across several."""

    kind = ""

    @property
    def whole_shape(self) -> Any:
        raise NotImplementedError

    def whole(self) -> Any:
        """This rank's tensor, if it may be all that there is."""
        raise NotImplementedError

    def resolve(self, name: str) -> Expression:
        tensor = self.whole()
        if type(tensor) is Stored and tensor.shape == self.whole_shape:
            return tensor
        raise CheckpointError(
            f"{self.source_name}: {name!r} is one rank's part of a {self.kind}, and the other "
            "ranks' files hold the rest. Pass a folder with all of them, each with its rank in its "
            "name, as in model_world_size_<ranks>_rank_<rank>.pt, or save plain tensors."
        )


class DTensor(RankPart):
    kind = "DTensor"

    @property
    def local(self) -> Any:
        return self._fields.get("_local_tensor")

    @property
    def spec(self) -> dict[Any, Any]:
        return attributes(self._fields.get("_spec"))

    @property
    def placements(self) -> list[tuple[str, dict[Any, Any]]]:
        """For each axis of the mesh, the class's name and the fields."""
        found = members(self.spec.get("placements")) or ()
        return [(getattr(p, "label", "").rpartition(".")[2], attributes(p)) for p in found]

    @property
    def whole_shape(self) -> Any:
        return _field(self.spec.get("tensor_meta"), 0)

    @property
    def shard_orders(self) -> list[Any]:
        """For each axis that is cut, the mesh's axes in the order in which they cut it."""
        return [_field(entry, 1) for entry in members(self.spec.get("shard_order")) or ()]

    def whole(self) -> Any:
        is_unreduced = any("Partial" in kind for kind, _ in self.placements)
        return None if is_unreduced else self.local

    @property
    def _fields(self) -> dict[Any, Any]:
        states = self.content if type(self.content) is tuple else (self.content,)
        return next((s for s in states[:2] if isinstance(s, dict) and "_spec" in s), {})


class ShardedTensor(RankPart):
    kind = "ShardedTensor"

    @property
    def shards(self) -> list[tuple[Any, Any]]:
        """The offsets and the tensor of each that this rank holds."""
        found = map(attributes, members(self._state(0)) or ())
        return [
            (members(attributes(shard.get("metadata")).get("shard_offsets")), shard.get("tensor"))
            for shard in found
        ]

    @property
    def whole_shape(self) -> Any:
        return attributes(self._state(1)).get("size")

    def whole(self) -> Any:
        shards = self.shards
        return shards[0][1] if len(shards) == 1 else None

    def _state(self, index: int) -> Any:
        is_whole = type(self.content) is tuple and len(self.content) > 1
        return self.content[index] if is_whole else None


class Packed(Deferred):
    """A subclass that keeps its values in other tensors, as torchao's quantized weights do."""

    def __init__(self, source_name: str, kind: str, shape: Any, fields: dict[Any, Any]) -> None:
        self.source_name, self.kind, self.shape = source_name, kind, shape
        named = {k: v for k, v in fields.items() if type(k) is str and k not in _PARAMETER_MARKS}
        self.parts = {key: value for key, value in named.items() if type(value) is Stored}
        self.settings = {key: value for key, value in named.items() if key not in self.parts}

    def __setstate__(self, _: object) -> None:
        pass

    def resolve(self, name: str) -> Expression:
        raise CheckpointError(
            f"{self.source_name}: {name!r} is a tensor subclass, {self.kind}, that keeps its "
            "values elsewhere. Save it as a plain tensor, or use load_into on a model that was "
            "quantized alike."
        )


def packed_weight(source_name: str, cls: Any, arguments: Any, state: Any) -> Packed | None:
    """`arguments` are those of torch's function that rebuilds a wrapper."""
    label, fields = (
        getattr(cls, "label", ""),
        attributes(state[0] if type(state) is tuple and state else state),
    )
    if not (label.startswith("torchao.") and type(arguments) is tuple and len(arguments) > 2):
        return None
    packed = Packed(source_name, label.rpartition(".")[2], arguments[2], fields)
    return packed if packed.parts else None


def _field(named_tuple: Any, index: int) -> Any:
    fields = named_tuple.arguments if isinstance(named_tuple, Opaque) else ()
    return fields[index] if index < len(fields) else None


def wrapped_weight(cls: Any, state: Any) -> Any:
    """None unless the subclass is known to stand for one plain tensor, unchanged."""
    label = getattr(cls, "label", "")
    fields = attributes(state[0] if type(state) is tuple and state else state)
    return next((fields.get(f) for known, f in _TRAINING_WRAPPERS if known.fullmatch(label)), None)


def wrapper_for(module: str, name: str) -> type[Wrapper] | None:
    if module.startswith("torch.distributed."):
        return {"DTensor": DTensor, "ShardedTensor": ShardedTensor}.get(name)
    old = ("torch.nn.parameter", "Parameter"), ("torch.autograd.variable", "Variable")
    return Variable if (module, name) in old else None
