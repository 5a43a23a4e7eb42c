"""A tiny model of transformers, quantized, and opened by transformers again."""

import pytest
import torch
from compressed import package_quantized
from safetensors.torch import load_file, save_file

import lazyload

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from tiny_models import SMALL, shrunk  # noqa: E402

# Wide enough for whole groups, and for more than one.
WIDE = {
    **{
        key: 128 if size in (64, 32) else 256 if size == 96 else size for key, size in SMALL.items()
    },
    **dict.fromkeys(("head_dim", "d_kv"), 32),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "word_embed_proj_dim"), 128),
    **dict.fromkeys(("ffn_dim", "intermediate_size_mlp", "ffn_hidden_size"), 256),
    "num_key_value_heads": 4,
}


def wide_config(config_class, **changes):
    return shrunk(config_class, WIDE, **changes)


def save_wide(class_name, folder, changes=(), **options):
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    cls(wide_config(cls.config_class, **dict(changes))).bfloat16().save_pretrained(
        folder, **options
    )
    return cls


def open_quantized(cls, source, scheme):
    """Also gives the plain model whose weights the package has rounded, in the same layers."""
    out, rounded = (source.with_name(f"{source.name}-{end}") for end in (scheme, "rounded"))
    (path,) = lazyload.convert(source, out, quantize=scheme, force=True)
    model, report = cls.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    (plain,) = lazyload.convert(source, rounded, force=True)
    tensors, written = load_file(plain), load_file(path)
    for name in [name for name in tensors if f"{name}_scale" in written]:
        tensors[name] = package_quantized(tensors[name], scheme, decompress=True)
    save_file(tensors, plain.with_name("new"), {"format": "pt"})
    plain.with_name("new").replace(plain)
    return model, cls.from_pretrained(rounded)


@torch.no_grad()
def logits(model):
    ids = torch.arange(3, 19)[None]
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits.float()


def assert_close_logits(model, rounded, scheme):
    """The fp8 schemes round the activations too. For the others, the logits are equal."""
    ours, theirs = logits(model), logits(rounded)
    assert (ours - theirs).norm() <= (0 if scheme in ("w8a16", "w4a16") else 0.1) * theirs.norm()
