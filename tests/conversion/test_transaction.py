"""Files go in place whole, with no source checkpoint behind them."""

import os

import pytest
from support import refused

from lazyload.conversion.destination import Destination
from lazyload.conversion.transaction import open_transaction


def put(destination, data, force=False, then=lambda: None):
    with open_transaction(destination, force) as transaction:
        for name in destination.weights:
            with transaction.new_file(name) as path:
                path.write_bytes(data)
        then()
        transaction.commit()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def folder_of(path, *names):
    return Destination(
        path, False, dict.fromkeys(names, 3), {"config.json": b"{}"}, {}, {"": "model"}
    )


def test_a_folder_is_replaced_only_with_force(tmp_path):
    put(folder_of(tmp_path, "model-00001-of-00001.safetensors"), b"old")
    with refused("--force"):
        put(folder_of(tmp_path, "model.safetensors"), b"new")
    put(folder_of(tmp_path, "model.safetensors"), b"new", force=True)
    assert contents(tmp_path) == {"config.json": b"{}", "model.safetensors": b"new"}


def test_the_next_run_clears_the_remains_of_a_failed_one(tmp_path):
    with pytest.raises(ZeroDivisionError):
        put(folder_of(tmp_path, "a", "b"), b"old", then=lambda: 1 / 0)
    put(folder_of(tmp_path, "a"), b"new")
    assert contents(tmp_path) == {"config.json": b"{}", "a": b"new"}


def test_a_file_is_replaced_in_one_rename(tmp_path, monkeypatch):
    path, seen, replace = tmp_path / "a.pt", [], os.replace
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "replace", lambda *a: replace(*a) or seen.append(path.read_bytes()))
    put(Destination(path, True, {"a.pt": 3}), b"new", force=True)
    assert seen == [b"old", b"new"]
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_checkpoint_that_came_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "model.safetensors"
    with refused("changed while it was being written"):
        put(folder_of(tmp_path, path.name), b"new", then=lambda: path.write_bytes(b"theirs"))
    assert path.read_bytes() == b"theirs"
