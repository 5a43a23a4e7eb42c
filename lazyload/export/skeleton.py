"""A model's parameters, by the names that an adapter uses, and where the source stores each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NamedTuple

from lazyload.core.manifest import Shape
from lazyload.quantization.scheme import Tensors

HEAD = "lm_head.weight"


class Part(NamedTuple):
    """A stored tensor as a box of a parameter. One expert of a stack lacks the first axis."""

    name: str
    origin: Shape


class Parameter(NamedTuple):
    shape: Shape
    parts: tuple[Part, ...]
    is_transposed: bool | None = None  # whether its inputs come before its outputs, if known
    obstacle: str = ""  # how the framework rearranges it, if it is not made of boxes


@dataclass(frozen=True)
class Skeleton:
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # Parameters that are one. Each has its name in a file, whether or not the source stores it.
    ties: tuple[Mapping[str, str], ...] = ()
    rename: Callable[[str], str] = str  # what a parameter of an earlier version is called now
    is_filled: bool = False  # whether the source has all of the model's tensors, and no other


def guess_skeleton(tensors: Tensors, config: Mapping[str, Any]) -> Skeleton:
    """For a model that no framework describes. Only the usual tie and prefix are known."""
    absent = {"model", "transformer"} - {name.partition(".")[0] for name in tensors}

    def rename(name: str) -> str:  # a model may be saved without its head, and the name under that
        prefix, _, rest = name.partition(".")
        return rest if prefix in absent else name

    vocabulary = config.get("vocab_size")
    tables = [n for n, t in tensors.items() if len(t.shape) == 2 and t.shape[0] == vocabulary]
    tables = [name for name in tables if name != HEAD]
    if len(tables) == 1 and config.get("tie_word_embeddings", HEAD not in tensors):
        return Skeleton({}, ({tables[0]: tables[0], HEAD: HEAD},), rename)
    return Skeleton(rename=rename)
