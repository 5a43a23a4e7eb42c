"""What every format's reader returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

from lazyload.core.expression import Expression
from lazyload.core.manifest import Record, Source
from lazyload.formats.stamp import Stamp


class Deferred:
    """A tensor in a payload that is only looked into if it is among the weights."""

    __slots__ = ()

    def resolve(self, name: str) -> Expression:
        raise NotImplementedError


@dataclass(frozen=True)
class TensorFile:
    source: Source
    payload: Any  # with `Stored` or `Deferred` where the tensors were
    records: Sequence[Record]
    stamp: Stamp | None = None
    annotations: Any = None  # values that the format keeps beside the payload
    damage: str = ""  # a fault in some tensor, which is reported by name if it is a weight
