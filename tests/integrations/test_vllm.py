"""`--load-format lazyload` against vLLM's default loader, on two ranks. Nothing is generated."""

import importlib.util
import logging
import re
import traceback
from contextlib import contextmanager, nullcontext
from unittest import TestCase

import pytest
import torch
from ranks import run_ranks
from renaming import renamed
from safetensors.torch import load_file
from support import assert_same, refused

import lazyload

pytestmark = pytest.mark.vllm
if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; run `make test-vllm`", allow_module_level=True)

from tiny_models import save_tiny  # noqa: E402

from benchmarks.vllm_model import vllm_model  # noqa: E402

NAMES = """
LlamaForCausalLM MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM GemmaForCausalLM
Gemma2ForCausalLM Gemma3ForCausalLM Phi3ForCausalLM PhiForCausalLM
GPTNeoXForCausalLM GPTJForCausalLM BloomForCausalLM OPTForCausalLM FalconForCausalLM
StableLmForCausalLM CohereForCausalLM GraniteForCausalLM Glm4ForCausalLM NemotronForCausalLM
MixtralForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM GraniteMoeForCausalLM
PhimoeForCausalLM
"""
CHANGES = {"FalconForCausalLM": {"multi_query": False}, "GPTJForCausalLM": {"rotary_dim": 16}}
LOADERS = "vllm.model_executor.model_loader"
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
CASES = {
    **{name: (name, TP) for name in NAMES.split()},
    "pipeline, dense": ("LlamaForCausalLM", PP),
    "pipeline, experts": ("MixtralForCausalLM", PP),
    "expert parallelism": ("Qwen3MoeForCausalLM", {**TP, "enable_expert_parallel": True}),
}


@contextmanager
def streamed():
    """Fails unless lazy tensors gave the bytes, as they would not if the default loader ran."""
    with TestCase().assertLogs("lazyload", logging.INFO) as logs:
        yield
    assert any(re.search(r"Lazy tensors read [1-9]", line) for line in logs.output), logs.output


def parameters(folder, **arguments):
    is_ours = "load_format" in arguments
    with vllm_model(folder, **arguments) as (model, load), streamed() if is_ours else nullcontext():
        load()
    return state_of(model)


def state_of(model):
    state = {name: tensor.data for name, tensor in model.named_parameters()}
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    assert all(tensor.any() for name, tensor in state.items() if name.endswith("weight"))
    return state


def compare_all(rank, root, cases):
    faults = {}
    for case in cases:
        name, arguments = CASES[case]
        try:
            expected = parameters(root / name, **arguments)
            assert_same(parameters(root / name, load_format="lazyload", **arguments), expected)
            faults[case] = ""
        except Exception:
            faults[case] = traceback.format_exc()
    return faults


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    for name in NAMES.split():
        save_tiny(name, folder / name, **CHANGES.get(name, {}))
    return folder


@pytest.fixture(scope="module")
def outcomes(root):
    """One pair of processes serves all the cases, since vLLM takes long to import."""
    return run_ranks(compare_all, root, list(CASES), size=2, seconds=1200)


@pytest.mark.parametrize("case", CASES)
def test_the_parameters_equal_those_of_the_default_loader(outcomes, case):
    for outcome in outcomes:
        assert outcome.error == ""
        assert outcome.value[case] == ""


def load_with_options(rank, folder, elsewhere, url):
    def ours(model, **options):
        return parameters(model, load_format="lazyload", model_loader_extra_config=options, **TP)

    expected = parameters(folder, **TP)
    assert_same(ours(folder, verify=False, io="pread", buffer_size="1MiB"), expected)
    assert_same(ours(elsewhere, path=str(folder)), expected)
    assert_same(ours(elsewhere, path=url), expected)
    with pytest.raises(ValueError, match=r"has .?buffersize.?, which lazyload does not know"):
        ours(folder, buffersize=1)


def test_options_and_weights_from_another_path(root, tmp_path, server):
    folder = root / "LlamaForCausalLM"
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    lazyload.convert(folder, tmp_path / "served.safetensors")
    url = f"{server.url}/served.safetensors"
    outcomes = run_ranks(load_with_options, folder, tmp_path, url, size=2, seconds=600)
    assert [outcome.error for outcome in outcomes] == ["", ""]


def reload_from_other_places(rank, config, first, second):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    def reloaded(model, weights_path):
        with streamed():
            reload_weights(get_current_vllm_config(), model, None, weights_path, True)
        return state_of(model)

    expected = {folder: parameters(folder, **TP) for folder in (config, first, second)}
    options = {"load_format": "lazyload", "model_loader_extra_config": {"path": str(first)}}
    for target in (second, second / "model.safetensors", config):
        with vllm_model(config, **options, **TP) as (model, load):
            record_metadata_for_reloading(model)
            load()
            assert_same(reloaded(model, None), expected[first])
            for weights_path in (str(target), None):
                assert_same(reloaded(model, weights_path), expected.get(target, expected[second]))
    with vllm_model(config, **options, **TP) as (model, _), refused("Remove path"):
        reload_weights(get_current_vllm_config(), model, None, str(second), True)


def test_a_reload_takes_weights_path_in_place_of_path(tmp_path):
    folders = [tmp_path / name for name in ("config", "first", "second")]
    for seed, folder in enumerate(folders):
        save_tiny("LlamaForCausalLM", folder, max_shard_size="1GB", seed=seed)
    outcomes = run_ranks(reload_from_other_places, *folders, size=2, seconds=600)
    assert [outcome.error for outcome in outcomes] == ["", ""]


def load_wrongly(rank, folder, int8):
    from vllm.model_executor.model_loader import DefaultModelLoader

    with pytest.raises((KeyError, ValueError), match="weight_scale"):
        parameters(folder, load_format="lazyload", model_loader_extra_config={"path": int8}, **TP)

    def get_all_weights(self, model_config, model):
        return load_file(folder / "model.safetensors").items()

    DefaultModelLoader.get_all_weights = get_all_weights
    with refused("without asking lazyload"):
        parameters(folder, load_format="lazyload", **TP)


def test_unexpected_scales_and_a_loader_that_goes_around_us_are_errors(tmp_path):
    folder, int8 = tmp_path / "model", str(tmp_path / "int8.safetensors")
    save_tiny("LlamaForCausalLM", folder, torch.float16, "1GB")
    lazyload.convert(folder, int8, quantize="int8")
    outcomes = run_ranks(load_wrongly, folder, int8, size=2, seconds=600)
    assert [outcome.error for outcome in outcomes] == ["", ""]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (LOADERS, "DefaultModelLoader._get_weights_iterator"),
        (LOADERS, "DefaultModelLoader._prepare_weights"),
        (LOADERS, "DefaultModelLoader._prepare_weights(fall_back_to_pt)"),
        (LOADERS, "DefaultModelLoader.Source(prefix)"),
        (LOADERS, "DefaultModelLoader.counter_before_loading_weights"),
        ("vllm.config", "get_current_vllm_config_or_none"),
        ("vllm.config", "LoadConfig(safetensors_load_strategy)"),
    ],
)
def test_a_renamed_private_api_is_an_error_that_names_it(module, name):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    config = LoadConfig(load_format="lazyload")
    with renamed(module, name) as message, refused(message, "pip install 'vllm=="):
        get_model_loader(config)
