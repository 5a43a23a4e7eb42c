"""from_pretrained with a cast, on a mixture of experts and a dense model of 1 GiB each."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, nbytes, prime_memory, set_cache

SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
MODELS = {
    "Mixtral": {"intermediate_size": 3584, "num_hidden_layers": 5},
    "Llama": {"intermediate_size": 4096, "num_hidden_layers": 30},
}


def write_model(name: str, folder: Path, **changes: int) -> Path:
    """With random bfloat16 weights."""
    config = getattr(transformers, f"{name}Config")(**{**SIZES, **MODELS[name], **changes})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-1, 1)
    model.save_pretrained(folder)
    return folder


def trial(way: str, folder: str) -> dict[str, Any]:
    def load(path: str) -> Any:
        cls = transformers.AutoModelForCausalLM
        if way == "lazyload":
            return lazyload.from_pretrained(cls, path, dtype=torch.float16)
        return cls.from_pretrained(path, dtype=torch.float16)

    load(f"{folder}-tiny")  # so that the imports are not measured
    prime_memory(3 << 30)
    set_cache(Path(folder), warm=True)
    with measured() as result:
        state = load(folder).state_dict()
    return {**result, "rss_bytes": result["rss_bytes"] - nbytes(state), "digest": digest(state)}


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=3).parse_args(), {}
    for name in MODELS:
        with report.scratch(options) as folder:
            write_model(
                name, folder / "model-tiny", num_hidden_layers=1, hidden_size=64, vocab_size=64
            )
            title, path = f"{name}, bfloat16 to float16, warm", write_model(name, folder / "model")
            results[name] = contest(
                options, title, "benchmarks.pretrained", ("lazyload", "transformers"), path
            )
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
