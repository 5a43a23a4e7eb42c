"""Unread tensors over a numpy array's memory, and their values as the planned copies give them."""

import itertools

import numpy as np
from hypothesis import strategies as st

from lazyload.core.dtypes import DTYPES
from lazyload.core.manifest import Record, Source, Stored
from lazyload.core.strides import unless_contiguous
from lazyload.planning.copies import copies_of

MEMORY = np.arange(20_000, dtype=np.int32)
RECORD = Record(Source("memory", MEMORY.nbytes, ()), 0, MEMORY.nbytes, None)


def unread(array, dtype="int32"):
    """`array` is a view of MEMORY."""
    offset = array.ctypes.data - MEMORY.ctypes.data if array.size else 0
    strides = unless_contiguous(array.shape, array.strides, 4)
    return Stored(DTYPES[dtype], array.shape, array.size * 4, RECORD, offset, strides)


def values(tensor):
    result, source = np.full(tensor.nbytes, 255, np.uint8), MEMORY.view(np.uint8)
    copied_bytes = 0
    for view, offset, run, axes in copies_of(tensor):
        for index in itertools.product(*(range(count) for count, _, _ in axes)):
            start = view.offset_bytes + sum(n * axis[1] for n, axis in zip(index, axes))
            to = offset + sum(n * axis[2] for n, axis in zip(index, axes))
            result[to : to + run] = source[start : start + run]
            copied_bytes += run
    assert copied_bytes == tensor.nbytes
    return result.view(np.int32).reshape(tensor.shape)


shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)


@st.composite
def views(draw, shape=shapes):
    """Offset, stepped and transposed."""
    shape = draw(shape)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    stored = [shape[axis] * step for axis, step in zip(order, steps)]
    start = draw(st.integers(0, 99))
    block = MEMORY[start : start + int(np.prod(stored))].reshape(stored)
    stepped = block[(*(slice(None, None, step) for step in steps), ...)]
    return stepped.transpose(np.argsort(order).astype(int))


@st.composite
def boxes_in(draw, shape):
    edges = (sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape)
    return tuple(slice(*pair) for pair in edges)
