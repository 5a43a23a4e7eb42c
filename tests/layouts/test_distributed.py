"""Checkpoints that several ranks wrote with torch's own distributed tensors."""

import io
import json
import pickle
import shutil
import tarfile
from argparse import Namespace

import pytest
import torch
from ranks import run_ranks
from support import assert_same, cut, load, random, refused, save

import lazyload

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch can't write them")
RANKS = 4


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 8), torch.nn.Linear(8, 6), torch.nn.Linear(6, 3)]
    return torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(3))


def save_every_way(rank, root):
    from torch.distributed import checkpoint, fsdp, init_device_mesh, tensor
    from torch.distributed._shard import _shard_tensor, sharding_spec
    from torch.distributed.tensor import parallel

    def save_rank(name, state):
        save(state, root / name / f"model_world_size_{RANKS}_rank_{rank}.pt")

    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    state = fsdp.fully_shard(network(), mesh=line).state_dict()
    save_rank("fsdp2", state)
    checkpoint.save({"model": state}, checkpoint_id=root / "alone", use_collectives=False)
    save_rank("hybrid", fsdp.fully_shard(network(), mesh=square).state_dict())
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), square["tensor"], plan)
    save_rank("with-tensor-parallel", fsdp.fully_shard(model, mesh=square["data"]).state_dict())
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{n}/cpu" for n in range(RANKS)])
    whole = network().state_dict()
    save_rank("fsdp1", {n: _shard_tensor(t, spec) if t.dim() == 2 else t for n, t in whole.items()})
    save_rank("bare", {name: t.to_local() for name, t in state.items() if name[0] == "0"})
    save_rank("partial", {"w": tensor.DTensor.from_local(torch.ones(2), line, [tensor.Partial()])})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    assert [outcome.error for outcome in run_ranks(save_every_way, root)] == [""] * RANKS
    return root


@pytest.mark.parametrize("way", ["fsdp2", "hybrid", "with-tensor-parallel", "fsdp1", "alone"])
def test_the_ranks_files_make_up_the_model(saved, tmp_path, way):
    assert_same(load(saved / way), network().state_dict())
    lazyload.convert(saved / way, tmp_path)
    assert_same(load(tmp_path), network().state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(("way", "kind"), [("fsdp2", "DTensor"), ("fsdp1", "ShardedTensor")])
def test_one_ranks_file_is_called_that(saved, way, kind):
    with refused(f"one rank's part of a {kind}") as caught:
        load(saved / way / "model_world_size_4_rank_1.pt")
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("way", "cause"),
    [("bare", "different plain tensors"), ("partial", "placements Partial")],
)
def test_what_cannot_be_joined_is_refused(saved, way, cause):
    with refused(cause):
        load(saved / way)


@pytest.mark.parametrize(
    ("way", "name"), [("fsdp2", "model_world_size_4_rank_3.pt"), ("alone", "__3.metadata")]
)
def test_a_lost_last_rank(saved, tmp_path, way, name):
    folder = shutil.copytree(saved / way, tmp_path / "copy")
    (folder / name).unlink()
    with refused(f"missing {name}"):
        load(folder)


@pytest.mark.parametrize("way", ["fsdp2", "fsdp1"])
def test_one_ranks_file_under_two_names(saved, tmp_path, way):
    folder = shutil.copytree(saved / way, tmp_path / "copy")
    shutil.copy(folder / "model_world_size_4_rank_0.pt", folder / "model_world_size_4_rank_1.pt")
    with refused("do not make up a whole"):
        load(folder)


def test_a_run_of_verl(saved, tmp_path, caplog):
    step = tmp_path / "run" / "global_step_20"
    actor = shutil.copytree(saved / "fsdp2", step / "actor")
    save({"seed": torch.ones(1)}, step / "data.pt")
    save({"state": torch.ones(1)}, actor / "optim_world_size_4_rank_0.pt")
    (actor / "huggingface").mkdir()
    (actor / "huggingface" / "modeling_mine.py").write_text("pass")
    (step.parent / "latest_checkpointed_iteration.txt").write_text("20")
    lazyload.convert(step.parent, tmp_path / "out")
    assert_same(load(tmp_path / "out"), network().state_dict())
    assert (tmp_path / "out" / "modeling_mine.py").exists()
    assert "optim_world_size_4_rank_0.pt (training state)" in caplog.text
    shutil.copytree(saved / "fsdp2", step / "critic")
    with refused("the actor and the critic"):
        load(step)


