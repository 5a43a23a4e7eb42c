"""lazyload.from_pretrained against transformers' own."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from ranks import run_ranks
from renaming import renamed
from safetensors.torch import load_file
from support import assert_same, flip_byte_of, python, refused

import lazyload

transformers = pytest.importorskip("transformers")

from tiny_models import IS_VERSION_4, OTHERS, PUBLISHED, QUICK, assert_same_model, save_tiny  # noqa: E402

AUTO = transformers.AutoModelForCausalLM
OPTIONS = "PreTrainedModel._load_pretrained_model" if IS_VERSION_4 else "LoadStateDictConfig"
ON_DISK = {
    "model.layers": "disk",
    **dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu"),
}


@pytest.fixture
def compare(caplog):
    caplog.set_level(logging.INFO, "lazyload")

    def check(cls, path, streams=True, **options):
        results = []
        for load in (lambda *a, **k: lazyload.from_pretrained(cls, *a, **k), cls.from_pretrained):
            torch.manual_seed(1)  # for the weights that the file lacks
            results.append(load(path, output_loading_info=True, **options))
        (actual, our_report), (expected, report) = results
        assert ("Lazy tensors read" in caplog.text) == streams
        assert our_report == report
        assert actual.config.to_dict() == expected.config.to_dict()
        assert actual.name_or_path == expected.name_or_path
        assert vars(actual).get("generation_config") == vars(expected).get("generation_config")
        assert_same_model(actual, expected)
        return actual, expected

    return check


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("LlamaForCausalLM", folder, torch.bfloat16, "1GB", tie_word_embeddings=True)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    return folder


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_an_architecture(tmp_path, compare, name):
    cls = save_tiny(name, tmp_path, **{**QUICK, **OTHERS}[name])
    for dtype in ("auto", torch.float16):
        compare(cls, tmp_path, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(compare, name):
    cls = getattr(transformers, PUBLISHED[name])
    try:
        cls.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded here: {error}")
    compare(cls, name, revision="main")
    compare(cls, name, dtype=torch.bfloat16)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_variant_of_bin_files_in_a_subfolder_with_no_dtype(llama, tmp_path, compare, is_zip):
    config, folder = json.loads((llama / "config.json").read_text()), tmp_path / "inner"
    del config["dtype"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    state = AUTO.from_pretrained(llama).half().state_dict()
    torch.save(state, folder / "pytorch_model.fp16.bin", _use_new_zipfile_serialization=is_zip)
    actual, _ = compare(AUTO, tmp_path, subfolder="inner", variant="fp16", dtype="auto")
    assert actual.dtype is torch.float16


def test_weights_that_were_saved_transposed_keep_their_strides(llama, tmp_path, compare):
    state = AUTO.from_pretrained(llama, dtype=torch.float32).state_dict()
    state = {name: tensor.t().contiguous().t() for name, tensor in state.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    for dtype in (torch.float32, torch.float16):
        actual, expected = compare(AUTO, tmp_path, dtype=dtype)
        assert [p.stride() for p in actual.parameters()] == [
            p.stride() for p in expected.parameters()
        ]


def test_a_file_that_holds_more_than_tensors_is_left_to_transformers(
    llama, tmp_path, compare, caplog
):
    state = AUTO.from_pretrained(llama).state_dict()
    torch.save({**state, "epoch": 3, "ema": {"w": torch.ones(2)}}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    compare(AUTO, tmp_path, streams=False)
    assert caplog.text.count("holds more than a dict of tensors") == 1


def test_a_loader_that_goes_around_the_patched_function_is_reported(llama, caplog):
    original = vars(transformers.PreTrainedModel)["_load_pretrained_model"]
    around = type("Around", (transformers.LlamaForCausalLM,), {"_load_pretrained_model": original})
    assert_same_model(lazyload.from_pretrained(around, llama), around.from_pretrained(llama))
    assert "can't stream with the way in which transformers loads" in caplog.text


def test_a_model_that_is_loaded_under_init_empty_weights(llama):
    accelerate = pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        loads = partial(lazyload.from_pretrained, AUTO), AUTO.from_pretrained
        models = [load(llama, use_kernels=False) for load in loads]
        with lazyload.lazy_state_dict(llama) as state:
            norm = torch.nn.LayerNorm(64, bias=False)
            norm.load_state_dict({"weight": state["model.norm.weight"]}, assign=True)
    actual, expected = ([(type(p), p.device, p.dtype) for p in m.parameters()] for m in models)
    assert actual == expected
    assert (type(norm.weight), norm.weight.is_meta) == (torch.nn.Parameter, True)


def test_another_head_another_config_and_a_device_map(llama, compare):
    compare(transformers.AutoModelForSequenceClassification, llama, num_labels=3)
    config = transformers.AutoConfig.from_pretrained(llama, num_hidden_layers=1, vocab_size=300)
    compare(AUTO, llama, config=config, ignore_mismatched_sizes=True)
    compare(AUTO, llama, device_map="auto", dtype="float32")


def test_the_path_as_a_keyword_or_none(llama):
    cls, expected = transformers.LlamaForCausalLM, AUTO.from_pretrained(llama)
    for keyword in ("path", "pretrained_model_name_or_path"):
        assert_same_model(lazyload.from_pretrained(AUTO, **{keyword: llama}), expected)
    given = {"config": expected.config, "state_dict": expected.state_dict()}
    assert_same_model(
        lazyload.from_pretrained(cls, None, **given), cls.from_pretrained(None, **given)
    )


@pytest.mark.parametrize("kind", ["int8", "int4", "saved again", "fp8", "on disk"])
def test_quantized_weights_beside_a_plain_config_are_refused(llama, tmp_path, kind):
    file, options = tmp_path / "model.safetensors", {"ignore_mismatched_sizes": True}
    lazyload.convert(llama, file, quantize="int4" if kind == "int4" else "int8")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    if kind in ("saved again", "fp8"):
        narrow = torch.float8_e4m3fn if kind == "fp8" else torch.int8
        state = {
            n: t.to(narrow) if t.dtype is torch.int8 else t for n, t in load_file(file).items()
        }
        file.unlink()
        torch.save(state, tmp_path / "pytorch_model.bin")
    if kind == "on disk":
        options["device_map"] = ON_DISK
    for cls in (AUTO, transformers.AutoModel):
        with refused("holds quantized weights, but its config names no quantization", "_scale"):
            lazyload.from_pretrained(cls, tmp_path, **options)


def test_a_model_that_has_the_scales_takes_quantized_weights(llama, tmp_path, compare):
    class Quantized(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for name, layer in self.named_modules():
                if name.endswith("_proj"):
                    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), False)
                    layer.register_buffer("weight_scale", torch.empty(layer.out_features))

    lazyload.convert(llama, tmp_path / "model.safetensors", quantize="int8")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    compare(Quantized, tmp_path)


def test_an_adapter_brings_its_base_model(llama, tmp_path, compare):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AUTO.from_pretrained(llama), config).save_pretrained(tmp_path)
    actual, _ = compare(AUTO, tmp_path)
    assert any("lora_B" in name for name in actual.state_dict())


def test_offloading_to_disk_is_right_with_one_warning(llama, tmp_path, caplog):
    model = lazyload.from_pretrained(AUTO, llama, device_map=ON_DISK, offload_folder=tmp_path)
    tokens = torch.arange(8)[None]
    assert torch.equal(model(tokens).logits, AUTO.from_pretrained(llama)(tokens).logits)
    assert caplog.text.count("can't stream with offloading to disk") == 1


def split_over_ranks(rank, folders):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    for folder in folders:
        options = {"tp_plan": "auto", "dtype": torch.float16}
        models = (
            lazyload.from_pretrained(AUTO, folder, **options),
            AUTO.from_pretrained(folder, **options),
        )
        states = [
            {name: getattr(t, "_local_tensor", t) for name, t in model.state_dict().items()}
            for model in models
        ]
        assert {type(tensor) for tensor in states[0].values()} == {torch.Tensor}
        assert states[0]["model.layers.0.self_attn.q_proj.weight"].shape == (32, 64)
        assert_same(*states)
    torch.distributed.barrier()  # rank 0 takes the store with it


def test_tensor_parallelism(llama, tmp_path):
    save_tiny("MixtralForCausalLM", tmp_path)
    outcomes = run_ranks(split_over_ranks, [llama, tmp_path], size=2)
    assert [outcome.error for outcome in outcomes] == ["", ""]


def patched_functions():
    utils = transformers.modeling_utils
    return utils.load_state_dict, vars(utils.PreTrainedModel)["_load_pretrained_model"]


def test_nothing_stays_patched_after_calls_that_overlap_or_fail(llama, tmp_path):
    before, state = patched_functions(), load_file(llama / "model.safetensors")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    torch.save(state, tmp_path / "pytorch_model.bin")
    flip_byte_of(tmp_path / "pytorch_model.bin", state["model.norm.weight"])

    class Meanwhile(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            with ThreadPoolExecutor() as pool:  # transformers' own loader checks no CRC
                pool.submit(AUTO.from_pretrained, tmp_path).result()
                pool.submit(lazyload.from_pretrained, AUTO, llama).result()

    with refused("model.norm.weight.* fails its CRC"):
        lazyload.from_pretrained(Meanwhile, tmp_path)
    assert patched_functions() == before


def test_what_cannot_be_served_is_named(llama, monkeypatch):
    with refused("a class of transformers or diffusers", "load_into"):
        lazyload.from_pretrained(torch.nn.Linear, llama)
    lazyload.from_pretrained(AUTO, llama, verify=False, io="pread", buffer_size="1MiB")
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with refused("transformers from 4.57 .* to before 6, and this is 4.56.2"):
        lazyload.from_pretrained(AUTO, llama)


@pytest.mark.parametrize(
    "name",
    [
        "PreTrainedModel._load_pretrained_model",
        "PreTrainedModel._load_pretrained_model(checkpoint_files)",
        f"{OPTIONS}(hf_quantizer)",
        f"{OPTIONS}(device_map)",
        "load_state_dict",
        "load_state_dict(map_location)",
        "is_deepspeed_zero3_enabled",
    ],
)
def test_a_renamed_private_api_is_an_error_that_names_it(llama, name):
    with renamed("transformers.modeling_utils", name) as message, refused(message, "pip install"):
        lazyload.from_pretrained(AUTO, llama)


def test_a_folder_in_a_bucket(llama, publish, tmp_path):
    url, expected = publish(llama), AUTO.from_pretrained(llama)
    model = lazyload.from_pretrained(AUTO, url)
    assert_same_model(model, expected)
    assert (model.name_or_path, model.config.name_or_path) == (url, url)
    assert model.generation_config.top_k == 7
    model = lazyload.from_pretrained(AUTO, url, device_map=ON_DISK, offload_folder=tmp_path)
    tokens = torch.arange(8)[None]
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


@pytest.mark.slow
def test_a_bare_name_streams_from_the_hub(tmp_path):
    name, cls = "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel
    try:
        expected = cls.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded here: {error}")
    script = f"""
import lazyload, torch, transformers
model = lazyload.from_pretrained(transformers.AutoModel, {name!r})
torch.save(model.state_dict(), {str(tmp_path / "a.pt")!r})
print(model.name_or_path)"""
    assert python("-c", script, HF_HUB_CACHE=tmp_path / "hub").stdout == f"{name}\n"
    assert_same(torch.load(tmp_path / "a.pt"), expected.state_dict())
    assert not list((tmp_path / "hub").rglob("*.safetensors"))
