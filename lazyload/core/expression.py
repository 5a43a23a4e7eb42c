"""What a tensor is, before it is read: stored views, and what is done to them.

Each node starts with its dtype, shape and size, as `Stored` does. Equal nodes have equal values.
"""

from __future__ import annotations

from itertools import accumulate
from math import prod
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Union

from lazyload.core.dtypes import DType
from lazyload.core.manifest import AnySource, Shape, Stored
from lazyload.core.pieces import FEW, Pieces
from lazyload.core.pieces import Piece as Piece
from lazyload.core.strides import contiguous_strides, restride, strides_of

WHOLE_AXIS = 1 << 62  # a length that covers any axis


class Joined(NamedTuple):
    """A tensor that its pieces tile exactly. None of them is empty, or joined itself."""

    dtype: DType
    shape: Shape
    nbytes: int
    pieces: Sequence[Piece]


class Cast(NamedTuple):
    dtype: DType
    shape: Shape
    nbytes: int
    source: Expression
    is_checked: bool  # a value that does not fit is an error; otherwise it becomes what torch gives


class Number(NamedTuple):
    value: float
    text: str  # Python takes 0.0 for -0.0, and 1 for 1.0


class Step(NamedTuple):
    operator: str  # torch's name for it, or "to" for a cast alone
    dtype: DType  # of its result, to which its tensors are cast first
    inputs: tuple[int | Number, ...]  # an int is the index of an earlier term
    alpha: Number | None = None


class Arithmetic(NamedTuple):
    """The last of its terms, which are tensors of its shape and steps on earlier terms.

    It is flat, so that a long sum needs no recursion, and what is used twice stands in it once.
    """

    dtype: DType
    shape: Shape
    nbytes: int
    terms: tuple[Expression | Step, ...]

    def last_uses(self) -> dict[int, int]:
        """For each term but the last, the last step that takes it."""
        steps = [(at, term) for at, term in enumerate(self.terms) if type(term) is Step]
        return {own: at for at, step in steps for own in step.inputs if type(own) is int}

    def working_bytes(self) -> int:
        """For one element: the most that the terms which wait for a step take at a time."""
        changes = [term.dtype.itemsize for term in self.terms] + [0]
        for own, at in self.last_uses().items():
            changes[at + 1] -= self.terms[own].dtype.itemsize
        return max(accumulate(changes))


class Product(NamedTuple):
    """`scale` times the sum of `left * right` over their last axis: the change that a LoRA makes.

    Their other axes are this tensor's, or have a length of 1 and stand for all of one.
    """

    dtype: DType
    shape: Shape
    nbytes: int
    left: Expression
    right: Expression
    scale: float


class Rescaled(NamedTuple):
    """A box of `source`, from `origin` on, once each row has the norm that `norms` gives it."""

    dtype: DType
    shape: Shape
    nbytes: int
    source: Expression  # the same rows, whole
    norms: Expression
    origin: Shape


