"""SwissArmyTransformer's own GLM130B class, on four gloo ranks."""

import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from ranks import free_port, run_ranks
from safetensors.torch import load_file
from support import (
    ROTARY,
    assert_same,
    code_blocks,
    python,
    save_glm,
    shard_path,
    torch_load,
    whole_glm,
)

import lazyload

pytestmark = pytest.mark.sat


def start(path, **changes):
    """Returns GLM130B and its arguments, once SwissArmyTransformer can run on the CPU."""
    from SwissArmyTransformer import mpu
    from SwissArmyTransformer.model import GLM130B

    torch.cuda.current_device = lambda: "cpu"
    mpu.initialize_model_parallel(4)
    torch.distributed.barrier()  # new groups need the store, which ends with rank 0
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 8, "vocab_size": 160}
    args = Namespace(
        **sizes,
        inner_hidden_size=176,
        max_sequence_length=64,
        hidden_size_per_attention_head=None,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        checkpoint_activations=False,
        checkpoint_num_layers=1,
        layernorm_order="post",
        model_parallel_size=4,
        skip_init=True,
        use_gpu_initialization=False,
        mode="inference",
        device="cpu",
        load=str(path),
        **changes,
    )
    return GLM130B, args


def check_logits(rank, glm, path, by_lazyload):
    from SwissArmyTransformer.training import load_checkpoint

    model_class, args = start(path, fp16=False)
    model = model_class(args).float().eval()
    if by_lazyload:
        assert lazyload.load_into(model, path, rank, world_size=4) == ([], [])
    else:
        assert load_checkpoint(model, args) == 49300
    torch.Tensor.half = torch.Tensor.float  # the reference keeps its attention weights in float32
    given = load_file(glm / "logits.safetensors")
    with torch.no_grad():
        logits, *_ = model(given["input_ids"], given["position_ids"], given["attention_mask"])
    torch.testing.assert_close(logits, given["logits"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("source", ["source_tp8", "source_tp8_flat_cuda"])
def test_load_into_gives_the_logits_of_eight_ranks(samples, source):
    outcomes = run_ranks(check_logits, samples / "glm", samples / "glm" / source, True)
    assert [outcome.error for outcome in outcomes] == [""] * 4


def test_its_own_loader_opens_what_convert_wrote(samples, tmp_path):
    lazyload.convert(samples / "glm" / "source_tp8", tmp_path, world_size=4, format="pt")
    outcomes = run_ranks(check_logits, samples / "glm", tmp_path, False)
    assert [outcome.error for outcome in outcomes] == [""] * 4


UNCHANGED_SCRIPT = """
import io, sys, torch
from SwissArmyTransformer.training import load_checkpoint
from model.test_sat import start
from payloads import is_unread
from support import assert_same, shard_path

torch.distributed.init_process_group("gloo")
model_class, args = start(sys.argv[1], fp16=True)
args.vocab_size = int(sys.argv[2])
model, seen = model_class(args).half(), []
note = lambda state, *_: seen.extend(map(is_unread, state.values()))
model._register_load_state_dict_pre_hook(note)
assert load_checkpoint(model, args) == 49300
assert seen and all(seen)
saved = shard_path(sys.argv[1], torch.distributed.get_rank()).read_bytes()
assert_same(model.state_dict(), torch.load(io.BytesIO(saved))["module"])  # left to torch
"""


def test_its_own_loader_streams_under_lazyload_run(tmp_path):
    vocabulary = 140_000  # so that each shard is large enough to stream
    save_glm(tmp_path, whole_glm(hidden=64, inner=176, vocabulary=vocabulary), 4)
    (tmp_path / "generate.py").write_text(UNCHANGED_SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=4", f"--master_port={free_port()}"]
    done = python(
        *torchrun, "-m", "lazyload", "run", tmp_path / "generate.py", tmp_path, vocabulary
    )
    assert done.stderr.count("lazyload: 4.3 MiB streamed") == 4


def run_documented_lines(rank, glm, source, bits):
    from SwissArmyTransformer import mpu

    layers = {
        f"Quantized{base.__name__}": type("Quantized", (base,), {})
        for base in (mpu.ColumnParallelLinear, mpu.RowParallelLinear)
    }
    sys.modules["quantization.layers"] = SimpleNamespace(**layers)
    options = {"quantization_bit_width": bits, "from_quantized_checkpoint": "int" in source}
    model_class, args = start(glm / source, fp16=True, **options)
    scope = {"torch": torch, "GLM130B": model_class, "args": args}
    exec(code_blocks("docs/glm-130b.md", "python")[0], scope)
    reference = glm / (f"ref_tp4_int{bits}" if bits else "ref_tp4")
    expected = torch_load(shard_path(reference, rank))["module"]
    assert_same(scope["model"].state_dict(), expected, ignore=[ROTARY])
    return sum(type(module) in layers.values() for module in scope["model"].modules())


@pytest.mark.parametrize(
    ("source", "bits"),
    [("source_tp8", 4), ("source_tp8", 8), ("source_tp8", None), ("ref_tp4_int4", 4)],
)
def test_the_lines_for_initialize_py(samples, source, bits):
    outcomes = run_ranks(run_documented_lines, samples / "glm", source, bits)
    assert [(o.error, o.value) for o in outcomes] == [("", 8 if bits else 0)] * 4
