"""With transformers itself as the reference."""

import contextlib

import pytest
import torch
from support import assert_same, load, published_model

import lazyload

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_on_meta(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its buffers are in no file
    return model.eval()


def logits(model):
    with torch.no_grad():
        return torch.as_tensor(model(torch.arange(100, 116)[None]).logits)


def from_pretrained(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@pytest.fixture(params=["tied", "untied"])
def folder(tmp_path, request):
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=request.param == "tied",
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "in", max_shard_size="30KB")
    return tmp_path / "in"


def test_a_meta_model_gives_the_same_logits(folder):
    model = build_on_meta(folder, torch.float32)
    lazyload.load_into(model, folder, device="cpu")
    assert torch.equal(logits(model), logits(from_pretrained(folder)))


def test_a_model_from_init_empty_weights_gives_the_same_logits(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config)
    lazyload.load_into(model, folder, device="cpu")
    assert torch.equal(logits(model.eval()), logits(from_pretrained(folder)))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == config.tie_word_embeddings


@pytest.mark.parametrize("max_shard_size", [None, "10KB"])
def test_transformers_opens_a_model_that_was_split_merged_and_cast(folder, max_shard_size):
    halves, out = folder.with_name("halves"), folder.with_name("out")
    lazyload.convert(folder, halves, world_size=2)
    lazyload.convert(halves, out, world_size=1, dtype="bfloat16", max_shard_size=max_shard_size)
    expected = logits(from_pretrained(folder, torch.bfloat16))
    assert torch.equal(logits(from_pretrained(out, "auto")), expected)


@pytest.mark.slow
def test_a_published_model_gives_the_same_logits():
    folder = published_model(MODEL)
    model = build_on_meta(folder, torch.bfloat16)
    lazyload.load_into(model, folder, device="cpu")
    assert torch.equal(logits(model), logits(from_pretrained(folder, torch.bfloat16)))


def test_transformers_refuses_a_folder_that_was_quantized(folder):
    out, again = folder.with_name("out"), folder.with_name("again")
    lazyload.convert(folder, out, quantize="int8")
    (out / "config.json").write_bytes((folder / "config.json").read_bytes())  # with no mark
    lazyload.convert(out, again)
    lazyload.convert(folder, out, quantize="int8", force=True)
    for path in (out, again):
        with pytest.raises(ValueError, match="quant_method"):
            from_pretrained(path)
        assert_same(load(path), load(folder, quantize="int8"))


@pytest.mark.parametrize("build", [contextlib.nullcontext, accelerate.init_empty_weights])
@pytest.mark.parametrize("published", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_t5_with_a_head_of_its_own_gives_transformers_logits(tmp_path, build, published):
    cls, folder = transformers.T5ForConditionalGeneration, tmp_path
    if published:
        folder = published_model("google/flan-t5-small")
    else:
        config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=1)
        saved = cls(config)
        saved.lm_head.weight = torch.nn.Parameter(torch.randn(64, 16))
        saved.save_pretrained(folder)
    with build():
        model = cls(transformers.AutoConfig.from_pretrained(folder))
    lazyload.load_into(model, folder, device="cpu")
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.arange(1, 9)[None])
    assert torch.equal(model.eval()(**inputs).logits, cls.from_pretrained(folder)(**inputs).logits)
    assert model.encoder.embed_tokens.weight is model.shared.weight
    assert model.lm_head.weight is not model.shared.weight
