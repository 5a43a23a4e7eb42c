"""The ways in which a merge gives wrong weights silently, at other sizes than the samples'."""

import json
import pickle
import tarfile
from argparse import Namespace
from contextlib import nullcontext

import pytest
import torch
import yaml
from ranks import run_ranks
from safetensors.torch import save_file
from support import assert_same, cut, load, random, refused, save, save_shards, shard_path

import lazyload
from lazyload import Replicate, Split

HIDDEN = 24
ROWS, COLUMNS, GLU, WHOLE = (0, (1,)), (1, (1,)), (0, (1, 1)), None


class Model:
    """Random tensors, and how a framework cuts each: (axis, parts), or WHOLE."""

    def __init__(self, table):
        self.cuts = {name: how for name, (_, how) in table.items()}
        self.whole = {name: random(*shape) for name, (shape, _) in table.items()}

    def share(self, name, rank, degree):
        tensor, how = self.whole[name], self.cuts[name]
        return cut(tensor, rank, degree, *how) if how else tensor

    def rank(self, rank, degree):
        return {name: self.share(name, rank, degree) for name in self.whole}

    def check(self, path, *degrees, **options):
        for degree in degrees:
            for rank in range(degree):
                assert_same(load(path, rank, world_size=degree, **options), self.rank(rank, degree))


def block(prefix, attention, qkv_rows, qkv, up_rows=48, up=ROWS, inner=48, width=HIDDEN):
    return {
        f"{prefix}.input_layernorm.weight": ((HIDDEN,), WHOLE),
        f"{prefix}.{attention}.query_key_value.weight": ((qkv_rows, HIDDEN), qkv),
        f"{prefix}.{attention}.query_key_value.bias": ((qkv_rows,), qkv),
        f"{prefix}.{attention}.dense.weight": ((HIDDEN, width), COLUMNS),
        f"{prefix}.{attention}.dense.bias": ((HIDDEN,), WHOLE),
        f"{prefix}.mlp.dense_h_to_4h.weight": ((up_rows, HIDDEN), up),
        f"{prefix}.mlp.dense_4h_to_h.weight": ((HIDDEN, inner), COLUMNS),
    }


