"""Quantizing on the way gives what `convert` makes of the plain folder, wherever ranks cut."""

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import load_file
from support import assert_same, glm_quantized, refused, whole_glm
from trainers import needs_dcp

import lazyload

SCHEMES = ("fp8", "fp8-block", "w8a16", "w4a16", "int8", "int4")
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
MODELS = ("LlamaForCausalLM", "MixtralForCausalLM")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_glms_schemes_fit_into_one_file(tmp_path, name):
    (path,) = lazyload.save(whole_glm(), tmp_path / name, quantize="int4")
    saved = torch.load(path) if name == "a.pt" else load_file(path)
    assert_same(saved, glm_quantized(whole_glm(), 4))


@pytest.mark.parametrize(
    "state, name, scheme, phrase",
    [
        ({"w": torch.ones(2, 2)}, "folder", "fp8", "needs a transformers model"),
        ({"w": torch.ones(2, 2)}, "a.safetensors", "w4a16", "writes a folder"),
        ({"model": {"w": torch.ones(2, 2)}}, "a.pt", "int8", "not a training state"),
        ({"w": torch.ones(2, 2)}, "a.pt", "int8", "linear layer"),
    ],
)
def test_what_cannot_be_quantized_is_refused(tmp_path, state, name, scheme, phrase):
    with refused(phrase):
        lazyload.save(state, tmp_path / name, quantize=scheme)


def save_cut(rank, root):
    import transformers
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = dist.init_device_mesh("cpu", (3,))
    for name in MODELS:
        for axis in (0, -1):
            model = getattr(transformers, name).from_pretrained(root / name / "plain")
            for module in model.modules():
                for key, own in module.named_parameters(recurse=False):
                    cut = distribute_tensor(
                        own.data, mesh, [Shard(axis % own.dim())], src_data_rank=None
                    )
                    setattr(module, key, torch.nn.Parameter(cut))
            for scheme in SCHEMES:
                lazyload.save(model, root / name / f"{scheme}{axis}", quantize=scheme, dtype="bf16")


@needs_dcp
def test_ranks_that_cut_through_groups(tmp_path):
    pytest.importorskip("transformers")
    from test_save_pretrained import assert_same_folder
    from tiny_models import save_tiny

    for name in MODELS:
        save_tiny(name, tmp_path / name / "plain", max_shard_size="1GB", **SIZES)
    outcomes = run_ranks(save_cut, tmp_path, size=3)
    assert [outcome.error for outcome in outcomes] == [""] * 3
    for root in (tmp_path / name for name in MODELS):
        for scheme in SCHEMES:
            lazyload.convert(root / "plain", root / scheme, quantize=scheme, dtype="bf16")
            for axis in (0, -1):
                assert_same_folder(root / f"{scheme}{axis}", root / scheme)
