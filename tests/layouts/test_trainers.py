"""What trainers and servers leave: subfolders, rank files, slices and DeepSpeed's other layouts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, cut, flip_byte_of, load, random, refused, save

import lazyload
from lazyload import Split
from lazyload.api.verify import verify_checkpoint

needs_dcp = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch can't write them")


def weights():
    return {"a.weight": random(4, 2), "b.weight": random(2, 2)}


def write(path, tensors, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else save)(tensors, path, **options)
    return tensors


def verified(path):
    """The files that were read, and those that are at fault."""
    findings, _ = verify_checkpoint(path, None, False)
    names = {finding.name[len(str(path)) + 1 :]: finding for finding in findings}
    return set(names), {name for name, found in names.items() if found.error or found.damaged}


def write_state(folder, ranks=2):
    save({"cpu": torch.get_rng_state()}, folder / "rng_state_0.pth")
    save({"last_epoch": 1}, folder / "scheduler.pt")
    for rank in range(ranks):
        save({"step": 1, "rng": torch.get_rng_state()}, folder / "train" / f"rank{rank}.pt")


def test_the_only_subfolder_with_weights(tmp_path):
    source = tmp_path / "in"
    write_state(source)
    (source / "config.json").write_text("{}")
    with refused("no checkpoint folder", "only training state"):
        load(source)
    expected = write(source / "any" / "w.pt", weights())
    assert_same(load(source), expected)
    lazyload.convert(source, tmp_path / "out")
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"config.json", "model.safetensors"}
    read = {"any/w.pt", "rng_state_0.pth", "scheduler.pt", "train/rank0.pt", "train/rank1.pt"}
    assert verified(source) == (read, set())
    (source / "other").mkdir()
    (source / "other" / "model.safetensors").write_bytes(b"cut")
    with refused("several folders: any, other"):
        load(source)


def test_many_ranks_random_states_are_no_rivals(tmp_path):
    write_state(tmp_path, ranks=20)
    expected = write(tmp_path / "model" / "w.pt", weights())
    assert_same(load(tmp_path), expected)


def test_training_state_under_any_name_is_no_rival(tmp_path):
    expected = write(tmp_path / "net.pt", weights())
    save({"state": {0: {"exp_avg": random(2)}}, "param_groups": []}, tmp_path / "adam.pt")
    save({"step": 3}, tmp_path / "train.pt")
    assert_same(load(tmp_path), expected)
    assert verified(tmp_path / "adam.pt")[1] == set()


def test_the_latest_step_of_a_trainer(tmp_path, caplog):
    steps = {n: write(tmp_path / f"checkpoint-{n}/model.safetensors", weights()) for n in (90, 100)}
    write(tmp_path / "tmp-checkpoint-110/model.safetensors", weights())
    (tmp_path / "runs").mkdir()
    (tmp_path / "converted" / ".lazyload-unfinished").mkdir(parents=True)
    assert_same(load(tmp_path), steps[100])
    assert "took checkpoint-100" in caplog.text
    write_state(tmp_path / "checkpoint-120")
    with refused("checkpoint-120", "may be unfinished", "checkpoint-100"):
        load(tmp_path)
    write(tmp_path / "best/model.safetensors", weights())
    with refused("several folders: best, checkpoint-120"):
        load(tmp_path)
    final = write(tmp_path / "model.safetensors", weights())
    assert_same(load(tmp_path), final)


@pytest.mark.parametrize("has_index", [False, True])
def test_a_set_under_any_stem(tmp_path, has_index):
    source, expected = tmp_path / "in", weights()
    files = {name: f"net-{n + 1:05d}-of-00002.safetensors" for n, name in enumerate(expected)}
    for name, file in files.items():
        write(source / file, {name: expected[name]})
    if has_index:
        (source / "net.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(load(source), expected)
    lazyload.convert(source, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    write(source / "other.pt", weights())
    with refused("several weights files"):
        load(source)
    for name in ("other.pt", files["b.weight"]):
        (source / name).unlink()
    with refused("missing net-00002"):
        load(source)


@pytest.mark.parametrize(
    "pattern",
    [
        "model{}-mp3.safetensors",
        "model-rank-{}-part-0.safetensors",
        "rank{}.safetensors",
        "weights_rank_{:02d}_of_03.pt",
        "model.tp{}.bin",
        "consolidated.{:02d}.safetensors",
    ],
)
def test_rank_files(tmp_path, pattern):
    source = tmp_path / "in"
    ranks = [write(source / pattern.format(rank), weights()) for rank in range(3)]
    assert_same(load(source, 2), ranks[2])
    with refused("has 3 ranks"):
        load(source)
    with refused("no rule"):
        load(source, world_size=1)
    whole = {name: torch.cat([rank[name] for rank in ranks]) for name in ranks[0]}
    assert_same(load(source, world_size=1, rules={"*": Split(0)}), whole)
    assert lazyload.convert(source, tmp_path / "out") == sorted((tmp_path / "out").iterdir())
    (source / pattern.format(1)).unlink()
    with refused("is missing"):
        load(source, 0)


@pytest.mark.parametrize("name", ["lora_rank16.safetensors", "ep1-rank0.pt", "llama2-mp4.pt"])
def test_a_number_in_one_files_name_is_no_rank(tmp_path, name):
    expected = write(tmp_path / name, weights())
    assert_same(load(tmp_path, world_size=1), expected)


def test_a_lost_part_or_last_rank_of_vllm(tmp_path):
    for rank in range(2):
        for part, name in enumerate(("model.embed_tokens.weight", "lm_head.weight")):
            write(tmp_path / f"model-rank-{rank}-part-{part}.safetensors", {name: random(4, 2)})
    (tmp_path / "config.json").write_text('{"vocab_size": 7}')
    assert len(load(tmp_path, 1)) == 2
    for part, cause in ((1, "missing model-rank-1-part-1"), (0, "missing the files of its last")):
        (tmp_path / f"model-rank-1-part-{part}.safetensors").unlink()
        with refused(cause):
            load(tmp_path, 0)


def test_one_rank_file_serves_only_its_rank(tmp_path, caplog):
    path = tmp_path / "model1-mp2.safetensors"
    stored = write(path, weights())
    assert_same(load(path), stored)
    assert "rank 1 of 2, not the whole model" in caplog.text
    with refused("one rank's slices"):
        load(path, world_size=1)
    with refused("one rank's slices"):
        lazyload.convert(path, tmp_path / "out")
    assert_same(load(lazyload.convert(path, tmp_path / "out", key="")[0]), stored)


def write_slices(folder):
    """Three ranks and two parts. The last rank's slice of one tensor is empty."""
    whole = {"lm_head.weight": random(7, 2), "w": random(3, 4), "norm": random(3)}
    for rank in range(3):
        rows, columns = whole["lm_head.weight"][3 * rank :][:3], whole["w"][:, 2 * rank :][:, :2]
        parts = [{"lm_head.weight": (rows, [3 * rank, 0])}, {"w": (columns, [0, 2 * rank])}]
        if rank == 1:
            parts[0]["norm"] = whole["norm"], [0]
        for part, held in enumerate(parts, 1):
            info = json.dumps({name: {"saved_offsets": at} for name, (_, at) in held.items()})
            path = folder / f"shard-{rank + 1:05d}-model-{part:05d}-of-00002.safetensors"
            tensors = {name: tensor.contiguous() for name, (tensor, _) in held.items()}
            write(path, tensors, metadata={"DCP_SHARDING_INFO": info})
    (folder / "config.json").write_text('{"vocab_size": 7}')
    return whole


