"""Any of transformers' architectures, shrunk, with random weights."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same

IS_VERSION_4 = transformers.__version__.startswith("4.")
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "out_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "max_position_embeddings": 128,
}
MLA = {"num_key_value_heads": 4, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
QUICK = {
    "LlamaForCausalLM": {},
    "BertForMaskedLM": {},
    "T5ForConditionalGeneration": {},
    "MixtralForCausalLM": {},
    "LlavaForConditionalGeneration": {},
    "Wav2Vec2ForCTC": {},
    "MambaForCausalLM": {},
}
PLAIN = """
MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM Gemma2ForCausalLM Phi3ForCausalLM
GPT2LMHeadModel GPTNeoXForCausalLM BloomForCausalLM OPTForCausalLM FalconForCausalLM RobertaModel
DebertaV2Model ViTForImageClassification Dinov2Model ResNetModel BartForConditionalGeneration
MT5ForConditionalGeneration Qwen2MoeForCausalLM Qwen3MoeForCausalLM OlmoeForCausalLM
GptOssForCausalLM GraniteMoeForCausalLM PhimoeForCausalLM CLIPModel
Qwen2VLForConditionalGeneration Gemma3ForConditionalGeneration Qwen3VLMoeForConditionalGeneration
WhisperForConditionalGeneration HubertModel FalconMambaForCausalLM JambaForCausalLM
"""
OTHERS = {
    **{name: {} for name in PLAIN.split()},
    "DeepseekV3ForCausalLM": MLA,
    "Mamba2ForCausalLM": {"num_heads": 8, "n_groups": 2},
}
PUBLISHED = {
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "google-bert/bert-base-uncased": "AutoModel",
}


def shrunk(config_class, sizes=SMALL, **changes):
    usual = config_class()
    settings = {key: sizes[key] for key in usual.to_dict() if key in sizes}
    for key in config_class.sub_configs:
        part = getattr(usual, key)
        if isinstance(part, transformers.PretrainedConfig):
            settings[key] = shrunk(type(part), sizes).to_dict()
    return config_class(**{**settings, **changes})


def save_tiny(class_name, folder, dtype=torch.float32, max_shard_size="200KB", seed=0, **changes):
    cls = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = cls(shrunk(cls.config_class, **changes))
    with torch.no_grad():
        for parameter in model.parameters():  # no two biases or norms may be alike
            parameter.add_(torch.randn_like(parameter) / 50)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return cls


def quantize_to_fp8(folder):
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if name.endswith("proj.weight") or ".experts." in name]:
        state[name] = state[name].to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.rand([size // 32 for size in state[name].shape])
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_vocabulary(folder):
    folder.mkdir(parents=True)
    (folder / "vocab.json").write_text('{"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}')
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder


def save_tiny_pipeline(folder):
    import diffusers

    small = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**small),
        text_encoder=transformers.CLIPTextModel(shrunk(transformers.CLIPTextConfig)),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(
            write_vocabulary(folder / "tokenizer")
        ),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=64, **small, **blocks),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def assert_same_model(actual, expected):
    def tensors(model):
        options = {"remove_duplicate": False}
        return {**dict(model.named_parameters(**options)), **dict(model.named_buffers(**options))}

    def traits(model):
        first = {}
        return {
            name: (type(t), t.requires_grad, t.device, first.setdefault(id(t), name))
            for name, t in tensors(model).items()
        }

    assert (type(actual), actual.training) == (type(expected), expected.training)
    assert traits(actual) == traits(expected)
    assert_same(tensors(actual), tensors(expected))
    held = [value for module in actual.modules() for value in vars(module).values()]
    assert "LazyTensor" not in {type(value).__name__ for value in held}
