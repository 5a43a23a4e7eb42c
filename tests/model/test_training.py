"""What happens after the load. The answer is from_pretrained's model, sharded and trained."""

import contextlib
import itertools
import logging

import pytest
import torch
from ranks import run_ranks
from support import needs_lazy_tensors, refused

import lazyload

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = needs_lazy_tensors

BUILDS = {
    "host": contextlib.nullcontext,
    "meta": lambda: torch.device("meta"),
    "accelerate": accelerate.init_empty_weights,
}
# The steps between building a model and loading it.
RECIPES = [
    "host: shard",
    "host: untie shard tie",
    "meta: shard",
    "meta: shard empty",
    "meta: empty shard",
    "meta: empty tie shard",
    "meta: checkpoint shard",
    "accelerate: shard",
    "accelerate: tie shard",
    "accelerate: shard tie",
    "accelerate: shard empty",
    "accelerate: apart shard",
    "accelerate: hook shard",
]


def save_llama(folder, vocabulary, is_tied, has_own_head=False):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=8,
        intermediate_size=13,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    if has_own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(vocabulary, 8) / 10)
    model.save_pretrained(folder)
    return folder


def shard(model):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def build(folder, recipe):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    how, _, steps = recipe.partition(":")
    config = transformers.AutoConfig.from_pretrained(folder)
    with BUILDS[how]():
        model = transformers.AutoModelForCausalLM.from_config(config)
    head, layers = model.lm_head, model.model.layers
    actions = {
        "shard": lambda: shard(model),
        "apart": lambda: (fully_shard(model.model.embed_tokens), fully_shard(head)),
        "tie": model.tie_weights,
        "untie": lambda: setattr(head, "weight", torch.nn.Parameter(head.weight.clone())),
        "empty": lambda: model.to_empty(device="cpu"),
        "checkpoint": lambda: layers.add_module("0", checkpoint_wrapper(layers[0])),
        "hook": lambda: model.register_load_state_dict_pre_hook(lambda *_: None),
    }
    for step in steps.split():
        actions[step]()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its buffers are in no file
    return model


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, rank, steps=10):
    """Every row of the embedding is used, and the ranks see different data."""
    generator, losses = torch.Generator().manual_seed(rank), []
    for _ in range(steps):
        tokens = torch.randperm(model.config.vocab_size, generator=generator)[None]
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def reference_losses(folder, rank, dtype=torch.float32):
    model = shard(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    return train(model, optimizer_for(model), rank)


def train_every_way(rank, folders):
    wrong = {}
    for folder in folders:
        expected = reference_losses(folder, rank)
        for recipe in RECIPES:
            model = build(folder, recipe)
            optimizer = optimizer_for(model)
            lazyload.load_into(model, folder)
            losses = train(model, optimizer, rank)
            if losses != pytest.approx(expected, rel=1e-5):
                wrong[folder.name, recipe] = losses[-1], expected[-1]
    return wrong


def test_ten_steps_give_the_losses_of_from_pretrained(tmp_path):
    folders = [
        save_llama(tmp_path / f"{rows} rows, tied {is_tied}", rows, is_tied)
        for rows, is_tied in itertools.product((32, 33), (True, False))
    ]
    outcomes = run_ranks(train_every_way, folders, size=2, seconds=600)
    assert [(outcome.error, outcome.value) for outcome in outcomes] == [("", {})] * 2
    assert "would untie them" in outcomes[0].log


def refuse_or_follow(rank, tied, with_own_head):
    logging.getLogger("transformers").setLevel(logging.ERROR)
    expected = reference_losses(tied, rank)

    model = build(tied, "host: shard")
    lazyload.load_into(model, tied)
    with refused("unchanged", "FSDP2 has sharded them as one", "tie_word_embeddings=False"):
        lazyload.load_into(model, with_own_head)
    with torch.no_grad():
        model(torch.arange(8)[None])  # the root stays gathered
    for part, rename in ((model, None), (model.model, {r"^model\.": ""})):
        with refused("unchanged", "first forward pass"):
            lazyload.load_into(part, tied, dtype=torch.float64, rename=rename)
    assert train(model, optimizer_for(model), rank) == expected
    lazyload.load_into(model, tied, dtype=torch.float32)
    assert train(model, optimizer_for(model), rank) == expected

    for folder, recipe, dtype in [
        (with_own_head, "accelerate: shard", torch.float32),  # it was never tied
        (tied, "host: shard", torch.float64),
        (tied, "accelerate: shard", torch.float64),
    ]:
        model, seen = build(folder, recipe), []
        optimizer = optimizer_for(model)
        model.model.norm.weight.register_post_accumulate_grad_hook(seen.append)
        lazyload.load_into(model, folder, dtype=dtype)
        losses = train(model, optimizer, rank)
        assert losses == pytest.approx(reference_losses(folder, rank, dtype), rel=1e-5), recipe
        assert len(seen) == len(losses)

    model = torch.nn.parallel.DistributedDataParallel(build(tied, "host:"))
    for folder, dtype in ((tied, torch.float64), (with_own_head, None)):
        with refused("unchanged", "before wrapping the model"):
            lazyload.load_into(model, folder, dtype=dtype, rename={"^": "module."})
    lazyload.load_into(model, tied, rename={"^": "module."})
    model.config = model.module.config
    assert train(model, optimizer_for(model), rank) == pytest.approx(expected, rel=1e-5)


def test_a_new_dtype_or_head_is_followed_or_else_refused_with_the_model_unchanged(tmp_path):
    folders = [save_llama(tmp_path / str(n), 33, True, has_own_head=n) for n in (False, True)]
    outcomes = run_ranks(refuse_or_follow, *folders, size=2, seconds=600)
    assert [outcome.error for outcome in outcomes] == ["", ""]


@pytest.mark.parametrize("is_tied", [True, False])
def test_without_sharding_too(tmp_path, is_tied):
    folder = save_llama(tmp_path, 33, is_tied)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = train(expected, optimizer_for(expected), 0)
    for recipe in ("host:", "meta:", "meta: empty", "accelerate:", "accelerate: hook"):
        model = build(folder, recipe)
        optimizer = optimizer_for(model)
        lazyload.load_into(model, folder, device="cpu")
        assert train(model, optimizer, 0) == expected, recipe