def test_slices_in_safetensors_are_joined(tmp_path, caplog):
    whole = write_slices(tmp_path / "in")
    assert_same(load(tmp_path / "in"), whole)
    assert_same(load(lazyload.convert(tmp_path / "in", tmp_path / "out")[0]), whole)
    assert not caplog.text
    assert len(verified(tmp_path / "in")[0]) == 6
    (tmp_path / "in" / "config.json").unlink()
    load(tmp_path / "in")
    assert "no later rank's are lost" in caplog.text


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("shard-00001-*", "missing shard-00001"),
        ("shard-00002-*", "missing shard-00002"),
        ("shard-00003-*", "missing the files of its last ranks"),
        ("shard-00002-model-00002-*", "missing shard-00002-model-00002"),
        ("shard-00001-model-00002-*", "leave a part missing"),
        ("shard-*-model-00002-*", "missing shard-00001-model-00002"),
    ],
)
def test_lost_slices_are_noticed(tmp_path, lost, cause):
    write_slices(tmp_path)
    for path in tmp_path.glob(lost):
        path.unlink()
    with refused(cause):
        load(tmp_path)


@pytest.mark.parametrize("rank", [1, 2])
def test_one_file_of_slices_is_refused(tmp_path, rank):
    write_slices(tmp_path)
    path = tmp_path / f"shard-0000{rank}-model-00001-of-00002.safetensors"
    with refused("one rank's slices", "its folder"):
        load(path)
    assert load(path, key="")["lm_head.weight"].shape == (3, 2)
    assert verified(path)[1] == set()


