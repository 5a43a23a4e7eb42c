"""Generated programs give the same results on lazy tensors as on eager ones."""

import gc

import pytest
from programs import check_program, write_checkpoints
from support import needs_lazy_tensors

pytestmark = needs_lazy_tensors
BATCH = 250
LONG_RUN = [pytest.param(n, marks=pytest.mark.programs) for n in range(2 * BATCH, 20_000, BATCH)]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    gc.freeze()  # the end of each block would search all the objects that pytest has made
    yield write_checkpoints(tmp_path_factory.mktemp("programs"))
    gc.unfreeze()


@pytest.mark.parametrize("first", [0, BATCH, *LONG_RUN])
def test_lazy_and_eager_tensors_agree(checkpoints, first):
    for seed in range(first, first + BATCH):
        check_program(seed, checkpoints, edits=first // BATCH % 2 == 1)


@pytest.mark.parametrize("seed", [7827, 10476, 11422, 13087, 19359])
def test_rare_programs_of_the_long_run(checkpoints, seed):
    """Views that become leaves, views in and of inference mode, and a lone element's stride."""
    check_program(seed, checkpoints)
