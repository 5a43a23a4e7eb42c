"""Several ranks, as real processes."""

import itertools
import logging
import os
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import free_port, run_ranks
from support import (
    assert_same,
    flip_byte_of,
    glm_rank,
    in_tmpfs,
    load,
    module_of,
    python,
    save_glm,
    shard_path,
    whole_glm,
)

import lazyload
from lazyload.distributed import other_groups, rendezvous, turns
from lazyload.resources.fit import Need
from lazyload.runtime import devices


@pytest.fixture
def root(tmp_path):
    return save_glm(tmp_path / "ckpt", whole_glm(), 4)


def checked_load(root, rank, degree=4, **options):
    assert_same(load(root, **options), glm_rank(whole_glm(), rank, degree))


def on_log(phrase, action):
    logger, handler = logging.getLogger("lazyload"), logging.Handler()
    handler.emit = lambda record: phrase in record.getMessage() and action()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)


def while_reading(action):
    """Calls `action` once it is this rank's turn. Returns a list that gets its start and end."""
    times = []

    def act():
        times.append(time.monotonic())
        action()
        times.append(time.monotonic())

    on_log("starts to read", act)
    return times


def most_at_once(outcomes):
    assert [outcome.error for outcome in outcomes] == [""] * len(outcomes)
    edges = sorted(edge for o in outcomes for edge in zip(o.value, (1, -1)))
    return max(itertools.accumulate(step for _, step in edges))


def assert_all_raise(outcomes, *phrases):
    for outcome in outcomes:
        assert outcome.error.startswith("CheckpointError"), outcome
        assert all(phrase in outcome.error for phrase in phrases), outcome.error


def timed(rank, root, concurrency, hosts=1):
    socket.gethostname = lambda: f"host{rank % hosts}"
    times = while_reading(lambda: time.sleep(0.7))
    checked_load(root, rank, concurrency=concurrency)
    assert not [thread for thread in threading.enumerate() if "lazyload" in thread.name]
    return times


@pytest.mark.parametrize(("concurrency", "overlap"), [(1, 1), (2, 2), (9, 4)])
def test_concurrency_is_how_many_read_at_once(root, concurrency, overlap):
    assert most_at_once(run_ranks(timed, root, concurrency)) == overlap


def test_hosts_load_in_parallel(root):
    outcomes = run_ranks(timed, root, 1, 2)
    assert [most_at_once(ranks) for ranks in (outcomes, outcomes[::2], outcomes[1::2])] == [2, 1, 1]


def repeated(rank, root):
    for name in ("barrier", "all_reduce", "broadcast", "all_gather", "new_group"):
        setattr(dist, name, None)
    for _ in range(3):
        checked_load(root, rank)
        checked_load(root, rank % 2, 2, world_size=2)


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_repeated_calls_use_no_collective(root, tmp_path, store):
    url = f"file://{tmp_path}/store" if store == "file" else None
    assert [outcome.error for outcome in run_ranks(repeated, root, url=url)] == [""] * 4


