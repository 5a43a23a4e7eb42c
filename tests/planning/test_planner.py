"""Requests to reads, without a file."""

import numpy as np
import pytest
from arrays import MEMORY, boxes_in, unread, values, views
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from lazyload import Split
from lazyload.core.dtypes import DTYPES
from lazyload.core.slicing import crop
from lazyload.planning.requests import HOST, Medium, Place, Request, plan_reads, request_whole
from lazyload.planning.reshard import reshard
from lazyload.planning.route import is_direct
from lazyload.planning.specs import Target, distinct, make_specs
from lazyload.quantization import SCHEMES

MATRIX = MEMORY[:16_384].reshape(32, 512)


def specs_of(tensors, **target):
    return make_specs("source", tensors, Target(**target), lambda name: name.endswith("weight"))


@given(views(), st.data())
def test_a_request_for_a_box_reads_just_that_box(array, data):
    box = data.draw(boxes_in(array.shape))
    plan = plan_reads([Request("a", crop(unread(array), box), HOST)])
    (read,), expected = plan.requests, array[(*box, ...)]
    assert_array_equal(values(read.tensor), expected)
    assert plan.read_bytes == sum(plan.allocations["cpu"]) == expected.nbytes


@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.integers(0, 1), st.data())
def test_a_resharded_rank_has_its_slice_of_each_fused_part(saved, wanted, axis, data):
    def share(array, rank, degree):
        parts = np.split(array, [8], axis)  # in the ratio 2 to 1
        return [np.split(part, degree, axis)[rank] for part in parts]

    arrays = [data.draw(views(st.just((12 // saved, 3)))) for _ in range(saved)]
    arrays = [array.T if axis else array for array in arrays]
    halves = [np.split(array, [8 // saved], axis) for array in arrays]
    whole = np.concatenate([half[part] for part in (0, 1) for half in halves], axis)
    rank = data.draw(st.integers(0, wanted - 1))
    shards = [{"a": unread(array)} for array in arrays]
    result = reshard("source", shards, lambda _: Split(axis, (2, 1)), rank, wanted)
    assert_array_equal(values(result["a"]), np.concatenate(share(whole, rank, wanted), axis))


def test_tied_names_are_read_once():
    specs = specs_of({"a": unread(MATRIX), "b": unread(MATRIX), "c": unread(MATRIX[1:])})
    plan = plan_reads(request_whole(distinct(specs), HOST))
    assert [request.name for request in plan.requests] == ["a", "c"]


def test_memory_that_a_place_holds_is_not_needed_again():
    specs = specs_of({"a": unread(MATRIX, "float32")}, dtype=DTYPES["float16"])
    requests = request_whole(specs.values(), Place(Medium.GPU, "cuda:1", held_bytes=768))
    allocations = plan_reads(requests, [("cpu", 5)]).allocations
    assert {device: sum(sizes) for device, sizes in allocations.items()} == {
        "cuda:1": 32_000,
        "cpu": 5,
    }


def test_one_read_serves_a_quantized_weight_and_its_scales():
    specs = specs_of({"a.weight": unread(MATRIX, "float32")}, scheme=SCHEMES["int4"])
    shapes = {name: (spec.dtype.name, spec.shape) for name, spec in specs.items()}
    assert shapes == {"a.weight": ("int8", (32, 256)), "a.weight_scale": ("float16", (32,))}
    weight, scales = request_whole(specs.values(), HOST)
    assert (
        plan_reads([scales, weight]).read_bytes == plan_reads([scales]).read_bytes == MATRIX.nbytes
    )


@pytest.mark.parametrize(
    ("array", "medium", "expected"),
    [
        (MATRIX, Medium.FILE, True),
        (MATRIX, Medium.OPAQUE, False),
        (MATRIX.T, Medium.HOST, True),
        (MATRIX[:, :3], Medium.GPU, True),
        (MATRIX[:16].T, Medium.GPU, True),
        (MATRIX[:15].T, Medium.GPU, False),
        (MATRIX.T, Medium.FILE, False),
    ],
)
def test_the_route(array, medium, expected):
    assert is_direct(unread(array), Place(medium)) is expected
