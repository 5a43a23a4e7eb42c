"""Reference answers from torch, and small checkpoints to test with."""

import errno
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import lazyload
from lazyload import lazy
from lazyload.conversion.write import write_file
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.formats.stamp import Stamp
from lazyload.formats.torch_writer import TorchWriter
from lazyload.runtime.calculate import calculate

ROOT = Path(__file__).resolve().parents[1]
IO_MODES = ["auto", "mmap", "pread", "direct"]
ROTARY = "mixins.rotary-embedding.rotary_emb.inv_freq"
LINEAR = ("query_key_value.weight", "dense.weight", "dense_h_to_4h.weight", "dense_4h_to_h.weight")


def load(path, rank=None, **options):
    """On the CPU, also on a machine with a GPU."""
    return lazyload.load_tp_checkpoint(path, rank, **{"device": "cpu", **options})


@contextmanager
def refused(*phrases):
    """The phrases must be in what lazyload says, and not just in a folder named after the test."""
    assert phrases
    with pytest.raises(lazyload.CheckpointError) as caught:
        yield caught
    message = without_test_folders(str(caught.value))
    traceback.clear_frames(caught.tb)  # or what they hold would live until the next collection
    for phrase in phrases:
        assert re.search(phrase, message, re.DOTALL), (phrase, message)


def without_test_folders(text):
    return re.sub(r"\S*/pytest-\d+/(popen-gw\d+/)?[^/\s]+", "", text)


needs_lazy_tensors = pytest.mark.skipif(not lazy.is_supported(), reason="this torch is too old")


def bytes_read():
    """By this process so far, through read and pread."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def on_progress(patch, action):
    """Calls `action` whenever the engine reports, which it does on the caller's thread."""
    for method in ("advance", "idle"):
        patch.setattr(Progress, method, lambda *_: action())


def torch_load(path):
    unsafe = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(str(path), map_location="cpu", **({"weights_only": False} if unsafe else {}))


def raw_bytes(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.numel():
        return b""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, ignore=()):
    assert set(actual) - set(ignore) == set(expected) - set(ignore)
    for name in set(expected) - set(ignore):
        a, b = actual[name], expected[name]
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        assert raw_bytes(a) == raw_bytes(b), name


def random(*shape, dtype=torch.float16, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype)


