"""The boxes of the files that this process writes.

A scale depends on all the values that share it, and those may lie on two ranks. Then both put
theirs into a scratch file, and the rank with the first of them quantizes them from there.
"""

from __future__ import annotations

from typing import Iterator, Mapping

from lazyload.conversion.write import Part
from lazyload.core.expression import WHOLE_AXIS, Expression, Quantized, quantized
from lazyload.core.manifest import Shape
from lazyload.core.slicing import crop
from lazyload.core.strides import Box, box_at
from lazyload.formats.writers import Writer
from lazyload.saving.shards import grid, own_pieces


def own_parts(writer: Writer, scratch: Mapping[int, Expression]) -> Iterator[Part]:
    """`scratch` has each quantized weight's copy in the scratch file, by the weight's id."""
    for name in writer.offsets:
        tensor = writer.tensors[name]
        if type(tensor) is not Quantized:
            yield from (Part(name, *piece) for piece in own_pieces(tensor))
            continue
        for origin, own in own_pieces(tensor.source):
            inner, outer = _aligned(tensor, box_at(origin, own.shape))
            for cell in grid(outer, [inner]):
                if cell == inner:
                    source = crop(own, _relative(cell, origin))
                else:
                    source = crop(scratch[id(tensor.source)], cell)
                at = tuple(cut.start // step for cut, step in zip(cell, tensor.result.cell))
                yield Part(name, at, quantized(source, tensor.quantizer, tensor.result))


def shared_parts(name: str, tensor: Quantized) -> Iterator[Part]:
    """This process's values of a weight whose scales also depend on another's."""
    for origin, own in own_pieces(tensor.source):
        box = box_at(origin, own.shape)
        inner, _ = _aligned(tensor, box)
        is_empty = any(cut.start == cut.stop for cut in inner)
        for cell in [box] if is_empty else grid(box, [inner]):
            if cell != inner:
                corner = tuple(cut.start for cut in cell)
                yield Part(name, corner, crop(own, _relative(cell, origin)))


def _aligned(tensor: Quantized, box: Box) -> tuple[Box, Box]:
    """The groups of values that lie wholly in a box, and those that start in it."""
    inner, outer = [], []
    for axis, (cut, length) in enumerate(zip(box, tensor.source.shape)):
        step = max(
            (*result.cell, WHOLE_AXIS, WHOLE_AXIS)[axis] for result in tensor.quantizer.results
        )
        first, last = (min(-(-edge // step) * step, length) for edge in (cut.start, cut.stop))
        whole = cut.stop if cut.stop == last else cut.stop // step * step
        inner.append(slice(first, max(first, whole)))
        outer.append(slice(first, last))
    return tuple(inner), tuple(outer)


def _relative(box: Box, origin: Shape) -> Box:
    return tuple(slice(cut.start - at, cut.stop - at) for cut, at in zip(box, origin))