def write_chunks(folder, tensors, values=()):
    """`tensors` has for each name the whole tensor, and the shape of its chunks."""
    from torch.distributed.checkpoint import filesystem, metadata

    entries, places, data = {}, {}, io.BytesIO()

    def store(index, value):
        torch.save(value, archive := io.BytesIO())
        places[index] = filesystem._StorageInfo("__0_0.distcp", data.tell(), archive.tell())
        data.write(archive.getvalue())

    for name, (whole, shape) in tensors.items():
        starts = [torch.arange(0, length, step) for length, step in zip(whole.shape, shape)]
        chunks = []
        for origin in torch.cartesian_prod(*starts).view(-1, len(shape)).tolist():
            box = tuple(slice(start, start + step) for start, step in zip(origin, shape))
            store(metadata.MetadataIndex(name, origin), whole[box].clone())
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(origin), torch.Size(shape)))
        properties = metadata.TensorProperties(whole.dtype)
        entries[name] = metadata.TensorStorageMetadata(properties, whole.shape, chunks)
    for name, value in dict(values).items():
        entries[name] = metadata.BytesStorageMetadata()
        store(metadata.MetadataIndex(name), value)
    folder.mkdir(parents=True)
    (folder / "__0_0.distcp").write_bytes(data.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, None, places)))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))


ARGS = {"num_attention_heads": 4, "group_query_attention": True, "num_query_groups": 2}
LAYERS, GLU = 11, (0, (1, 1))
# Each with its shape, and how Megatron cuts it.
LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": ((8,), None),
    "self_attention.linear_qkv.weight": ((16, 8), (0, (1,))),
    "self_attention.linear_proj.weight": ((8, 8), (1, (1,))),
    "mlp.linear_fc1.weight": ((24, 8), GLU),
    "mlp.linear_fc2.weight": ((8, 12), (1, (1,))),
}


