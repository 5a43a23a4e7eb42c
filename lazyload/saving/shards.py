"""What this process holds of a tensor, and the whole tensor as seen from here."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import Any, Hashable, Iterator, NamedTuple, Sequence

import torch

from lazyload.core.expression import Expression, Piece, join, pieces_of, views_of
from lazyload.core.manifest import Absent, Record, Shape, Stored
from lazyload.core.slicing import crop
from lazyload.core.strides import Box
from lazyload.errors import CheckpointError, UsageError
from lazyload.lazy.expressions import expression_of, real_of
from lazyload.runtime.dtensor import is_dtensor, local_boxes, local_tensor
from lazyload.runtime.live import live
from lazyload.runtime.memory import is_wrapper, storage_id


class Held(NamedTuple):
    """A plain tensor is one shard, on a mesh of this process alone."""

    local: Expression
    shape: Shape  # of the whole
    boxes: Sequence[tuple[Box, Box]] | None  # as `local_boxes` gives them; None: the whole
    mesh: Any
    placements: str
    cuts: tuple[int, ...]  # the mesh's axes along which ranks hold different shards
    identity: Hashable  # the same for tied tensors


def hold(name: str, tensor: Any) -> Held:
    local, identity = _values_of(name, local_tensor(tensor))
    if not is_dtensor(tensor):
        return Held(local, local.shape, None, None, "", (), identity)
    try:
        boxes = local_boxes(tensor)
    except CheckpointError as error:
        raise UsageError(f"{name!r} can't be saved. {error}") from None
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    cuts = tuple(axis for axis, each in enumerate(tensor.placements) if hasattr(each, "dim"))
    placements = f"{list(tensor.placements)} on a mesh of {list(mesh.shape)}"
    return Held(local, shape, boxes, mesh, placements, cuts, (identity, shape, placements))


def as_whole(name: str, held: Held, is_writer: bool) -> Expression:
    """All that this process is not to write is `Absent`."""
    if held.boxes is None and is_writer:
        return held.local
    own = {_origin(whole): crop(held.local, local) for whole, local in held.boxes or ()}
    elsewhere = absent(name, held.local, held.shape)
    if not (is_writer and own and elsewhere.nbytes):
        return elsewhere
    pieces = []
    for cell in grid(_all_of(held.shape), [whole for whole, _ in held.boxes or ()]):
        corner, part = _origin(cell), own.get(_origin(cell)) or crop(elsewhere, cell)
        pieces += [Piece(_moved(corner, at), each) for at, each in pieces_of(part)]
    return join(elsewhere, held.shape, pieces)


def absent(name: str, like: Expression, shape: Shape) -> Stored:
    nbytes = prod(shape) * like.dtype.itemsize
    return Stored(like.dtype, shape, nbytes, Record(Absent(name, nbytes), 0, nbytes, None))


def own_pieces(tensor: Expression) -> Sequence[Piece]:
    if not any(map(_is_absent, views_of(tensor))):
        return [Piece((0,) * len(tensor.shape), tensor)] if tensor.nbytes else []
    return [
        piece for piece in pieces_of(tensor) if not all(map(_is_absent, views_of(piece.tensor)))
    ]


def grid(outer: Box, inner: Sequence[Box]) -> Iterator[Box]:
    """`outer`, cut along every edge of the boxes inside it."""
    axes = []
    for cuts in zip(outer, *inner):
        edges = sorted({edge for cut in cuts for edge in (cut.start, cut.stop)})
        axes.append([slice(*pair) for pair in zip(edges, edges[1:])])
    return product(*axes)


def _values_of(name: str, tensor: Any) -> tuple[Expression, Hashable]:
    expression = expression_of(tensor)
    if expression is not None:  # a clone has the same one, and one object would mean a tie
        return expression._replace(), tensor._view
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"{name!r} has no values until its module has run. Nothing was saved.")
    tensor = real_of(tensor)
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    if is_wrapper(tensor):
        return _values_of(name, _inside(name, tensor))
    stored = live(name, tensor)
    view = tensor.storage_offset(), stored.shape, tensor.stride(), stored.dtype, stored.fixes
    return stored, (storage_id(tensor), *view)


def _inside(name: str, wrapper: Any) -> torch.Tensor:
    """Float8 training wraps each weight, but keeps its values as they are."""
    kind = type(wrapper).__name__
    if kind.startswith("WeightWith") and kind.endswith("Float8CastTensor"):
        return getattr(wrapper, wrapper.__tensor_flatten__()[0][0])  # type: ignore[no-any-return]
    raise UsageError(
        f"{name!r} is a {kind}, whose values only its own library can store. Nothing was saved. "
        "Make it a plain tensor or a DTensor, or use torch.save."
    )


def _is_absent(view: Stored) -> bool:
    return type(view.record.source) is Absent


def _all_of(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def _origin(box: Box) -> Shape:
    return tuple(cut.start for cut in box)


def _moved(origin: Shape, by: Shape) -> Shape:
    return tuple(map(sum, zip(origin, by)))
