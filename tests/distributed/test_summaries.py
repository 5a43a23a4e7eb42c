"""What is concluded from the ranks' summaries, without a store."""

import json

from support import refused

from lazyload.distributed.summaries import Summary, compare
from lazyload.resources.fit import Need


def summary(host, nbytes=1, **settings):
    made = Summary("source", host, nbytes, [Need(host, "host memory", nbytes, 100)], settings)
    return Summary.from_json(json.loads(json.dumps(made.to_json())))


def test_each_host_has_its_own_queue():
    entries = compare([summary("a"), summary("b"), summary("a")], [0, 1, 2], str)
    assert [entry[:2] for entry in entries] == [(0, 0), (1, 0), (0, 1)]


def test_only_the_ranks_of_one_host_share_its_memory():
    assert len(compare([summary("a", 100), summary("b", 100)], [0, 1], str)) == 2
    with refused("rank 4, rank 6 together need 200 bytes", "shrink to 0.5"):
        compare(
            [summary("a", 100), summary("b", 100), summary("a", 100)],
            [4, 5, 6],
            "shrink to {}".format,
        )


def test_a_disagreement_names_both_sides():
    with refused("disagree on dtype: 'float16' on rank 0; None on rank 1"):
        compare([summary("a", dtype="float16"), summary("a", dtype=None)], [0, 1], str)


def test_ranks_of_a_host_that_share_a_network_file_take_one_turn():
    places = [("a", [1]), ("a", [2]), ("b", [1]), ("a", [3, 1]), ("a", [])]
    summaries = [Summary("source", host, 0, [], {}, files) for host, files in places]
    entries = compare(summaries, range(5), str)
    assert entries == [(0, 0, 2), (0, 2, 1), (1, 0, 1), (0, 0, 2), (0, 3, 1)]
