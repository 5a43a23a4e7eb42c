"""The pieces of a tensor that has many, such as a stack of experts."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import add
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple, Sequence

from lazyload.core.manifest import Shape

if TYPE_CHECKING:
    from lazyload.core.expression import Expression

FEW = 32  # up to this many, a tuple is faster


class Piece(NamedTuple):
    origin: Shape
    tensor: Expression


class _Index(NamedTuple):
    axis: int
    pieces: list[Piece]  # in their order along that axis
    starts: list[int]
    reaches: list[int]  # the furthest end of each piece and those before it


class Pieces(Sequence[Piece]):
    """Joining costs nothing per piece until they are listed, and a box finds its own by bisection.

    Each group of pieces comes with the index that its origins are counted from.
    """

    def __init__(self, groups: Sequence[tuple[Shape, Sequence[Piece]]]) -> None:
        self._content: list[tuple[Shape, Sequence[Piece]]] | tuple[Piece, ...] = list(groups)
        self._count = sum(len(pieces) for _, pieces in groups)
        self._index: _Index | None = None

    def listed(self) -> tuple[Piece, ...]:
        content = self._content
        if isinstance(content, tuple):
            return content
        found: list[Piece] = []
        pending = content[::-1]  # joins in a loop nest too deeply for recursion
        while pending:
            shift, pieces = pending.pop()
            inner = pieces._content if isinstance(pieces, Pieces) else tuple(pieces)
            if isinstance(inner, tuple):
                found += (Piece(tuple(map(add, shift, at)), tensor) for at, tensor in inner)
            else:
                pending += ((tuple(map(add, shift, at)), own) for at, own in reversed(inner))
        self._content = listed = tuple(found)
        return listed

    def near(self, starts: Sequence[int], stops: Sequence[int]) -> Sequence[Piece]:
        """Those that a box touches, and perhaps more."""
        index = self._index = self._index or _index_of(self.listed())
        first = bisect_right(index.reaches, starts[index.axis])
        return index.pieces[first : bisect_left(index.starts, stops[index.axis])]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.listed())

    def __getitem__(self, index: Any) -> Any:
        return self.listed()[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pieces) and self.listed() == other.listed()

    def __hash__(self) -> int:
        return hash(self.listed())

    def __repr__(self) -> str:
        return repr(self.listed())


def pieces_near(
    pieces: Sequence[Piece], starts: Sequence[int], stops: Sequence[int]
) -> Sequence[Piece]:
    return pieces.near(starts, stops) if isinstance(pieces, Pieces) else pieces


def _index_of(pieces: Sequence[Piece]) -> _Index:
    """Along the axis that is cut most often."""
    cuts = [len(set(starts)) for starts in zip(*(piece.origin for piece in pieces))]
    axis = cuts.index(max(cuts))
    ordered = sorted(pieces, key=lambda piece: piece.origin[axis])
    ends = (origin[axis] + tensor.shape[axis] for origin, tensor in ordered)
    return _Index(axis, ordered, [p.origin[axis] for p in ordered], list(accumulate(ends, max)))