@needs_dcp
@pytest.mark.parametrize("way", ["distcp", "shards", "index"])
def test_torchs_own_writers_of_safetensors(tmp_path, way):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    expected = {**weights(), "c.weight": random(2, 2)}
    if way == "distcp":
        writer = dcp.FileSystemWriter(
            tmp_path, serialization_format=SerializationFormat.SAFETENSORS
        )
        state = {"app": {"model": expected, "optim": {"m": random(2)}}, "step": 3}
    else:
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=way == "shards")
        state = expected
    dcp.save(state, storage_writer=writer, no_dist=True)
    assert_same(load(tmp_path), expected)
    assert verified(tmp_path)[1] == set()


@needs_dcp
def test_verify_reads_on_past_a_damaged_subfolder(tmp_path):
    from torch.distributed import checkpoint as dcp

    expected, moment = weights(), random(64)
    dcp.save({"model": expected}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": {"m": moment}}, checkpoint_id=tmp_path / "optimizer_0", no_dist=True)
    assert_same(load(tmp_path), expected)
    with refused("only training state"):
        load(tmp_path / "optimizer_0")
    with refused("one rank's slices", "its folder"):
        load(tmp_path / "pytorch_model_fsdp_0/__0_0.distcp")
    flip_byte_of(tmp_path / "optimizer_0/__0_0.distcp", moment)
    (tmp_path / "pytorch_model_fsdp_0/__0_0.distcp").write_bytes(b"PK")
    assert verified(tmp_path)[1] >= {
        "optimizer_0/__0_0.distcp",
        "pytorch_model_fsdp_0/__0_0.distcp",
    }


def write_experts(folder, counts, layers):
    whole = {"h.deepspeed_moe.gate.wg.weight": random(2, 2)}
    save({"module": whole, "num_experts": counts}, folder / "mp_rank_00_model_states.pt")
    for layer, count in layers.items():
        for expert in range(count):
            own = {f"{layer}deepspeed_experts.{expert}.weight": random(16, 2)}
            whole = {**whole, **own}
            save(own, folder / f"{layer}expert_{expert}_mp_rank_00_model_states.pt")
    return whole


@pytest.mark.parametrize(
    ("counts", "layers"), [([2, 11], {"layer_0_": 2, "layer_1_": 11}), (11, {"": 11})]
)
def test_deepspeeds_experts(tmp_path, counts, layers):
    source = tmp_path / "in"
    whole = write_experts(source, counts, layers)
    assert_same(load(source), whole)
    assert_same(load(source, key=""), {f"module.{name}": t for name, t in whole.items()})
    assert lazyload.convert(source, tmp_path / "out") == list((tmp_path / "out").iterdir())
    with refused("lacks the model's experts"):
        load(source / "mp_rank_00_model_states.pt")
    (last,) = source.glob("*expert_10_*")
    flip_byte_of(last, list(whole.values())[-1])
    assert verified(source)[1] == {last.name}
    last.unlink()
    with refused(f"missing {last.name}"):
        load(source)
    for path in source.glob("*expert_*"):
        path.unlink()
    with refused("missing .*expert_0_"):
        load(source)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_universal_checkpoint(tmp_path, stage):
    source = tmp_path / "in"
    step, trained = source / "global_step1_universal", {"a.weight": random(4, 3).float()}
    others = {"frozen": random(2, 2), "steps": torch.tensor(3)}
    model = {
        "param_shapes": [{"a.weight": torch.Size((4, 3))}],
        "buffer_names": ["steps"],
        "shared_params": {"head": "a.weight"},
        "dp_world_size": 2,
    }
    if stage == 2:
        module = {**others, **dict.fromkeys(("a.weight", "head"), trained["a.weight"].half())}
        save({**model, "module": module}, step / "mp_rank_00_model_states.pt")
        save({"param": trained["a.weight"], "cat_dim": 0}, step / "zero/a.weight/fp32.pt")
    for rank in range(2) if stage == 3 else ():
        model["module"] = {"a.weight": torch.empty(0), "steps": others["steps"]}
        model["frozen_param_shapes"] = {"frozen": torch.Size((2, 2))}
        model["frozen_param_fragments"] = {"frozen": others["frozen"][rank].clone()}
        save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        save(trained["a.weight"].flatten(), step / "zero/a.weight/fp32.pt")
    save(random(12), step / "zero/a.weight/exp_avg.pt")
    (source / "latest_universal").write_text(step.name)
    write(source / "global_step0/w.pt", weights())
    assert_same(load(source), {**trained, **others, "head": trained["a.weight"]})
    assert lazyload.convert(source, tmp_path / "out") == list((tmp_path / "out").iterdir())
    assert f"{step.name}/zero/a.weight/exp_avg.pt" in verified(source)[0]
    shutil.move(step / "zero/a.weight", step / "zero/other")
    with refused("missing zero/a.weight/fp32.pt"):
        load(source)


def test_a_universal_checkpoints_frozen_slice_is_not_the_whole(tmp_path):
    module = weights()
    for name, tensor in module.items():
        save({"param": torch.cat([tensor, tensor]).float()}, tmp_path / "zero" / name / "fp32.pt")
    shapes = {name: tensor.shape for name, tensor in module.items()}
    model = {"module": module, "mp_world_size": 2, "param_shapes": [shapes]}
    save(model, tmp_path / "mp_rank_00_model_states.pt")
    assert load(tmp_path)["a.weight"].shape == (8, 2)
    del shapes["b.weight"]
    save(model, tmp_path / "mp_rank_00_model_states.pt")
    with refused("b.weight", "nothing records how they join"):
        load(tmp_path)


@pytest.mark.skipif(not hasattr(torch, "float8_e4m3fn"), reason="this torch has no float8")
def test_nvfp4_is_cut_between_its_groups(tmp_path):
    whole, axes = {}, {"self_attn.q_proj": 0, "self_attn.o_proj": 1, "mlp.down_proj": 1}
    for layer, columns in zip(axes, (64, 64, 96)):
        name = f"model.layers.0.{layer}"
        whole[f"{name}.weight"] = torch.randint(256, (64, columns // 2), dtype=torch.uint8)
        whole[f"{name}.weight_scale"] = random(64, columns // 16, dtype=torch.float8_e4m3fn)
        whole.update(
            {f"{name}.{leaf}": torch.rand(()) for leaf in ("weight_scale_2", "input_scale")}
        )
    write(tmp_path / "in/model.safetensors", whole)
    (tmp_path / "in/config.json").write_text('{"num_attention_heads": 4, "hidden_size": 64}')
    expected = {
        name: cut(t.view(torch.uint8), 1, 2, int("q_proj" not in name)).view(t.dtype)
        if t.dim()
        else t
        for name, t in whole.items()
    }
    assert_same(load(tmp_path / "in", 1, world_size=2, dtype=torch.float16), expected)
    lazyload.convert(tmp_path / "in", tmp_path / "out", world_size=2)
    assert_same(load(tmp_path / "out", world_size=1), whole)
    with refused("down_proj.weight_scale", "does not divide"):
        load(tmp_path / "in", 0, world_size=4)