class Result(NamedTuple):
    """One of the tensors that quantization makes of a weight."""

    suffix: str  # of its name, after the weight's
    dtype: DType
    # The rows and columns of the weight that one element stands for: a group, a block, or the codes
    # that are packed into it. An axis that is left out is covered whole, and dropped.
    cell: Shape

    def shape_for(self, weight: Shape) -> Shape:
        return tuple(-(-length // step) for length, step in zip(weight, self.cell))


class Quantizer(NamedTuple):
    """A transform of the engine."""

    code: (
        str  # "signed8", "signed4", "offset8", "offset4" or "float8": see csrc/kernels/kernels.hpp
    )
    results: tuple[Result, Result]  # the codes, and their scales

    @property
    def group(self) -> Shape:
        """The rows and columns that share a scale. A weight can be cut between such groups."""
        return (*self.results[1].cell, WHOLE_AXIS)[:2]


class Quantized(NamedTuple):
    """One result of quantizing `source`, from `origin` on."""

    dtype: DType
    shape: Shape
    nbytes: int
    source: Expression
    quantizer: Quantizer
    result: Result
    origin: Shape

    @property
    def is_whole(self) -> bool:
        return self.shape == self.result.shape_for(self.source.shape)

    @property
    def is_codes(self) -> bool:
        """The first result. The others are its scales."""
        return self.result == self.quantizer.results[0]


Expression = Union[Stored, Joined, Cast, Arithmetic, Product, Rescaled, Quantized]


def join(like: Expression, shape: Shape, pieces: Sequence[Piece]) -> Expression:
    if len(pieces) == 1:
        return pieces[0].tensor
    if len(pieces) <= FEW:
        pieces = tuple(pieces)
    elif not isinstance(pieces, Pieces):
        pieces = Pieces([((0,) * len(shape), pieces)])
    return Joined(like.dtype, shape, prod(shape) * like.dtype.itemsize, pieces)


def cast(tensor: Expression, dtype: DType, is_checked: bool = True) -> Expression:
    """Two casts round twice, so the first is dropped only if it loses nothing."""
    if tensor.dtype is dtype:
        return tensor
    if type(tensor) is Cast and dtype.kind == "float" and _is_exact(tensor):
        return cast(tensor.source, dtype, is_checked)
    if type(tensor) is Joined and not is_stored(tensor):
        pieces = [Piece(origin, cast(own, dtype, is_checked)) for origin, own in tensor.pieces]
        return join(pieces[0].tensor, tensor.shape, pieces)
    nbytes = tensor.nbytes // tensor.dtype.itemsize * dtype.itemsize
    return Cast(dtype, tensor.shape, nbytes, tensor, is_checked)


def arithmetic(operator: str, first: Expression, *others: Expression | float) -> Expression:
    """From left to right, in the dtype of the first."""
    for other in others:
        first = operate(operator, first.dtype, (first, other))
    return first


def operate(
    operator: str, dtype: DType, operands: Sequence[Expression | float], alpha: float | None = None
) -> Arithmetic:
    """One operation, on one or two tensors of one shape and on numbers."""
    tensors = {at: own for at, own in enumerate(operands) if isinstance(own, tuple)}
    parts = {at: _terms_of(own) for at, own in tensors.items()}
    first, *others = sorted(parts, key=lambda at: -len(parts[at]))  # so that few results wait
    terms, indexes = list(parts[first]), {first: len(parts[first]) - 1}
    for at in others:
        known = {term: index for index, term in enumerate(terms)}
        moved: list[int] = []
        for term in parts[at]:
            if type(term) is Step:
                inputs = (moved[own] if type(own) is int else own for own in term.inputs)
                term = term._replace(inputs=tuple(inputs))
            moved.append(known.setdefault(term, len(terms)))
            if moved[-1] == len(terms):
                terms.append(term)
        indexes[at] = moved[-1]
    given = [indexes[at] if at in tensors else _number(own) for at, own in enumerate(operands)]
    step = Step(operator, dtype, tuple(given), None if alpha is None else _number(alpha))
    shape = tensors[first].shape
    return Arithmetic(dtype, shape, prod(shape) * dtype.itemsize, (*terms, step))


def _terms_of(tensor: Expression) -> tuple[Expression | Step, ...]:
    source = tensor
    while type(source) is Cast:
        source = source.source
    if type(source) is not Arithmetic:
        return (tensor,)
    if type(tensor) is not Cast:
        return source.terms
    terms = _terms_of(tensor.source)
    return (*terms, Step("to", tensor.dtype, (len(terms) - 1,)))


def _number(value: Any) -> Number:
    return Number(value, repr(value))


def product(left: Expression, right: Expression, scale: float) -> Product:
    shape = tuple(map(max, left.shape[:-1], right.shape[:-1]))
    return Product(left.dtype, shape, prod(shape) * left.dtype.itemsize, left, right, scale)


def rescaled(source: Expression, norms: Expression) -> Rescaled:
    return Rescaled(*source[:3], source, norms, (0,) * len(source.shape))


def quantized(source: Expression, quantizer: Quantizer, result: Result) -> Quantized:
    shape = result.shape_for(source.shape)
    nbytes = prod(shape) * result.dtype.itemsize
    return Quantized(result.dtype, shape, nbytes, source, quantizer, result, (0,) * len(shape))


def is_stored(tensor: Expression) -> bool:
    """Whether its values are stored ones, in one piece or in several."""
    if type(tensor) is not Joined:
        return type(tensor) is Stored
    return type(tensor.pieces) is Flat or all(type(own) is Stored for _, own in tensor.pieces)


def pieces_of(tensor: Expression) -> Sequence[Piece]:
    if type(tensor) is Joined:
        return tensor.pieces
    if type(tensor) is Cast:
        dtype, _, _, source, is_checked = tensor
        return [Piece(origin, cast(own, dtype, is_checked)) for origin, own in pieces_of(source)]
    return (Piece((0,) * len(tensor.shape), tensor),) if tensor.nbytes else ()


def stored_pieces(tensor: Expression) -> Iterator[tuple[Shape, Stored]]:
    """The origins and views that tile a tensor which is only joined and cast."""
    for origin, piece in pieces_of(tensor.source if type(tensor) is Cast else tensor):
        (view,) = views_of(piece)
        yield origin, view


def operands_of(tensor: Expression) -> Sequence[Expression]:
    if isinstance(tensor, (Cast, Quantized)):
        return (tensor.source,)
    if isinstance(tensor, Arithmetic):
        return [term for term in tensor.terms if not isinstance(term, Step)]
    if isinstance(tensor, (Product, Rescaled)):
        return tensor[3:5]
    if isinstance(tensor, Joined):
        pieces = tensor.pieces
        return list(pieces.vectors()) if type(pieces) is Flat else [own for _, own in pieces]
    return ()


def map_operands(
    tensor: Cast | Arithmetic, change: Callable[[Expression], Expression]
) -> Expression:
    """For the nodes that work element by element, so that a box of one is made of boxes."""
    if isinstance(tensor, Cast):
        return cast(change(tensor.source), tensor.dtype, tensor.is_checked)
    terms: Any = tuple([own if isinstance(own, Step) else change(own) for own in tensor.terms])
    shape = terms[0].shape
    return Arithmetic(tensor.dtype, shape, prod(shape) * tensor.dtype.itemsize, terms)


def unchecked(tensor: Expression) -> Expression:
    """With casts that give what torch's do, whatever the values."""
    if isinstance(tensor, Cast):
        return tensor._replace(source=unchecked(tensor.source), is_checked=False)
    if isinstance(tensor, Joined) and not is_stored(tensor):
        return join(tensor, tensor.shape, [Piece(at, unchecked(own)) for at, own in tensor.pieces])
    return map_operands(tensor, unchecked) if isinstance(tensor, Arithmetic) else tensor


def views_of(tensor: Expression) -> Sequence[Stored]:
    if type(tensor) is Stored:
        return (tensor,)
    return [view for operand in operands_of(tensor) for view in views_of(operand)]


def sources_of(tensors: Sequence[Expression]) -> list[AnySource]:
    found = {tensor.record.source: None for tensor in tensors if type(tensor) is Stored}
    for tensor in [tensor for tensor in tensors if type(tensor) is not Stored]:
        found.update({view.record.source: None for view in views_of(tensor)})
    return list(found)


def _is_exact(tensor: Cast) -> bool:
    source, target = tensor.source.dtype, tensor.dtype
    return source.kind == target.kind == "float" and target.itemsize > source.itemsize


class Flat(Sequence[Piece]):
    """The pieces of a tensor that is stored as runs of its flat vector, made when asked for.

    A ZeRO-3 checkpoint has a run for each parameter and rank, which would be too many to keep.
    """

    def __init__(self, shape: Shape, vectors: Callable[[], Iterable[Stored]]) -> None:
        self._shape, self.vectors = shape, vectors

    def runs(self) -> Iterator[tuple[Shape, Stored]]:
        position = 0
        for view in self.vectors():
            yield (position,), view
            position += view.shape[0]

    def __iter__(self) -> Iterator[Piece]:
        for (first,), view in self.runs():
            yield from _unflatten(first, view, self._shape)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(iter(self))[index]


def unflatten(dtype: DType, shape: Shape, vectors: Callable[[], Iterable[Stored]]) -> Joined:
    """`vectors` gives the runs in order, and none that is empty."""
    return Joined(dtype, shape, prod(shape) * dtype.itemsize, Flat(shape, vectors))


def _unflatten(first: int, view: Stored, shape: Shape) -> Iterator[Piece]:
    """A run that starts or ends in mid-row becomes several pieces."""
    steps = contiguous_strides(shape, 1)
    (stride,), position, end = strides_of(view), first, first + view.shape[0]
    strides = [step * stride for step in steps]
    while position < end:
        origin = tuple(position // step % length for step, length in zip(steps, shape))
        lengths = [1] * len(shape)
        for axis, step in enumerate(steps):
            if position % step == 0 and step <= end - position:
                rows = min((end - position) // step, shape[axis] - origin[axis])
                lengths[axis:] = [rows, *shape[axis + 1 :]]
                break
        yield Piece(origin, restride(view, tuple(lengths), strides, (position - first) * stride))
        position += prod(lengths)