def in_subgroups(rank, root, failing):
    groups, firsts = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.new_group([0, 1])

    def read():
        if rank < 2:
            dist.barrier(firsts)  # both groups have arrived
        time.sleep(rank % 2)  # the other group outlasts the store's host
        if rank in failing:
            raise lazyload.CheckpointError("a bad disk")

    while_reading(read)
    checked_load(root, rank // 2, 2, world_size=2, group=groups[rank % 2])


@pytest.mark.parametrize("failing", [(), (0,), (2,), (1,), (0, 3)], ids=str)
def test_each_subgroup_has_its_own_end_although_rank_0_is_done_first(root, failing):
    errors = {rank % 2: f"CheckpointError: rank {rank}: a bad disk" for rank in failing}
    outcomes = run_ranks(in_subgroups, root, failing)
    assert [outcome.error for outcome in outcomes] == [errors.get(n % 2, "") for n in range(4)]


def fails_before_its_partner_comes(rank, root):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    rendezvous.LINGER_AFTER_ERROR = 60
    leave_failed = rendezvous.Rendezvous.leave_failed
    if rank == 1:
        rendezvous.Rendezvous.leave_failed = lambda *given: dist.barrier() or leave_failed(*given)
    else:
        dist.barrier()
        time.sleep(rank / 2)
    load(
        root / "absent" if rank == 1 else root, world_size=2 if rank else 1, group=groups[rank > 0]
    )


def test_a_late_rank_of_another_subgroup_hears_of_its_partners_error(root):
    first, *others = run_ranks(fails_before_its_partner_comes, root, size=3)
    assert first.error == ""
    assert_all_raise(others, "rank 1: ", "absent")


def logs_before_it_waits(rank, root):
    groups = [dist.new_group([each]) for each in range(2)]
    on_log("waits for other groups", dist.barrier)

    def read():
        dist.barrier()
        dist.barrier() if rank else 1 / 0

    while_reading(read)
    load(root, world_size=1, group=groups[rank])


def test_rank_0_logs_its_error_before_it_waits_for_other_groups(root):
    first, second = run_ranks(logs_before_it_waits, root, size=2)
    assert first.error.startswith("ZeroDivisionError")
    assert "1 / 0" in first.log
    assert second.error == ""


def blocked_in_another_group(rank, root, seconds, timeout):
    groups = [dist.new_group([each]) for each in range(2)]
    other_groups.SILENT_SECONDS = other_groups.NOTICE_SECONDS = 1.5
    while_reading(lambda: dist.barrier() or time.sleep(rank * seconds))
    load(root, world_size=1, group=groups[rank], timeout=timeout)


def test_rank_0_waits_for_a_group_that_is_blocked_until_that_times_out(root):
    outcomes = run_ranks(blocked_in_another_group, root, 3, 600, size=2)
    assert [outcome.error for outcome in outcomes] == ["", ""]
    assert "waits for other groups" in outcomes[0].log
    first, _ = run_ranks(blocked_in_another_group, root, 600, 1, size=2, silent=[1])
    assert first.error == ""


def only_one_calls(rank, root):
    if rank == 2:
        checked_load(root, rank, concurrency=None)
        assert dict(lazyload.iter_tensors(root, device="cpu"))
    dist.barrier()


def test_calls_that_are_not_collective_wait_for_nobody(root):
    assert [outcome.error for outcome in run_ranks(only_one_calls, root)] == [""] * 4


def fails_then_works(rank, bad, good):
    times = while_reading(lambda: None)
    with pytest.raises(lazyload.CheckpointError) as caught:
        load(bad)
    started = bool(times)
    checked_load(good, rank)
    return str(caught.value), started


def test_a_cut_shard_stops_all_before_any_reads(root, tmp_path):
    bad = save_glm(tmp_path / "bad", whole_glm(), 4)
    os.truncate(shard_path(bad, 3), 5000)
    for outcome in run_ranks(fails_then_works, bad, root):
        message, started = outcome.value
        assert message.startswith("rank 3: ")
        assert "mp_rank_03_model_states.pt is cut off" in message
        assert not started


def test_an_error_in_mid_load_is_raised_on_all(root, tmp_path):
    bad = save_glm(tmp_path / "bad", whole_glm(), 4)
    flip_byte_of(
        shard_path(bad, 2), glm_rank(whole_glm(), 2, 4)["transformer.word_embeddings.weight"]
    )
    messages = {outcome.value[0] for outcome in run_ranks(fails_then_works, bad, root)}
    assert len(messages) == 1
    assert all(
        m.startswith("rank 2: ") and "word_embeddings.weight fails its CRC" in m for m in messages
    )


def misfit_model(rank, root):
    model = module_of(glm_rank(whole_glm(), 0, 2 if rank == 1 else 4))
    lazyload.load_into(model, root)


def test_one_ranks_model_is_everyones_error(root):
    assert_all_raise(run_ranks(misfit_model, root), "rank 1: ", "does not match the model")


def struck(rank, root, victim, how):
    actions = {
        "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(5),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "crash": lambda: 1 / 0,
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == victim and how == "absent":
        time.sleep(60)
    elif rank == victim and how == "stuck opening":
        os.scandir = lambda _: time.sleep(60)
    elif rank == victim and how == "killed waiting":
        rendezvous.Rendezvous.ranks_ahead = lambda *_: actions["kill"]()
    elif rank == victim:
        while_reading(actions[how])
    load(root, timeout=3)


@pytest.mark.parametrize(
    ("victim", "how", "phrase"),
    [
        (3, "absent", "rank 3 did not arrive in 3 s"),
        (0, "absent", "rank 0 did not arrive"),
        (2, "stuck opening", "rank 2 made no progress"),
        (1, "kill", "rank 1 made no progress"),
        (3, "killed waiting", "rank 3 made no progress"),
        (3, "freeze", "rank 3 made no progress"),
        (0, "kill", "store, which rank 0"),
        (0, "freeze", "store, which rank 0"),
        (2, "interrupt", "rank 2 was interrupted"),
        (0, "interrupt", "rank 0 was interrupted"),
        (1, "crash", "rank 1: ZeroDivisionError"),
    ],
)
def test_the_survivors_name_the_rank_at_fault(root, victim, how, phrase):
    raises = {"interrupt": "KeyboardInterrupt", "crash": "ZeroDivisionError"}.get(how)
    outcomes = run_ranks(struck, root, victim, how, silent=() if raises else [victim])
    own = outcomes.pop(victim)
    assert_all_raise(outcomes, phrase)
    assert raises is None or own.error.startswith(raises)


def slow(rank, root):
    advance = turns.JobProgress.advance
    if rank == 1:
        turns.JobProgress.advance = lambda *arguments: time.sleep(0.2) or advance(*arguments)
    load(root, dtype=torch.float64, timeout=2)  # this cast reads each tensor by itself


def test_a_slow_rank_that_still_reads_outlasts_the_timeout(root):
    outcomes = run_ranks(slow, root)
    assert [outcome.error for outcome in outcomes] == [""] * 4
    assert outcomes[3].seconds > 4


def late(rank, root):
    rendezvous.NOTICE_AFTER = 0.5
    time.sleep(2.5 if rank == 3 else 0)
    checked_load(root, rank)


def test_one_line_says_who_is_awaited(root):
    outcomes = run_ranks(late, root)
    assert [outcome.error for outcome in outcomes] == [""] * 4
    (line,) = [outcome.log for outcome in outcomes if outcome.log]
    assert "waiting for rank 3." in line
    assert "concurrency=None" in line


def with_options(rank, root, odd_one_out):
    load(**{"path": root, **(odd_one_out if rank == 2 else {})})


@pytest.mark.parametrize(
    "setting", ["world_size", "dtype", "quantize", "the tag", "the saved degree"]
)
def test_ranks_that_disagree(root, tmp_path, setting):
    odd = {
        "world_size": lambda: {"world_size": 2},
        "dtype": lambda: {"dtype": "float32"},
        "quantize": lambda: {"quantize": "int8"},
        "the tag": lambda: {"path": save_glm(tmp_path / "b", whole_glm(), 4, tag="7")},
        "the saved degree": lambda: {"path": save_glm(tmp_path / "b", whole_glm(), 2)},
    }[setting]()
    assert_all_raise(run_ranks(with_options, root, odd), f"disagree on {setting}", "on rank 2")


def test_paths_may_differ(root, tmp_path):
    copy = save_glm(tmp_path / "copy", whole_glm(), 4)
    assert [outcome.error for outcome in run_ranks(with_options, root, {"path": copy})] == [""] * 4


def by_rank(rank, root):
    load(root, rank)


def test_a_group_smaller_than_the_saved_degree(root):
    assert_all_raise(run_ranks(by_rank, root, size=2), "saved by 4 ranks", "world_size=2")


def sharing(rank, root, is_gpu, free_shards):
    def needs(plan):
        (nbytes,) = map(sum, plan.allocations.values())
        return [Need("pool", "memory", nbytes, int(free_shards * nbytes), is_gpu)]

    devices.memory_needs = needs
    load(root)


def test_needs_are_summed_over_the_ranks_that_share_memory(root):
    outcomes = run_ranks(sharing, root, False, 3.5)
    assert_all_raise(outcomes, "rank 0, rank 1, rank 2, rank 3 together need", 'quantize="int8"')


def test_ranks_that_aim_at_one_gpu_are_warned(root):
    outcomes = run_ranks(sharing, root, True, 4)
    assert [outcome.error for outcome in outcomes] == [""] * 4
    assert sum("torch.cuda.set_device" in outcome.log for outcome in outcomes) == 1


JOB = """
import logging, os, sys, torch.distributed as dist, ranks, support
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=ranks.Reused(store, attempt), rank=rank, world_size=size)
if attempt < int(sys.argv[2]) and rank == 2:
    logging.getLogger("lazyload").setLevel(logging.INFO)  # its first line says that it reads
    logging.getLogger("lazyload").addFilter(lambda _: os._exit(9))
loaded = support.load(sys.argv[1], progress=True)
support.assert_same(loaded, support.glm_rank(support.whole_glm(), rank, 4))
sys.stdout.write(f"loaded {rank} at {attempt}\\n")
"""


def torchrun(tmp_path, *arguments, **options):
    (tmp_path / "job.py").write_text(JOB)
    flags = ["--nproc_per_node=4", "--max_restarts=1", f"--master_port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", *flags, tmp_path / "job.py"]
    return python(*launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


def test_torchrun_restarts_after_a_rank_dies_in_mid_load(root, tmp_path):
    done = torchrun(tmp_path, root, 1)
    assert sorted(done.stdout.splitlines()) == [f"loaded {rank} at 1" for rank in range(4)]


def test_four_ranks_with_a_tiny_dev_shm_show_one_display(root, tmp_path):
    done = torchrun(tmp_path, root, 0, prefix=in_tmpfs("/dev/shm", "1m"))
    assert sorted(done.stdout.splitlines()) == [f"loaded {rank} at 0" for rank in range(4)]
    assert done.stderr.count("loading 4 ranks: 100%") == 1


def under_accelerate(rank, root):
    import accelerate

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    dist.destroy_process_group()
    time.sleep(1)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=(root / "port").read_text())
    checked_load(root, accelerate.Accelerator(cpu=True).process_index)


def test_a_group_that_accelerate_made(root):
    pytest.importorskip("accelerate")
    (root / "port").write_text(str(free_port()))
    assert [outcome.error for outcome in run_ranks(under_accelerate, root)] == [""] * 4
