"""The parallel map that reads many indexes at once."""

import signal
import threading
import time

import pytest

from lazyload.storage.parallel import MAX_REQUESTS, parallel_map, sleep


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if "lazyload" in thread.name]


@pytest.mark.parametrize("files", [1, 2, 8, 32])
def test_nested_calls_keep_their_order_and_share_the_threads(files):
    all_at_once, threads = threading.Barrier(MAX_REQUESTS, timeout=60), set()

    def read(number):
        threads.add(threading.current_thread())
        if number % 100 < MAX_REQUESTS // files:
            all_at_once.wait()
        return -number

    ranges = [range(100 * file, 100 * file + 100) for file in range(files)]
    found = parallel_map(lambda numbers: parallel_map(read, numbers), ranges)
    assert found == [[-number for number in numbers] for numbers in ranges]
    assert len(threads) <= MAX_REQUESTS + files


def test_the_first_items_error_wins_and_stops_those_after_it():
    has_failed, finished = threading.Event(), []

    def work(number):
        if number == 1:
            has_failed.wait(60)
        if number in (1, 2):
            has_failed.set()
            raise ValueError(number)
        if number:
            parallel_map(sleep, [30, 30])
            finished.append(number)

    with pytest.raises(ValueError, match="1"):
        parallel_map(work, range(5))
    assert not finished


def test_ctrl_c_stops_every_thread():
    finished = []

    def work(number):
        if number == 1:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if number:
            sleep(30)
            finished.append(number)

    with pytest.raises(KeyboardInterrupt):
        parallel_map(work, range(100))
    assert not finished


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_limit_on_threads_loses_no_item(monkeypatch, allowed):
    start, started = threading.Thread.start, []

    def start_few(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_few)
    assert parallel_map(lambda n: sleep(0.01) or -n, range(8)) == [-n for n in range(8)]
