"""vLLM's model classes take every tensor of a quantized folder, and want no other."""

import importlib.util
import itertools
import traceback
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from compressed import SCHEMES
from ranks import run_ranks
from safetensors.torch import load_file

import lazyload

pytestmark = pytest.mark.vllm
if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; run `make test-vllm`", allow_module_level=True)

from served import save_wide  # noqa: E402

from benchmarks.vllm_model import vllm_model  # noqa: E402

# Each with how it is saved.
MODELS = {
    "dense": ("LlamaForCausalLM", {}, {}),
    "layers that are left": ("LlamaForCausalLM", {"intermediate_size": 192}, {}),
    "experts": ("MixtralForCausalLM", {}, {}),
    "fused and shared experts": ("Qwen2MoeForCausalLM", {}, {"save_original_format": False}),
    "experts that stay fused": ("GraniteMoeForCausalLM", {}, {}),
    "vision": ("PaliGemmaForConditionalGeneration", {}, {}),
}
CASES = list(itertools.product(MODELS, SCHEMES))
# transformers 5 saves a tower under a shorter name than published models have, and vLLM takes.
PUBLISHED = {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
# A CPU has few of the kernels. They see the weights only after the load.
KERNELS = {
    "schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel": mock.MagicMock(),
    "schemes.compressed_tensors_wNa16.choose_mp_linear_kernel": mock.MagicMock(__name__="none"),
    "compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8.select_fp8_moe_backend": (None, None),
    "compressed_tensors_moe.compressed_tensors_moe_wna16.select_wna16_moe_backend": (None, None),
}


def contents(tensors):
    """All the codes and all the scales, however they are joined and turned."""
    codes = [t for t in tensors.values() if t.dtype in (torch.int32, torch.float8_e4m3fn)]
    scales = [t for name, t in tensors.items() if name.endswith("weight_scale")]
    return [
        torch.cat([t.flatten().view(torch.uint8) for t in codes]).bincount().tolist(),
        sorted(torch.cat([t.flatten().float() for t in scales]).tolist()),
    ]


def load_all(rank, root):
    faults = {}
    for name, scheme in CASES:
        try:
            out = root / f"{name} {scheme}"
            rename = PUBLISHED if name == "vision" else None
            (path,) = lazyload.convert(root / name, out, quantize=scheme, rename=rename)
            with ExitStack() as stack:
                for function, kernel in KERNELS.items():
                    stack.enter_context(mock.patch(f"{PACKAGE}.{function}", return_value=kernel))
                model, load = stack.enter_context(vllm_model(out))
                load()
            parameters = {name: each.data for name, each in model.named_parameters()}
            assert [n for n, t in parameters.items() if t.dim() > 1 and not t.float().any()] == []
            assert contents(parameters) == contents(load_file(path))
            faults[name, scheme] = ""
        except Exception:
            faults[name, scheme] = traceback.format_exc()
    return faults


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """One process serves all the cases, since vLLM takes long to import."""
    root = tmp_path_factory.mktemp("vllm")
    for name, (class_name, changes, options) in MODELS.items():
        save_wide(class_name, root / name, changes, **options)
    return run_ranks(load_all, root, size=1, seconds=1200)[0]


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_vllm_loads_every_code_and_scale(outcome, name, scheme):
    assert outcome.error == ""
    assert not outcome.value[name, scheme], outcome.value[name, scheme]