def stacked_layers(prefix=""):
    tensors, ranks = {}, [{}, {}]
    for leaf, (shape, how) in LAYER.items():
        stack = random(LAYERS, *shape)
        tensors[f"{prefix}decoder.layers.{leaf}"] = stack, (1, *(n // 2 for n in shape))
        for rank, held in enumerate(ranks):
            for number, tensor in enumerate(stack):
                share = cut(tensor, rank, 2, *how) if how else tensor
                held[f"{prefix}decoder.layers.{number}.{leaf}"] = share
    return tensors, ranks


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("spec", ["local", "transformer_engine"])
def test_torch_dist_gives_each_layer_under_the_models_names(tmp_path, spec, embedded):
    tensors, ranks = stacked_layers()
    tensors["optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight"] = random(2, 2), (1, 2)
    common = {"args": Namespace(**ARGS, swiglu=True, transformer_impl=spec), "iteration": 7}
    values = {"rng_state/shard_0.0_1.2": [{"state": torch.ones(2)}]}
    values.update({"common_state/shard_0_1": [common]} if embedded else {})
    write_chunks(tmp_path / "iter_0000007", tensors, values)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7")
    if not embedded:
        with refused("missing common.pt"):
            load(tmp_path)
        save(common, tmp_path / "iter_0000007" / "common.pt")
    expected = ranks[1]
    if spec == "local":
        old, new = "self_attention.linear_qkv.layer_norm_", "input_layernorm."
        expected = {name.replace(old, new): tensor for name, tensor in expected.items()}
    assert_same(load(tmp_path, 1, world_size=2), expected)
    checkpoint = lazyload.open_checkpoint(tmp_path)
    assert (checkpoint.metadata["iteration"], checkpoint.passed_over) == (7, {"optimizer": 1})
    with refused("2 attention heads"):
        load(tmp_path, 0, world_size=4)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("singleton", [False, True])
def test_torch_dist_with_experts(tmp_path, grouped, singleton):
    up, down, block = random(1, 3, 24, 8), random(1, 3, 8, 12), "decoder.layers.0.mlp.experts"
    stack = "decoder.layers.mlp.experts.experts"
    tensors = {
        f"{stack}.linear_fc1.weight": (up, (1, 1, 12, 8)),
        f"{stack}.linear_fc2.weight": (down, (1, 1, 8, 12)),
    }
    if singleton:
        parts = {"1.weight_w": up[0, :, :12], "1.weight_v": up[0, :, 12:], "2.weight": down[0]}
        tensors = {
            f"{block}.experts.{n}.linear_fc{leaf}": (part[n], part[n].shape)
            for leaf, part in parts.items()
            for n in range(3)
        }
    write_chunks(tmp_path / "step", tensors)
    save({"args": Namespace(**ARGS, moe_grouped_gemm=grouped)}, tmp_path / "step" / "common.pt")
    name = "{0}.linear_fc{2}.weight{1}" if grouped else "{0}.local_experts.{1}.linear_fc{2}.weight"
    expected = {name.format(block, n, 1): cut(up[0, n], 1, 2, *GLU) for n in range(3)}
    expected.update({name.format(block, n, 2): cut(down[0, n], 1, 2, 1) for n in range(3)})
    assert_same(load(tmp_path / "step", 1, world_size=2), expected)


@pytest.mark.parametrize(("degree", "advice"), [(1, "no parts"), (2, "no rule gives another")])
def test_torch_dist_with_an_interleaved_glu(tmp_path, degree, advice):
    stack = "decoder.layers.mlp.experts.experts.linear_fc{}.weight".format
    up, down = (random(1, 1, 24, 8), (1, 1, 12, 8)), (random(1, 1, 8, 12), (1, 1, 8, 12))
    write_chunks(tmp_path / "step", {stack(1): up, stack(2): down})
    args = {**ARGS, "moe_mlp_glu_interleave_size": 2, "tensor_model_parallel_size": degree}
    save({"args": Namespace(**args)}, tmp_path / "step" / "common.pt")
    with refused("moe_mlp_glu_interleave_size", advice):
        load(tmp_path / "step", 0, world_size=2)


def test_a_nemo_archive_with_distributed_weights(tmp_path):
    tensors, ranks = stacked_layers("model.")
    write_chunks(tmp_path / "in" / "model_weights", tensors)
    (tmp_path / "in" / "model_config.yaml").write_text(
        "num_attention_heads: 4\nnum_query_groups: 2"
    )
    (tmp_path / "download").mkdir()
    with tarfile.open(tmp_path / "download" / "gpt.nemo", "w") as archive:
        archive.add(tmp_path / "in", ".")
    assert_same(load(tmp_path / "download", 1, world_size=2), ranks[1])
    lazyload.convert(tmp_path / "download" / "gpt.nemo", tmp_path / "out")
    assert_same(load(tmp_path / "out", 0, world_size=2), ranks[0])
    (tmp_path / "in" / "model_weights" / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with refused("'zarr' format"):
        load(tmp_path / "in")


@pytest.mark.parametrize(
    "rows",
    [
        {"z": 8, "x": 8, "B": 4, "C": 4, "dt": 4},
        {"query": 4, "key": 4, "value": 8, "z": 8, "beta": 4, "alpha": 4},
    ],
)
def test_torch_dist_joins_a_mixers_parts(tmp_path, rows):
    """They are stacked by layer, and stored in another order than the model's."""
    name, folder = "decoder.layers.{}mixer.in_proj.weight".format, tmp_path / "iter_0000001"
    parts = {part: random(2, count, 3) for part, count in rows.items()}
    stored = {f"{name('')}.{p}": (parts[p], (1, rows[p] // 2, 3)) for p in sorted(parts)}
    write_chunks(folder, stored)
    args = Namespace(mamba_num_groups=2, linear_num_key_heads=2)
    save({"args": args}, folder / "common.pt")
    whole = {name(f"{n}."): torch.cat([part[n] for part in parts.values()]) for n in range(2)}
    assert_same(load(folder), whole)
    share = {name: cut(tensor, 1, 2, 0, tuple(rows.values())) for name, tensor in whole.items()}
    assert_same(load(folder, 1, world_size=2), share)
    with refused("2 attention heads .or groups"):
        load(folder, 0, world_size=4)


def test_parts_in_an_unknown_order_stay_apart(tmp_path, caplog):
    stored = {f"in_proj.weight.{part}": random(2, 3) for part in ("z", "x", "other")}
    write_chunks(tmp_path / "iter", {name: (t, (2, 3)) for name, t in stored.items()})
    save({"args": Namespace()}, tmp_path / "iter" / "common.pt")
    assert_same(load(tmp_path / "iter"), stored)
    assert "given apart" in caplog.text


def test_dtensors_under_any_rank_files_names_are_joined(saved, tmp_path):
    for rank, path in enumerate(sorted((saved / "fsdp2").iterdir())):
        shutil.copy(path, tmp_path / f"net-rank{rank}.pt")
    assert_same(load(tmp_path), network().state_dict())
    (tmp_path / "net-rank1.pt").rename(tmp_path / "net-rank1.old")
    with refused("missing net-rank1.pt"):
        load(tmp_path)
