"""Saving a 1.7 GiB model, from one process and from four FSDP2 ranks. Every way ends in fsync."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, prime_memory

LAYERS, WIDTH, RANKS = 16, 2048, 4


def bare_write(model: Any, folder: Path) -> None:
    with (folder / "a.raw").open("wb") as file:
        for tensor in model.state_dict().values():
            file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def gather(model: Any, folder: Path) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state)


def storage_writer(model: Any, folder: Path) -> None:
    writer = dcp.HuggingFaceStorageWriter(  # type: ignore[attr-defined]
        str(folder), save_distributed=True, enable_consolidation=True
    )
    dcp.save(model.state_dict(), storage_writer=writer)  # type: ignore[attr-defined]


ALONE: dict[str, Any] = {
    "lazyload": lazyload.save,
    "bare write": bare_write,
    "save_file": lambda model, folder: save_file(model.state_dict(), folder / "a.safetensors"),
    "torch.save": lambda model, folder: torch.save(model.state_dict(), folder / "a.pt"),
}
TOGETHER: dict[str, Any] = {
    "lazyload": lazyload.save,
    "gather and save_pretrained": gather,
    "HuggingFaceStorageWriter": storage_writer,
}


def build(layers: int, width: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 12 * width}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    if dist.is_initialized():
        fully_shard(model)
    for number, parameter in enumerate(model.to_empty(device="cpu").parameters()):
        parameter.data.fill_(number)
    return model


@contextmanager
def dirty_pages(result: dict[str, Any]) -> Iterator[None]:
    """How far the machine's unwritten pages rose. They count against a container's limit."""

    def now() -> int:
        found = re.findall(r"^(?:Dirty|Writeback): +(\d+)", Path("/proc/meminfo").read_text(), re.M)
        return sum(map(int, found)) << 10

    def watch() -> None:
        while not stopped.wait(0.01):
            result["dirty_bytes"] = max(result["dirty_bytes"], now() - before)

    stopped, before, result["dirty_bytes"] = threading.Event(), now(), 0
    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    stopped.set()
    watcher.join()


def trial(way: str, root: str, layers: str, width: str) -> dict[str, Any]:
    is_alone, folder = not dist.is_initialized(), Path(root) / "saved"
    is_first = is_alone or dist.get_rank() == 0
    barrier: Any = (lambda: None) if is_alone else dist.barrier
    dirty: dict[str, Any] = {}
    for model in (build(1, 8), build(int(layers), int(width))):  # the first is for the imports
        if is_first:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()
            prime_memory(2 * sum(each.nbytes for each in model.parameters()))
        barrier()
        with dirty_pages(dirty), measured() as result:
            (ALONE if is_alone else TOGETHER)[way](model, folder)
            for path in folder.glob("*.*") if is_first else ():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        barrier()
    files = list(folder.glob("*.safetensors")) if is_first and not is_alone else []
    saved = {name: tensor for path in files for name, tensor in load_file(path).items()}
    return {**result, **dirty, "digest": digest(saved)}


def main() -> None:
    options = report.make_comparing_parser(__doc__, repeats=3).parse_args()
    results = {}
    with report.scratch(options) as folder:
        for title, ways, ranks in ("One process", ALONE, 1), ("Four ranks", TOGETHER, RANKS):
            arguments = folder, LAYERS, WIDTH
            results[title] = contest(
                options, title, "benchmarks.save", list(ways), *arguments, ranks=ranks
            )
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
