"""Boxes of unread tensors, against numpy's slicing."""

import numpy as np
import pytest
from arrays import MEMORY, boxes_in, shapes, unread, values, views
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from lazyload.core.expression import unflatten
from lazyload.core.slicing import concatenate, crop
from lazyload.core.strides import boxes


@given(views(), st.data())
def test_a_box_of_a_box(array, data):
    tensor = unread(array)
    for _ in range(2):
        box = data.draw(boxes_in(array.shape))
        array, tensor = array[(*box, ...)], crop(tensor, box)
        assert tensor.shape == array.shape
        assert_array_equal(values(tensor), array)


@given(shapes.filter(len), st.data())
def test_a_box_across_joined_tensors(shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    alike = st.integers(0, 4).map(lambda n: (*shape[:axis], n, *shape[axis + 1 :]))
    arrays = data.draw(st.lists(views(alike), min_size=1, max_size=3))
    whole, joined = np.concatenate(arrays, axis), concatenate(list(map(unread, arrays)), axis)
    assert_array_equal(values(joined), whole)
    box = data.draw(boxes_in(whole.shape))
    assert_array_equal(values(crop(joined, box)), whole[box])


@given(shapes, st.data())
def test_a_vector_in_parts_takes_any_shape(shape, data):
    count = int(np.prod(shape))
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, count), max_size=3))), count]
    parts = [data.draw(views(st.just((b - a,)))) for a, b in zip(edges, edges[1:])]
    vectors, expected = [unread(part) for part in parts if part.size], np.concatenate(parts)
    tensor = unflatten(unread(parts[0]).dtype, shape, vectors.copy)
    assert_array_equal(values(tensor), expected.reshape(shape))
    box = data.draw(boxes_in(shape))
    assert_array_equal(values(crop(tensor, box)), expected.reshape(shape)[(*box, ...)])


@given(shapes, st.integers(1, 40))
def test_blocks_are_bounded_consecutive_runs(shape, limit):
    array = np.arange(int(np.prod(shape))).reshape(shape)
    blocks = [np.ravel(array[box]).tolist() for box in boxes(shape, limit)]
    assert all(0 < len(block) <= limit for block in blocks)
    assert [n for block in blocks for n in block] == array.ravel().tolist()


def test_tensors_that_do_not_fit_together_are_not_joined():
    square = unread(MEMORY[:4].reshape(2, 2))
    for other in (unread(MEMORY[:6].reshape(2, 3)), unread(MEMORY[:4].reshape(2, 2), "float32")):
        with pytest.raises(ValueError, match="can't be joined"):
            concatenate([square, other], 0)
    with pytest.raises(ValueError, match="no axis 2"):
        concatenate([square, square], 2)


@pytest.mark.parametrize("box", [(slice(0, 5),), (slice(3, 2),), (slice(0, 1), slice(0, 1))])
def test_a_box_lies_inside_its_tensor(box):
    with pytest.raises(ValueError, match="is no box"):
        crop(unread(MEMORY[:4]), box)
