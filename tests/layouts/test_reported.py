"""Folders rebuilt from public reports, each with its call and its answer."""

import json

import pytest
import torch
from conftest import SAMPLES
from safetensors.torch import load_file
from support import assert_same, load, refused

import lazyload
from lazyload import Replicate, Split

CASES = sorted(path.parent.name for path in SAMPLES.glob("reported/*/case.json")) or [None]


def converted(path, out, rank=0, **options):
    return load_file(lazyload.convert(path, out, **options)[rank])


@pytest.mark.parametrize("way", ["load", "convert"])
@pytest.mark.parametrize("name", CASES)
def test_a_reported_folder_gives_its_answer(samples, tmp_path, name, way):
    folder = samples / "reported" / name
    case = json.loads((folder / "case.json").read_text())
    path, call = folder / case["path"], case["call"]
    for pattern, rule in call.get("rules", {}).items():
        call["rules"][pattern] = Replicate() if rule == "replicate" else Split(**rule)

    def read():
        return load(path, **call) if way == "load" else converted(path, tmp_path, **call)

    if case["expect"] == "error":
        with refused(name) as caught:
            read()
        message = str(caught.value).replace(str(path), "").lower()
        assert any(phrase in message for phrase in case["message_any"]), message
        return
    has_float8 = b'"dtype":"F8_' in (folder / "expected.safetensors").read_bytes()
    if has_float8 and not hasattr(torch, "float8_e4m3fn"):
        pytest.skip("this torch has no float8")
    expected = load_file(folder / "expected.safetensors")
    assert_same(read(), expected)
    if way == "convert":
        assert_same(load(tmp_path, call.get("rank", 0)), expected)