def llama(root, degree, embedding_axis, kv_heads=12):
    model = Model(
        {
            "tok_embeddings.weight": ((36, HIDDEN), (embedding_axis, (1,))),
            "layers.0.attention.wq.weight": ((HIDDEN, HIDDEN), ROWS),
            "layers.0.attention.wk.weight": ((2 * kv_heads, HIDDEN), ROWS),
            "layers.0.attention.wo.weight": ((HIDDEN, HIDDEN), COLUMNS),
            "layers.0.feed_forward.w2.weight": ((HIDDEN, 60), COLUMNS),
            "norm.weight": ((HIDDEN,), WHOLE),
        }
    )
    name = "layers.0.attention.wk.weight"
    for rank in range(degree):
        share = min(degree, kv_heads)
        keys = cut(model.whole[name], rank * share // degree, share)
        shard = {n: keys if n == name else model.share(n, rank, degree) for n in model.whole}
        save(shard, root / f"consolidated.{rank:02d}.pth")
    (root / "params.json").write_text(json.dumps({"n_heads": 12, "n_kv_heads": kv_heads}))
    return model


@pytest.mark.parametrize("axis", [0, 1])
def test_llamas_embedding_axis_comes_from_the_shards(tmp_path, axis):
    llama(tmp_path, 12, axis).check(tmp_path, 1, 4, 12)


def test_one_llama_file_does_not_tell_the_embedding_axis(tmp_path):
    model = llama(tmp_path, 1, 0)
    with refused("no rule for tok_embeddings.weight", "Llama 3"):
        load(tmp_path, 0, world_size=2)
    model.check(tmp_path, 1, 2, rules={"tok_embeddings.weight": Split(0)})


def test_llamas_repeated_kv_heads_are_kept_once(tmp_path):
    model, name = llama(tmp_path, 6, 0, kv_heads=2), "layers.0.attention.wk.weight"
    model.check(tmp_path, 1, 2)
    assert torch.equal(load(tmp_path, 2, world_size=4)[name], model.whole[name][2:])
    with refused("2 attention heads"):
        load(tmp_path, 0, world_size=3)


def test_llamas_lost_last_shard(tmp_path):
    llama(tmp_path, 4, 1)
    (tmp_path / "consolidated.03.pth").unlink()
    with refused("missing consolidated.03.pth"):
        load(tmp_path, 0)


def test_llamas_kv_heads_must_match_the_shapes(tmp_path):
    llama(tmp_path, 2, 0, kv_heads=2)
    (tmp_path / "params.json").write_text('{"n_heads": 12}')
    with refused("heads in params.json do not match"):
        load(tmp_path, 0, world_size=4)


def hugging_face(root):
    model = Model(
        {
            "model.embed_tokens.weight": ((36, HIDDEN), ROWS),
            "model.layers.0.self_attn.q_proj.weight": ((48, HIDDEN), ROWS),
            "model.layers.0.self_attn.k_proj.weight": ((16, HIDDEN), ROWS),
            "model.layers.0.self_attn.k_proj.bias": ((16,), ROWS),
            "model.layers.0.self_attn.o_proj.weight": ((HIDDEN, 48), COLUMNS),
            "model.layers.0.self_attn.o_proj.bias": ((HIDDEN,), WHOLE),
        }
    )
    files = {name: f"model-{n + 1:05d}-of-00006.safetensors" for n, name in enumerate(model.whole)}
    for name, file in files.items():
        save_file({name: model.whole[name]}, root / file)
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (root / "config.json").write_text('{"num_attention_heads": 6, "num_key_value_heads": 2}')
    return model


def test_a_cut_that_divides_evenly_may_not_pass_through_a_head(tmp_path):
    hugging_face(tmp_path).check(tmp_path, 1, 2)
    with refused("6 attention heads .* among 4 ranks"):
        load(tmp_path, 0, world_size=4)


@pytest.mark.parametrize("config", [{}, {"head_dim": 8}])
def test_each_layers_own_heads_stay_whole(tmp_path, config):
    table = {}
    for layer, (query, key) in enumerate([(32, 32), (64, 32)]):  # 4 key heads of 8, and 2 of 16
        table[f"layers.{layer}.self_attn.q_proj.weight"] = (query, HIDDEN), ROWS
        table[f"layers.{layer}.self_attn.k_proj.weight"] = (key, HIDDEN), ROWS
        table[f"layers.{layer}.self_attn.k_norm.weight"] = (query // 4,), WHOLE
    model = Model(table)
    save_file(model.whole, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 4, **config}))
    model.check(tmp_path, 2)
    with refused("'layers.1.self_attn.k_proj.weight' has 2 attention heads"):
        load(tmp_path, 0, world_size=4)


def test_the_index_is_followed_past_stale_files(tmp_path):
    model = hugging_face(tmp_path)
    save_file({"stale": random(1)}, tmp_path / "model-00001-of-00001.safetensors")
    model.check(tmp_path, 1)
    (tmp_path / "model.safetensors.index.json").unlink()
    with refused("several checkpoints"):
        load(tmp_path)
    (tmp_path / "model-00001-of-00001.safetensors").unlink()
    model.check(tmp_path, 1)
    (tmp_path / "model-00006-of-00006.safetensors").unlink()
    with refused("missing model-00006-of-00006"):
        load(tmp_path)


def test_an_index_cannot_lead_outside_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../w"}}')
    with refused("outside its folder"):
        load(tmp_path)


