"""Merging without peft or transformers: large weights, bad adapters, and what guards the files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same, cli, load, refused

import lazyload
from lazyload import Split

A, B = (f"base_model.model.layer.lora_{letter}.weight" for letter in "AB")


def small_integers(*shape):
    """Their products and sums are exact, in whatever order they are taken."""
    return torch.randint(-3, 4, shape).float()


def save_adapter(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, str(folder / "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, **settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def prepare(root, rows=6, columns=4, rank=2, **settings):
    torch.manual_seed(0)
    weight, a, b = (small_integers(*s) for s in ((rows, columns), (rank, columns), (rows, rank)))
    (root / "base").mkdir()
    tensors = {"first.weight": torch.ones(6, 4), "layer.weight": weight}
    save_file(tensors, str(root / "base" / "model.safetensors"))
    save_adapter(root / "lora", {A: a, B: b}, **{"r": rank, "lora_alpha": 2 * rank, **settings})
    return {**tensors, "layer.weight": weight + 2 * b @ a}


def merge(root, destination="out", **options):
    return lazyload.convert(root / "base", root / destination, adapter=root / "lora", **options)


@pytest.mark.parametrize("sizes", [(1500, 1000, 8), (40, 40_000, 64)], ids=["tall", "wide"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_weight_of_many_blocks_is_merged_and_split(tmp_path, sizes, axis):
    expected = prepare(tmp_path, *sizes)
    merge(tmp_path)
    assert_same(load(tmp_path / "out"), expected)
    merge(tmp_path, "split", world_size=2, rules={"*": Split(axis)})
    assert_same(load(tmp_path / "split", 1), {k: v.chunk(2, axis)[1] for k, v in expected.items()})


def test_doras_norms_are_those_of_whole_rows_in_any_block(tmp_path):
    merged = prepare(tmp_path, 1500, 1000, 8, use_dora=True)["layer.weight"]
    path, norms = str(tmp_path / "lora" / "adapter_model.safetensors"), torch.rand(1500)
    factors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({**factors, "base_model.model.layer.lora_magnitude_vector": norms}, path)
    merge(tmp_path, world_size=2, rules={"*": Split(1)})
    expected = merged * (norms / merged.norm(dim=1))[:, None]
    assert torch.allclose(load(tmp_path / "out", 1)["layer.weight"], expected[:, 500:], rtol=1e-5)


def test_the_command_merges_a_pickled_adapter_into_renamed_weights(tmp_path):
    expected = prepare(tmp_path)
    path = tmp_path / "lora" / "adapter_model.safetensors"
    factors = {k.replace("layer", "fc"): v.t().clone().t() for k, v in load_file(str(path)).items()}
    torch.save({k: v.half() for k, v in factors.items()}, path.with_suffix(".bin"))
    path.unlink()
    options = "--adapter", tmp_path / "lora", "--rename", "layer", "fc"
    cli("convert", tmp_path / "base", tmp_path / "out.safetensors", *options)
    assert torch.equal(load(tmp_path / "out.safetensors")["fc.weight"], expected["layer.weight"])


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_qalora": True}, "sets use_qalora"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"of_a_later_peft": 0.5, "unset": None}, "sets of_a_later_peft, which"),
        ({"init_lora_weights": "loftq"}, "'loftq'"),
        ({"r": 3}, "the rank 3, but its factors are"),
        ({"r": 0}, "the rank 0"),
        ({"lora_alpha": "4"}, "no valid lora_alpha"),
        ({"lora_alpha": float("nan")}, "no valid lora_alpha"),
        ({"use_rslora": "false"}, "no valid use_rslora"),
        ({"rank_pattern": {"(": 2}}, "no valid rank_pattern"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, settings, phrase):
    prepare(tmp_path, **settings)
    with refused(phrase):
        merge(tmp_path)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"base_model.model.score.weight": (2, 4)}, "no place for score.weight"),
        ({"other.lora_A.weight": (2, 4), "other.lora_B.weight": (6, 2)}, "no place for other.lora"),
        ({"first.lora_A.weight": (2, 4)}, "no place for first.lora_A.weight"),
        ({"layer.lora_E": (2, 1)}, "no place for layer.lora_E"),
        ({"layer.lora_magnitude_vector": (6,)}, "no place for layer.lora_magnitude_vector"),
        ({"layer.lora_B.bias": (6,)}, "no place for layer.bias"),
        ({A: (2, 5)}, r"'layer.weight' is \[6, 4\], and the adapter's \[6, 5\]"),
        ({"first.weight": (6, 5)}, r"'first.weight' is \[6, 4\]"),
        ({"first.weight": (7, 4)}, "another number of rows"),
        ({A: (0,), B: (0,)}, r"its factors are \[0\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_without_a_place_is_an_error(tmp_path, changes, phrase):
    prepare(tmp_path)
    shapes = {A: (2, 4), B: (6, 2), **changes}
    save_adapter(tmp_path / "lora", {name: torch.ones(shape) for name, shape in shapes.items()})
    with refused(phrase):
        merge(tmp_path)
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_has_diverged_is_an_error(tmp_path):
    prepare(tmp_path)
    save_adapter(tmp_path / "lora", {A: torch.ones(2, 4), B: torch.full((6, 2), float("nan"))})
    with refused("'layer.weight' a NaN"):
        merge(tmp_path)


def test_a_magnitude_that_has_diverged_is_an_error(tmp_path):
    prepare(tmp_path)
    norms = {"layer.lora_magnitude_vector": torch.full((6,), float("inf"))}
    factors = {A: torch.ones(2, 4), B: torch.ones(6, 2)}
    save_adapter(tmp_path / "lora", {**factors, **norms}, use_dora=True)
    with refused("'layer.weight' a NaN"):
        merge(tmp_path)


def test_products_take_one_thread_and_torch_gets_the_others_back(tmp_path, monkeypatch):
    def addmm_(*arguments, **options):
        seen.add(torch.get_num_threads())
        return real(*arguments, **options)

    prepare(tmp_path)
    seen, real, before = set(), torch.Tensor.addmm_, torch.get_num_threads()
    monkeypatch.setattr(torch.Tensor, "addmm_", addmm_)
    torch.set_num_threads(2)
    try:
        merge(tmp_path)
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)


def test_a_quantized_base_is_refused(tmp_path):
    prepare(tmp_path)
    codes = {"layer.weight": torch.ones(6, 4, dtype=torch.int8), "layer.SCB": torch.ones(6)}
    save_file(codes, str(tmp_path / "base" / "model.safetensors"))
    with refused("is quantized", "--adapter needs floats"):
        merge(tmp_path)


def test_a_folder_that_is_no_adapter_is_refused(tmp_path):
    prepare(tmp_path)
    with refused("no folder with adapter_config.json"):
        lazyload.convert(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "base")


@pytest.mark.parametrize("destination", ["lora", "lora/adapter_model.safetensors"])
def test_the_adapter_is_never_written(tmp_path, destination):
    prepare(tmp_path)
    with refused("the source, which is never written"):
        merge(tmp_path, destination, force=True)


@pytest.mark.parametrize("change", ["alpha", "factors", "no adapter"])
def test_files_that_another_adapter_made_are_not_resumed(tmp_path, change):
    prepare(tmp_path)
    first = {"first.lora_A.weight": torch.ones(2, 4), "first.lora_B.weight": torch.ones(6, 2)}
    diverged = {A: torch.ones(2, 4), B: torch.full((6, 2), float("nan"))}
    save_adapter(tmp_path / "lora", {**first, **diverged})
    for _ in range(2):  # it stops at the second file, and resumes
        with refused("a NaN"):
            merge(tmp_path, max_shard_size=100)
    if change == "alpha":
        path = tmp_path / "lora" / "adapter_config.json"
        path.write_text(path.read_text().replace("4", "8"))
    elif change == "factors":
        save_adapter(tmp_path / "lora", {**first, **diverged, B: torch.ones(6, 2)})
    options = {"adapter": None if change == "no adapter" else tmp_path / "lora"}
    with refused("--force"):
        lazyload.convert(tmp_path / "base", tmp_path / "out", max_shard_size=100, **options)
