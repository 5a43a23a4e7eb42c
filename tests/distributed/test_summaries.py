"""What is concluded from the ranks' notes, without a store."""

import json

from support import refused

from lazyload.distributed.notes import Note, compare
from lazyload.resources.fit import Need


def note(host, nbytes=1, **settings):
    made = Note("source", host, nbytes, [Need(host, "host memory", nbytes, 100)], settings)
    return Note.from_json(json.loads(json.dumps(made.to_json())))


def test_each_host_has_its_own_queue():
    tickets = compare([note("a"), note("b"), note("a")], [0, 1, 2], str)
    assert [ticket[:2] for ticket in tickets] == [(0, 0), (1, 0), (0, 1)]


def test_only_the_ranks_of_one_host_share_its_memory():
    assert len(compare([note("a", 100), note("b", 100)], [0, 1], str)) == 2
    with refused("rank 4, rank 6 together need 200 bytes", "shrink to 0.5"):
        compare([note("a", 100), note("b", 100), note("a", 100)], [4, 5, 6], "shrink to {}".format)


def test_a_disagreement_names_both_sides():
    with refused("disagree on dtype: 'float16' on rank 0; None on rank 1"):
        compare([note("a", dtype="float16"), note("a", dtype=None)], [0, 1], str)


def test_ranks_of_a_host_that_share_a_network_file_take_one_turn():
    places = [("a", [1]), ("a", [2]), ("b", [1]), ("a", [3, 1]), ("a", [])]
    notes = [Note("source", host, 0, [], {}, files) for host, files in places]
    tickets = compare(notes, range(5), str)
    assert tickets == [(0, 0, 2), (0, 2, 1), (1, 0, 1), (0, 0, 2), (0, 3, 1)]