def megatron(root, degree, stages, version=3.0, chunks=1, **args):
    """`stages` has each stage's number of layers in one chunk."""
    qkv, table = ROWS if version else (0, (1, 1, 1)), {}
    up = (96, GLU) if args.get("swiglu") else (48, ROWS)
    for layer in range(sum(stages) * chunks):
        table.update(block(f"encoder.layers.{layer}", "self_attention", 72, qkv, *up))
        table[f"encoder.layers.{layer}.self_attention.linear_qkv.layer_norm_weight"] = (24,), WHOLE
    model = Model(table)
    sizes = {"tensor_model_parallel_size": degree, "pipeline_model_parallel_size": len(stages)}
    for rank in range(degree):
        for stage, count in enumerate(stages):
            payload = {"args": Namespace(num_attention_heads=12, **sizes, **args)}
            payload.update({"checkpoint_version": version} if version else {})
            for chunk in range(chunks):
                first = chunk * sum(stages) + sum(stages[:stage])
                payload["model" if chunks == 1 else f"model{chunk}"] = {
                    name.replace(f".{first + local}.", f".{local}."): tensor
                    for local in range(count)
                    for name, tensor in model.rank(rank, degree).items()
                    if f".{first + local}." in name
                }
            folder = f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if len(stages) > 1 else "")
            save(payload, root / "iter_0000100" / folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("100\n")
    return model


@pytest.mark.parametrize("version", [None, 3.0])
@pytest.mark.parametrize("swiglu", [False, True])
def test_megatrons_qkv_order_and_glu_come_from_its_metadata(tmp_path, version, swiglu):
    megatron(tmp_path, 12, [1], version, swiglu=swiglu).check(tmp_path, 1, 3)


@pytest.mark.parametrize(("stages", "chunks"), [([11, 1, 2], 1), ([2, 2], 3)])
def test_uneven_and_interleaved_stages_get_global_numbers(tmp_path, stages, chunks):
    megatron(tmp_path, 2, stages, chunks=chunks).check(tmp_path, 1, 2)


def test_megatrons_query_groups_are_not_cut(tmp_path):
    megatron(tmp_path, 2, [1], group_query_attention=True, num_query_groups=2).check(tmp_path, 1)
    with refused("2 attention heads"):
        load(tmp_path, 0, world_size=4)


@pytest.mark.parametrize("order", [1, -1])
def test_two_towers_are_each_cut_their_own_way(tmp_path, order):
    towers = [
        block("vision_model.layers.0", "self_attention", 72, ROWS),
        block("language_model.layers.0", "self_attention", 40, ROWS, 96, GLU),
    ]
    model = Model({name: how for tower in towers[::order] for name, how in tower.items()})
    args = Namespace(
        num_attention_heads=12, group_query_attention=True, num_query_groups=4, swiglu=True
    )
    for rank in range(2):
        payload = {"model": model.rank(rank, 2), "args": args, "checkpoint_version": 3.0}
        save(payload, tmp_path / f"mp_rank_{rank:02d}" / "model_optim_rng.pt")
    model.check(tmp_path, 1)
    with refused("'vision_model.*query_key_value.weight' has 2 attention heads"):
        load(tmp_path, 0, world_size=4)


def test_a_forks_grouped_queries_are_not_cut_as_plain_heads(tmp_path):
    model = Model(block("encoder.layers.0", "self_attention", 32, ROWS))
    args = Namespace(num_attention_heads=12, num_key_value_heads=2)
    payload = {"model": model.whole, "args": args, "checkpoint_version": 3.0}
    save(payload, tmp_path / "mp_rank_00" / "model_optim_rng.pt")
    with refused("query_key_value is grouped"):
        load(tmp_path, 0, world_size=4)


@pytest.mark.parametrize("untied", [False, True, None])
def test_the_last_stages_head_is_dropped_only_if_known_to_be_a_copy(tmp_path, untied):
    stated = {} if untied is None else {"untie_embeddings_and_output_weights": untied}
    args = Namespace(pipeline_model_parallel_size=2, **stated)
    for stage, name in enumerate(["embedding.word_embeddings.weight", "output_layer.weight"]):
        payload = {"model": {name: random(4, 2)}, "args": args}
        save(payload, tmp_path / f"mp_rank_00_{stage:03d}" / "model_optim_rng.pt")
    assert ("output_layer.weight" in load(tmp_path)) == (untied is not False)


def test_a_lost_last_stage(tmp_path):
    megatron(tmp_path, 2, [1, 1])
    (tmp_path / "iter_0000100" / "mp_rank_01_001").rename(tmp_path / "moved")
    with refused("missing mp_rank_01_001"):
        load(tmp_path, 0)


@pytest.mark.parametrize(
    ("setting", "layer"),
    [
        ("moe_mlp_glu_interleave_size", "experts.linear_fc{}.weight0"),
        ("moe_mlp_glu_interleave_size", "experts.local_experts.0.linear_fc{}.weight"),
        ("moe_shared_expert_glu_interleave_size", "shared_experts.linear_fc{}.weight"),
        ("use_grouped_gemm_for_dense_mlp", "linear_fc{}.weight"),
    ],
)
def test_an_interleaved_glu_is_not_cut_as_two_halves(tmp_path, setting, layer):
    def interleave(gate, up):
        return torch.stack([gate.view(-1, 2, 4), up.view(-1, 2, 4)], 1).view(-1, 4)

    gate, up, down = random(8, 4), random(8, 4), random(4, 8)
    first, second = (f"decoder.layers.0.mlp.{layer.format(n)}" for n in (1, 2))
    for rank, rows in enumerate((slice(4), slice(4, 8))):
        model = {first: interleave(gate[rows], up[rows]), second: down[:, rows]}
        args = Namespace(tensor_model_parallel_size=2, **{setting: 2})
        save({"model": model, "args": args}, tmp_path / f"mp_rank_0{rank}/model_optim_rng.pt")
    assert_same(load(tmp_path, 1), model)
    with refused(setting, "linear_fc1", "axis 0 with no parts"):
        load(tmp_path, world_size=1)
    merged = load(tmp_path, world_size=1, rules={first: Split(0)})
    assert_same(merged, {first: interleave(gate, up), second: down})


def test_stacked_experts_are_not_cut_as_matrices(tmp_path):
    stack = "decoder.layers.0.mlp.experts.linear_fc{}.weight".format
    model = {stack(1): random(2, 16, 4), stack(2): random(2, 4, 8)}
    save({"model": model, "args": Namespace()}, tmp_path / "mp_rank_00/model_optim_rng.pt")
    with refused("stacked in one tensor"):
        load(tmp_path, 0, world_size=2)


def test_expert_ranks_are_not_taken_for_stages(tmp_path):
    megatron(tmp_path, 1, [1, 1], expert_model_parallel_size=2)
    with refused("expert parallelism"):
        load(tmp_path)


@pytest.mark.parametrize(("vocabulary", "how"), [(996, WHOLE), (1008, ROWS)])
def test_sat_with_grouped_queries_is_not_in_thirds(tmp_path, vocabulary, how):
    table = block("transformer.layers.0", "attention", 144, (0, (4, 1, 1)), width=96)
    model = Model({"transformer.word_embeddings.weight": ((vocabulary, HIDDEN), how), **table})
    config = {"num_attention_heads": 48, "num_multi_query_heads": 12, "vocab_size": vocabulary}
    save_shards(tmp_path, [model.rank(r, 12) for r in range(12)], config=config)
    model.check(tmp_path, 1, 4)
    for spelled in (12.0, "12", None):
        changed = {**config, "num_multi_query_heads": spelled}
        (tmp_path / "model_config.json").write_text(json.dumps(changed))
        with nullcontext() if spelled else refused("heads in model_config.json do not match"):
            model.check(tmp_path, 1)
    (tmp_path / "model_config.json").unlink()
    model.check(tmp_path, 12)
    with refused("no rule", "model_config.json"):
        load(tmp_path, world_size=1)


def test_a_config_tells_a_sat_model_from_glm_however_it_is_opened(tmp_path):
    model = Model(block("transformer.layers.0", "attention", 72, (0, (1, 1, 1)), 96, GLU))
    save_shards(tmp_path, [model.whole], config={"model_class": "Mine", "num_attention_heads": 2})
    file, rules = shard_path(tmp_path, 0), {"*.dense_h_to_4h.weight": Split(0, (1, 1))}
    (file.parent / "tokenizer.model").touch()
    for path in (tmp_path, file):
        model.check(path, 2, rules=rules)


def test_splitting_one_shard_of_several_is_not_silent(tmp_path, caplog):
    save_shards(tmp_path, [{"w": random(8)}] * 2, mp_world_size=2)
    load(shard_path(tmp_path, 1), 1, world_size=4, rules={"w": Split(0)})
    assert "is one rank of 2" in caplog.text


def test_a_step_in_a_files_name_is_no_rank(tmp_path):
    weights = {"w": random(8)}
    assert_same(load(save(weights, tmp_path / "best-model_100.pt"), 0), weights)


def test_an_engine_checkpoint_of_an_unknown_model_needs_rules(tmp_path):
    model = Model({"up.weight": ((48, HIDDEN), GLU), "norm.weight": ((HIDDEN,), WHOLE)})
    save_shards(tmp_path, [model.rank(r, 2) for r in range(2)], mp_world_size=2)
    with refused("no rule for up.weight, norm.weight"):
        load(tmp_path, world_size=1)
    model.check(tmp_path, 1, 3, rules={"up.*": Split(0, parts=(1, 1)), "*": Replicate()})


def save_pipeline(root, shards, config=None, **engine):
    folder = root / "global_step5"
    for rank, shard in enumerate(shards):
        layers = {}
        for name, tensor in shard.items():
            layers.setdefault(int(name.partition(".")[0]), {})[name.partition(".")[2]] = tensor
        for layer, tensors in layers.items():
            save(tensors, folder / f"layer_{layer:02d}-model_{rank:02d}-model_states.pt")
        save({"module": None, **engine}, folder / f"mp_rank_{rank:02d}_model_states.pt")
    if config:
        (folder / "configs").mkdir()
        (folder / "configs" / "run.yml").write_text(config)
    (root / "latest").write_text(folder.name)


def neox(root, degree, config, layers=1, output=ROWS, qkv=(72, ROWS), **engine):
    table = {"0.word_embeddings.weight": ((36, HIDDEN), ROWS)}
    for layer in range(layers):
        table.update(block(layer + 2, "attention", *qkv))
    table[f"{layers + 3}.norm.weight"] = (HIDDEN,), WHOLE
    model = Model({**table, f"{layers + 4}.final_linear.weight": ((36, HIDDEN), output)})
    args = {"num_attention_heads": 12, "model_parallel_size": degree, "num_layers": layers}
    save_pipeline(
        root, [model.rank(rank, degree) for rank in range(degree)], config, args=args, **engine
    )
    return model


@pytest.mark.parametrize("output", [ROWS, COLUMNS])
def test_neox_replicates_its_biases_by_default(tmp_path, output):
    neox(tmp_path, 12, '{ "num-layers": 1, # a comment\n}', output=output).check(tmp_path, 1, 2)


def test_neox_sums_equal_biases_under_gpt_j_residual(tmp_path):
    model, name = neox(tmp_path, 12, "gpt-j-residual: true"), "2.attention.dense.bias"
    for degree in (1, 3):
        expected = (model.whole[name].double() * 12 / degree).half()  # rounded once
        assert torch.equal(load(tmp_path, 0, world_size=degree)[name], expected)


@pytest.mark.parametrize("config", [None, "data-path: enwik8"])
def test_neox_without_its_models_config_loads_but_is_not_merged(tmp_path, config):
    neox(tmp_path, 2, config).check(tmp_path, 2)
    with refused("no rule for 2.attention.dense.bias", "gpt_j_residual"):
        load(tmp_path, world_size=1)


@pytest.mark.parametrize(("version", "warns"), [("0.12.4+02e2ebf", True), ("0.16.2", False)])
def test_neox_warns_where_the_order_of_grouped_queries_is_unknown(tmp_path, caplog, version, warns):
    config, blocks = "num_layers: 1\nnum_kv_heads: 4", (40, (0, (3, 1, 1)))
    model = neox(tmp_path, 2, config, qkv=blocks, ds_version=version)
    model.check(tmp_path, 2)
    assert not caplog.text
    model.check(tmp_path, 1)
    assert ("rules={'*.query_key_value.*': Split(0)}" in caplog.text) == warns


def test_neox_group_by_group_loads_with_the_rule_that_is_advised(tmp_path, caplog):
    model = neox(tmp_path, 2, "num_layers: 1\nnum_kv_heads: 4", qkv=(40, ROWS))
    model.check(tmp_path, 1, 4, rules={"*.query_key_value.*": Split(0)})
    assert not caplog.text


def test_neox_with_grouped_queries_holds_blocks(tmp_path):
    neox(tmp_path, 4, "num_layers: 1\nnum_kv_heads: 4", qkv=(40, (0, (3, 1, 1)))).check(
        tmp_path, 1, 2
    )


def test_a_hundred_layers_keep_their_order_and_none_may_be_lost(tmp_path):
    model = neox(tmp_path, 1, "seed: 1", layers=100)
    assert list(load(tmp_path)) == list(model.whole)
    (tmp_path / "global_step5" / "layer_100-model_00-model_states.pt").unlink()
    with refused("missing layer_100-"):
        load(tmp_path)


def test_mp_rank_files_without_their_layer_files(tmp_path):
    save_pipeline(tmp_path, [{}], rng=random(3))
    with refused("no tensors under 'module'", "layer_"):
        load(tmp_path)


def test_blooms_drifted_replicas_are_averaged(tmp_path):
    table = {"1.word_embeddings.weight": ((36, HIDDEN), ROWS), "5.weight": ((HIDDEN,), WHOLE)}
    model = Model({**table, **block(3, "self_attention", 72, ROWS)})
    shards = [model.rank(rank, 4) for rank in range(4)]
    for name in (name for name, how in model.cuts.items() if how is WHOLE):
        for shard in shards:
            shard[name] = random(HIDDEN)
        model.whole[name] = (sum(shard[name].float() for shard in shards) / 4).half()
    args = Namespace(num_attention_heads=12, tensor_model_parallel_size=4, num_layers=1)
    save_pipeline(tmp_path, shards, args=args, checkpoint_version=3.0)
    model.check(tmp_path, 1, 2)


def zero3(root, ranks):
    shapes = [{"a": (5, 7), "b": (3,)}, {"c": (4, 3, 11), "d": ()}, {"frozen": (9, 2)}]
    whole = {n: random(*s, dtype=torch.float32) for group in shapes for n, s in group.items()}

    def share(name, rank):
        flat = whole[name].reshape(-1)
        return torch.cat([flat, torch.zeros(-len(flat) % ranks)]).chunk(ranks)[rank]

    for rank in range(ranks):
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        model = {
            "module": {**dict.fromkeys(whole, torch.empty(0)), "steps": torch.tensor(3)},
            "buffer_names": ["steps"],
            "param_shapes": [{n: torch.Size(s) for n, s in group.items()} for group in shapes[:2]],
            "frozen_param_shapes": shapes[2],
            "frozen_param_fragments": {"frozen": share("frozen", rank)},
            "shared_params": {"head": "a"},
        }
        save(model, root / f"{stem}_model_states.pt")
        groups = [torch.cat([share(name, rank) for name in group]) for group in shapes[:2]]
        state = {"fp32_flat_groups": groups, "partition_count": ranks, "zero_stage": 3}
        save({"optimizer_state_dict": state}, root / f"bf16_{stem}_optim_states.pt")
    return {**whole, "head": whole["a"], "steps": torch.tensor(3)}


@pytest.mark.parametrize("ranks", [1, 3, 12])
def test_zero3_pads_each_parameter_and_counts_ranks_as_numbers(tmp_path, ranks):
    whole = zero3(tmp_path, ranks)
    assert_same(load(tmp_path), whole)
    assert_same(load(lazyload.convert(tmp_path, tmp_path / "out.safetensors")[0]), whole)


def test_zero3s_placeholders_are_never_taken_for_weights(tmp_path):
    zero3(tmp_path, 2)
    for rank, cause in ((1, "missing bf16_zero_pp_rank_1_"), (0, "only placeholders")):
        (tmp_path / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").unlink()
        with refused(cause):
            load(tmp_path)


def distributed_weights():
    return {"rows": random(7, 5, seed=0), "columns": random(4, 2, seed=1), "n": random(3, seed=2)}


def save_distributed(rank, folder):
    from torch.distributed import checkpoint, tensor

    mesh = torch.distributed.init_device_mesh("cpu", (3,))
    places = [tensor.Shard(0), tensor.Shard(1), tensor.Replicate()]
    weights = distributed_weights().items()
    model = {n: tensor.distribute_tensor(t, mesh, [p]) for (n, t), p in zip(weights, places)}
    checkpoint.save(
        {"model": model, "optim": {"m": torch.ones(2)}, "step": 5}, checkpoint_id=folder
    )


def test_distributed_chunks_may_be_uneven_or_empty_but_not_lost(tmp_path):
    pytest.importorskip("torch.distributed.tensor")
    assert [o.error for o in run_ranks(save_distributed, tmp_path, size=3)] == [""] * 3
    assert_same(load(tmp_path), distributed_weights())
    assert lazyload.open_checkpoint(tmp_path).metadata["step"] == 5
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.rows"].chunks.pop()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with refused("chunks of 'model.rows'", "missing"):
        load(tmp_path)


@pytest.mark.parametrize("untied", [False, True])
def test_a_multi_token_prediction_stage_repeats_the_embedding(tmp_path, untied):
    first = {"embedding.word_embeddings.weight": ((36, HIDDEN), ROWS)}
    last = {
        "mtp.layers.0.enorm.weight": ((HIDDEN,), WHOLE),
        "mtp.layers.0.eh_proj.weight": ((HIDDEN, 2 * HIDDEN), ROWS),
        **block("mtp.layers.0.transformer_layer", "self_attention", 72, ROWS),
        "output_layer.weight": ((36, HIDDEN), ROWS),
    }
    model = Model({**first, **last})
    args = Namespace(num_attention_heads=12, pipeline_model_parallel_size=2)
    args.untie_embeddings_and_output_weights = untied
    for rank in range(2):
        for stage, names in enumerate([first, model.whole]):
            weights = {name: model.share(name, rank, 2) for name in names}
            payload = {"model": weights, "args": args, "checkpoint_version": 3.0}
            save(payload, tmp_path / f"mp_rank_{rank:02d}_{stage:03d}" / "model_optim_rng.pt")
    if not untied:
        del model.whole["output_layer.weight"]
    model.check(tmp_path, 1, 2, 4)


def nemo(path, degree, stages=1, **config):
    qkv = (0, (1, 1, 1)) if config.get("megatron_legacy") else ROWS
    table, prefix = {}, "model.language_model.encoder.layers"
    for layer in range(stages):
        table.update(block(f"{prefix}.{layer}", "self_attention", 72, qkv, 96, GLU))
    model, inner = Model(table), path.parent / "unpacked"
    for rank in range(degree):
        for stage in range(stages):
            held = {n: t for n, t in model.rank(rank, degree).items() if f".{stage}." in n}
            folder = (
                f"tp_rank_{rank:02d}_pp_rank_{stage:03d}" if stages > 1 else f"mp_rank_{rank:02d}"
            )
            weights = {name.replace(f".{stage}.", ".0."): tensor for name, tensor in held.items()}
            save(weights, inner / (folder if degree * stages > 1 else "") / "model_weights.ckpt")
    config.update(tensor_model_parallel_size=degree, pipeline_model_parallel_size=stages)
    text = yaml.safe_dump({"num_attention_heads": 12, **config}).replace("\n", "\r\n")
    (inner / "model_config.yaml").write_text(text, "utf-8-sig")
    (inner / "0a1b_tokenizer.model").write_text("pieces")
    with tarfile.open(path, "w") as archive:
        archive.add(inner, ".")
    return model


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(("degree", "stages"), [(1, 1), (3, 1), (2, 3)])
def test_nemo_archives(tmp_path, degree, stages, legacy):
    model = nemo(tmp_path / "gpt.nemo", degree, stages, megatron_legacy=legacy)
    model.check(tmp_path / "gpt.nemo", 1, degree, 4)
    model.check(tmp_path / "unpacked", 2)
    lazyload.convert(tmp_path / "gpt.nemo", tmp_path / "out", world_size=2)
    model.check(tmp_path / "out", 1)
    assert (tmp_path / "out" / "0a1b_tokenizer.model").read_text() == "pieces"
    config = yaml.safe_load((tmp_path / "out" / "model_config.yaml").read_bytes())
    assert (config["tensor_model_parallel_size"], config["pipeline_model_parallel_size"]) == (2, 1)


def test_nemos_lost_last_rank(tmp_path):
    nemo(tmp_path / "gpt.nemo", 3)
    (tmp_path / "unpacked" / "mp_rank_02").rename(tmp_path / "moved")
    with refused("missing mp_rank_02"):
        load(tmp_path / "unpacked", 0)


def test_weights_that_lie_beside_the_optimizer(tmp_path, caplog):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"optimizer": optimizer.state_dict(), "rng_state": torch.get_rng_state(), "step": 1}
    path = save({**model.state_dict(), **state}, tmp_path / "a.pt")
    assert_same(load(path), model.state_dict())
    assert not caplog.text
    assert set(lazyload.open_checkpoint(path).passed_over) == {"optimizer", "rng_state"}
    assert "optimizer.state.0.exp_avg" in load(path, key="")
    assert "state.0.exp_avg" in load(path, key="optimizer")
