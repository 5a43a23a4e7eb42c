"""The recipes of docs/edit.md, as they stand there."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, assert_same, code_blocks, needs_lazy_tensors, random, refused, save
from torch.nn import functional

import lazyload
from lazyload.lazy.expressions import expression_of

pytestmark = needs_lazy_tensors
DIM, HEADS, SHARED_HEADS, HIDDEN, VOCABULARY, LAYERS = 32, 4, 2, 48, 20, 2


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checkpoint(seed):
    return {
        "body.weight": random(1100, 1000, dtype=torch.bfloat16, seed=seed),
        "body.turned": random(6, 5, dtype=torch.float32, seed=seed).t(),
        "body.steps": torch.tensor(seed),
        "body.empty": torch.empty(0, 3),
        "head.weight": random(7, 3, seed=seed),
    }


def test_the_average_is_that_of_eager_torch():
    a, b = checkpoint(1), checkpoint(2)
    save(a, "a.pt"), save(b, "b.pt")
    exec(code_blocks("docs/edit.md", "python")[0], {})
    assert_same(load_file("average.safetensors"), {k: (a[k] + b[k]) / 2 for k in a})


@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.parametrize("call", [lazyload.load, lazyload.lazy_state_dict])
def test_the_variations_stay_lazy_and_may_replace_a_source(call, row):
    formula = re.findall(r"^\| .*? \| `(.*)` \|$", (ROOT / "docs/edit.md").read_text(), re.M)[row]

    def edited(*checkpoints):
        a, b, _ = checkpoints
        scope = {"a": a, "b": b, "base": a, "tuned": b, "checkpoints": checkpoints}
        source = formula if formula.startswith("{") else f"{{k: {formula} for k in a}}"
        return eval(source, scope)

    eager = [checkpoint(seed) for seed in range(3)]
    lazy = edited(*(call(save(own, f"{n}.pt")) for n, own in enumerate(eager)))
    assert all(expression_of(own) for own in lazy.values() if own.numel() > 1)
    for path in ("0.pt", "again.pt"):
        lazyload.save(lazy, path)
        assert_same(torch.load(path), edited(*eager))


def test_a_last_cast_that_overflows_stops_the_save(tmp_path):
    weight = lazyload.load(save({"w": torch.full((4, 4), 4e4)}, "a.pt"))["w"]
    with refused("'doubled' would overflow float16"):
        lazyload.save({"doubled": (weight * 2).half()}, "b.pt")
    assert not (tmp_path / "b.pt").exists()


def test_a_quantized_average_is_that_of_the_eager_average():
    a, b = ({"layers.0.attention.dense.weight": random(8, 128, seed=n)} for n in range(2))
    lazy = lazyload.load(save(a, "a.pt")), lazyload.load(save(b, "b.pt"))
    for name, (x, y) in {"eager": (a, b), "lazy": lazy}.items():
        lazyload.save({k: (x[k] + y[k]) / 2 for k in x}, f"{name}.safetensors", quantize="int8")
    assert_same(load_file("lazy.safetensors"), load_file("eager.safetensors"))


def write_llama(folder):
    """As Llama 2 was published, in two files. Gives the whole weights."""
    shared = DIM // HEADS * SHARED_HEADS
    layer = {  # a shape, and the axis that is split
        "attention.wq": ((DIM, DIM), 0),
        "attention.wk": ((shared, DIM), 0),
        "attention.wv": ((shared, DIM), 0),
        "attention.wo": ((DIM, DIM), 1),
        "feed_forward.w1": ((HIDDEN, DIM), 0),
        "feed_forward.w2": ((DIM, HIDDEN), 1),
        "feed_forward.w3": ((HIDDEN, DIM), 0),
        "attention_norm": ((DIM,), None),
        "ffn_norm": ((DIM,), None),
    }
    table = {f"layers.{n}.{name}": own for n in range(LAYERS) for name, own in layer.items()}
    table.update(tok_embeddings=((VOCABULARY, DIM), 1), output=((VOCABULARY, DIM), 0))
    table.update(norm=((DIM,), None))
    whole = {
        name: random(*shape, dtype=torch.float32, seed=seed) / (3 if len(shape) == 2 else 1)
        for seed, (name, (shape, _)) in enumerate(table.items())
    }
    folder.mkdir()
    for rank in range(2):
        shard = {
            f"{name}.weight": (
                whole[name] if at is None else whole[name].chunk(2, at)[rank].clone()
            )
            for name, (_, at) in table.items()
        }
        save({**shard, "rope.freqs": torch.ones(4)}, folder / f"consolidated.0{rank}.pth")
    params = {"dim": DIM, "n_heads": HEADS, "n_kv_heads": SHARED_HEADS, "n_layers": LAYERS}
    (folder / "params.json").write_text(json.dumps(params))
    return whole


def logits_of(weights, tokens):
    """Llama's forward pass on Meta's weights, in which neighbouring rows are one complex number."""
    size = DIM // HEADS
    angles = torch.outer(torch.arange(len(tokens)), 1e4 ** -(torch.arange(0, size, 2) / size))

    def linear(x, name):
        return x @ weights[name].T

    def normed(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weights[name]

    def heads(x, name):
        own = linear(x, name).unflatten(1, (-1, size)).transpose(0, 1)
        return own.repeat_interleave(HEADS // len(own), 0)

    def rotated(x):
        pairs = torch.view_as_complex(x.unflatten(2, (-1, 2)))
        return torch.view_as_real(pairs * (1j * angles).exp()).flatten(2)

    x = weights["tok_embeddings"][tokens]
    for at in (f"layers.{n}." for n in range(LAYERS)):
        h = normed(x, at + "attention_norm")
        q, k, v = (heads(h, f"{at}attention.w{kind}") for kind in "qkv")
        h = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + linear(h.transpose(0, 1).flatten(1), at + "attention.wo")
        h = normed(x, at + "ffn_norm")
        h = functional.silu(linear(h, at + "feed_forward.w1")) * linear(h, at + "feed_forward.w3")
        x = x + linear(h, at + "feed_forward.w2")
    return linear(normed(x, "norm"), "output")


def test_transformers_gives_the_logits_of_metas_llama(tmp_path):
    transformers = pytest.importorskip("transformers")
    weights, tokens, scope = write_llama(tmp_path / "llama"), torch.tensor([3, 1, 4, 15, 9, 2]), {}
    exec(code_blocks("docs/edit.md", "python")[1], scope)
    assert all(map(expression_of, scope["weights"].values()))
    transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=DIM,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=SHARED_HEADS,
    ).save_pretrained("llama-hf")
    model = transformers.LlamaForCausalLM.from_pretrained("llama-hf")
    assert model.state_dict().keys() == scope["weights"].keys()
    found = model(tokens[None]).logits[0]
    torch.testing.assert_close(found, logits_of(weights, tokens), atol=1e-3, rtol=1e-3)