def save(payload, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(payload, str(path), **options)
    return path


def states(paths):
    """A rename keeps them, and writing a file again does not."""
    return {(status.st_ino, status.st_mtime_ns) for status in map(os.stat, paths)}


def flip_byte_of(path, tensor):
    data = bytearray(Path(path).read_bytes())
    needle = raw_bytes(tensor)
    data[data.index(needle) + len(needle) // 2] ^= 0x10
    Path(path).write_bytes(data)


def rezip(source, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """`change` returns a record's new bytes, or None to drop it."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            data = change(name.partition("/")[2], old.read(name))
            if data is not None:
                new.writestr(name, data)
    return target


def whole_glm(layers=2, hidden=32, inner=48, vocabulary=48, heads=8, seed=0):
    torch.manual_seed(seed)
    half_head = hidden // heads // 2
    tensors = {
        ROTARY: (10000 ** (-torch.arange(half_head) / half_head)).half(),
        "transformer.word_embeddings.weight": random(vocabulary, hidden),
    }
    shapes = {
        "input_layernorm": (hidden,),
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_4h_to_h": (hidden, inner),
        "mlp.dense_h_to_4h": (2 * inner, hidden),
    }
    modules = {f"layers.{n}.{name}": s for n in range(layers) for name, s in shapes.items()}
    for name, shape in {**modules, "final_layernorm": (hidden,)}.items():
        tensors[f"transformer.{name}.weight"] = random(*shape)
        tensors[f"transformer.{name}.bias"] = random(shape[0])
    return tensors


def cut(tensor, rank, degree, axis=0, parts=(1,)):
    unit = tensor.shape[axis] // sum(parts)
    fused = tensor.split([unit * part for part in parts], axis)
    return torch.cat([piece.chunk(degree, axis)[rank] for piece in fused], axis)


def glm_rank(whole, rank, degree):
    def share(name, tensor):
        if "dense_h_to_4h" in name:
            return cut(tensor, rank, degree, parts=(1, 1))
        if "query_key_value" in name or "word_embeddings" in name:
            return cut(tensor, rank, degree)
        if name.endswith(("dense.weight", "dense_4h_to_h.weight")):
            return cut(tensor, rank, degree, axis=1)
        return tensor.clone()

    return {name: share(name, tensor) for name, tensor in whole.items()}


def glm_quantized(tensors, bits):
    """GLM's arithmetic, written plainly."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith(LINEAR):
            scale = (weight.float().abs().amax(1) / (2 ** (bits - 1) - 1)).half()
            q = (weight.float() / scale.float()[:, None]).half().float().round().int()
            if bits == 4:
                q = q[:, 0::2] * 16 + q[:, 1::2] % 16
            result[name], result[f"{name}_scale"] = q.to(torch.int8), scale
    return result


def shard_path(root, rank, tag="49300"):
    return Path(root) / tag / f"mp_rank_{rank:02d}_model_states.pt"


def save_shards(root, shards, tag="49300", config=None, **extra):
    for rank, shard in enumerate(shards):
        save({"module": shard, **extra}, shard_path(root, rank, tag))
    (Path(root) / "latest").write_text(tag)
    if config:
        (Path(root) / "model_config.json").write_text(json.dumps(config))
    return root


def save_glm(root, whole, degree, **options):
    return save_shards(root, [glm_rank(whole, r, degree) for r in range(degree)], **options)


def module_of(tensors, device="cpu"):
    """A model with these names, shapes and dtypes, and no values to speak of."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        module, (*path, leaf) = root, name.split(".")
        for step in path:
            if step not in module._modules:
                module.add_module(step, torch.nn.Module())
            module = module._modules[step]
        zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        module.register_parameter(leaf, torch.nn.Parameter(zeros, tensor.is_floating_point()))
    return root


def environment(**extra):
    paths = [str(Path(lazyload.__file__).parents[1]), str(ROOT / "tests"), str(ROOT)]
    base = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    return {**base, **{key: str(value) for key, value in extra.items()}}


def python(*arguments, check=True, prefix=(), cwd=None, **variables):
    done = subprocess.run(
        [*map(str, prefix), sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
    )
    assert not check or done.returncode == 0, (done.returncode, done.stdout, done.stderr)
    return done


def cli(*arguments, **options):
    return python("-m", "lazyload", *arguments, **options)


def in_tmpfs(folder, size):
    return in_mount(folder, "tmpfs", f"size={size}")


def in_mount(folder, kind, options):
    """A command prefix that gives one process a file system of its own at `folder`."""
    script = f'mount -t {kind} -o {options} none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mounts")
    return prefix


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def torch_writer(expressions):
    return TorchWriter(expressions, Stamp("", "", 0, 1, 0, 1, None, {}, {}, frozenset(), {}), {})


def write_live(folder, expressions, buffer_bytes=32 << 20):
    """What torch reads from a file that the engine wrote, once zipfile has checked its CRCs."""
    path, reading = str(folder / "live.pt"), ReadOptions(buffer_bytes=buffer_bytes)
    write_file(path, torch_writer(expressions), reading, calculate, Progress())
    assert zipfile.ZipFile(path).testzip() is None
    return torch_load(path)["module"]


def views_of_all_strides(device="cpu"):
    wide = random(1000, 1100, dtype=torch.float32).to(device)
    numbers = random(50, 60, dtype=torch.float32).to(device)
    waves = torch.complex(numbers, numbers.flip(0))
    return {
        "plain": wide,
        "parameter": torch.nn.Parameter(numbers),
        "turned": wide.t(),
        "columns": wide[3:, 5:900],
        "few columns": wide[:, 5:50],
        "thin": wide[:, 7],
        "stepped": wide[::3, ::5],
        "expanded": wide[:, :1].expand(2, 1000, 90),
        "unfolded": numbers.unfold(1, 7, 2),
        "permuted": wide.view(10, 100, 11, 100).permute(2, 0, 3, 1),
        "conjugate": waves.conj().t(),
        "negated": waves.conj().imag,
        "empty": wide[:0],
        "scalar": wide[4, 5],
    }


def no_locks(*_):
    """`flock` on a mount that lacks it."""
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@contextmanager
def interrupted_elsewhere(is_waiting):
    """Soon after the event, a Ctrl-C goes to another thread. It must end the block."""
    has_ended, was_slept_through = threading.Event(), threading.Event()

    def interrupt():
        is_waiting.wait(60)
        if not has_ended.wait(0.3):
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not has_ended.wait(30):
            was_slept_through.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            thread.start()
            yield
    finally:
        has_ended.set()
        thread.join()
        signal.signal(signal.SIGINT, handler)
    assert not was_slept_through.is_set()


def published_model(name, *more_files):
    """The folder of a model on the hub. Files are fetched by name, since some mirrors list none."""
    from huggingface_hub import hf_hub_download

    files = "config.json", "model.safetensors", *more_files
    try:
        (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded here: {error}")
    return folder
