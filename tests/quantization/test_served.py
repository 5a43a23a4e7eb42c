"""transformers opens quantized folders, and they compute what the rounded weights do."""

import json

import pytest
import torch
from compressed import SCHEMES, package_quantized
from safetensors.torch import load_file
from served import assert_close_logits, open_quantized, save_wide, transformers
from support import assert_same, published_model

import lazyload

MODELS = {
    "tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "layers that are left": ("Qwen2ForCausalLM", {"intermediate_size": 192}),
    "experts": ("MixtralForCausalLM", {}),
    "vision": ("LlavaForConditionalGeneration", {}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MODELS)
def test_transformers_opens_it(tmp_path, caplog, name, scheme):
    class_name, changes = MODELS[name]
    cls = save_wide(class_name, tmp_path / "model", changes)
    if (name, scheme) == ("experts", "fp8-block"):  # it multiplies them by their scales as they are
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            open_quantized(cls, tmp_path / "model", scheme)
        assert "can't open most models' experts in fp8-block" in caplog.text
        return
    model, rounded = open_quantized(cls, tmp_path / "model", scheme)
    assert sum(hasattr(module, "weight_scale") for module in model.modules()) >= 8
    assert_close_logits(model, rounded, scheme)


@pytest.mark.parametrize(
    "class_name", ["MixtralForCausalLM", "PhimoeForCausalLM", "Qwen2MoeForCausalLM"]
)
def test_fused_experts_come_out_as_single_ones_do(tmp_path, class_name):
    results = []
    for is_single in (True, False):
        source = tmp_path / str(is_single)
        save_wide(class_name, source, save_original_format=is_single)
        assert (
            any(".experts.0." in name for name in load_file(source / "model.safetensors"))
            == is_single
        )
        results += lazyload.convert(source, f"{source}-out", quantize="w4a16")
    assert_same(*map(load_file, results))


def test_llama_4s_transposed_experts(tmp_path):
    cls = save_wide("Llama4ForCausalLM", tmp_path / "model")
    block = "model.layers.1.feed_forward.experts"
    source = load_file(tmp_path / "model" / "model.safetensors")
    gate, up = source[f"{block}.gate_up_proj"][3].chunk(2, dim=1)
    weights = {"gate_proj": gate, "up_proj": up, "down_proj": source[f"{block}.down_proj"][3]}
    model, plain = open_quantized(cls, tmp_path / "model", "w8a16")
    for name, weight in weights.items():
        own = model.get_submodule(f"{block}.3.{name}").state_dict()
        assert_same(own, package_quantized(weight.t(), "w8a16"))
    assert_close_logits(model, plain, None)


def test_a_training_checkpoint_and_an_adapter_in_one_pass(tmp_path):
    peft = pytest.importorskip("peft")
    base, lora = tmp_path / "base", tmp_path / "lora"
    cls = save_wide("MixtralForCausalLM", base)
    model = cls.from_pretrained(base)
    torch.save(model.state_dict(), tmp_path / "trained.pt")
    settings = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(lora)
    lazyload.convert(base, tmp_path / "merged", adapter=lora)
    open_quantized(cls, tmp_path / "merged", "w4a16")
    options = {"config": base, "adapter": lora, "quantize": "w4a16"}
    (path,) = lazyload.convert(tmp_path / "trained.pt", tmp_path / "served", **options)
    assert_same(load_file(path), load_file(tmp_path / "merged-w4a16" / path.name))
    configs = [tmp_path / name / "config.json" for name in ("served", "merged-w4a16")]
    assert json.loads(configs[0].read_text()) == json.loads(configs[1].read_text())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_published_model(tmp_path, scheme):
    source, files = tmp_path / "model", ("tokenizer.json", "tokenizer_config.json")
    source.symlink_to(published_model("HuggingFaceTB/SmolLM2-135M-Instruct", *files))
    model, _ = open_quantized(transformers.LlamaForCausalLM, source, scheme)
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{source}-{scheme}")
    # Without the first sentence "the" is nearly as likely, and rounding would decide.
    text = "The capital of Germany is Berlin. The capital of France is"
    prompt = tokenizer(text, return_tensors="pt")
    assert "Paris" in tokenizer.decode(
        model.generate(**prompt, max_new_tokens=4, do_sample=False)[0]
    )
