"""The safetensors `__metadata__` that other libraries rely on stays with the weights."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import random

import lazyload
from lazyload import Replicate

KOHYA = {"ss_network_dim": "4", "ss_tag_frequency": '{"日本 \\"x\\"": 1}', "sshs_model_hash": "ab"}
COMFY = {"_quantization_metadata": json.dumps({"layers": {"net.up": {"format": "float8_e4m3fn"}}})}
TORCHAO = {"tensor_names": '["net.up.weight"]', "net.up.weight": '{"_type": "Int8Tensor"}'}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return {key: text for key, text in file.metadata().items() if key != "lazyload"}


def source_with(folder, metadata):
    weights = {"net.up._weight_scale": random(64), "net.norm.weight": random(64)}
    save_file(weights, folder / "in.safetensors", metadata)
    return folder / "in.safetensors"


@pytest.mark.parametrize("metadata", [KOHYA, COMFY, TORCHAO, {"format": "mlx"}])
def test_metadata_survives_one_conversion_and_the_next(tmp_path, caplog, metadata):
    path = source_with(tmp_path, metadata)
    for name in ("a.safetensors", "b"):
        (path,) = lazyload.convert(path, tmp_path / name)
        assert metadata_of(path) == {"format": "pt", **metadata}
    assert not caplog.text


@pytest.mark.parametrize(
    "options", [{"max_shard_size": 200}, {"world_size": 2, "rules": {"*": Replicate()}}]
)
def test_every_file_gets_it_and_a_merge_gives_it_back(tmp_path, caplog, options):
    paths = lazyload.convert(source_with(tmp_path, TORCHAO), tmp_path / "cut", **options)
    paths += lazyload.convert(tmp_path / "cut", tmp_path / "whole", world_size=1)
    assert list(map(metadata_of, paths)) == [{"format": "pt", **TORCHAO}] * 3
    assert not caplog.text


def test_entries_of_several_files_are_joined_unless_they_disagree(tmp_path, caplog):
    for part, metadata in enumerate([{"a": "1", "same": "x"}, {"b": "2", "same": "x"}], 1):
        name = f"model-0000{part}-of-00002.safetensors"
        save_file({name: random(2)}, tmp_path / name, {**metadata, "part": str(part)})
    (path,) = lazyload.convert(tmp_path, tmp_path / "out.safetensors")
    assert metadata_of(path) == {"format": "pt", "a": "1", "b": "2", "same": "x"}
    assert "disagree on the metadata part" in caplog.text


@pytest.mark.parametrize("described", [COMFY, TORCHAO])
@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"rename": {"^net": "model"}}, True),
        ({"key": "net"}, True),
        ({"dtype": torch.float32}, True),
        ({"exclude": "*.up.*"}, True),
        ({"exclude": "*.norm.*"}, False),
    ],
)
def test_changed_tensors_lose_their_hash_and_stale_entries_are_named(
    tmp_path, caplog, described, options, warns
):
    source = source_with(tmp_path, {**KOHYA, **described})
    (path,) = lazyload.convert(source, tmp_path / "out", **options)
    assert metadata_of(path).keys() == {"format", *KOHYA, *described} - {"sshs_model_hash"}
    assert [key in caplog.text for key in described] == [warns] * len(described)
    assert "ss_" not in caplog.text.replace(str(tmp_path), "")


def test_a_torch_file_has_no_place_for_it(tmp_path, caplog):
    lazyload.convert(source_with(tmp_path, COMFY), tmp_path / "out", format="pt")
    assert "no place for the metadata _quantization_metadata" in caplog.text
