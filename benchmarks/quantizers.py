"""from_pretrained with a quantizer, on a dense model of 1 GiB. Needs bitsandbytes and torchao."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

import lazyload
from benchmarks import report
from benchmarks.contest import contest, run
from benchmarks.measure import digest, measured, nbytes, prime_memory, set_cache
from benchmarks.pretrained import write_model

AUTO = transformers.AutoModelForCausalLM


def options_for(quantizer: str) -> dict[str, Any]:
    if quantizer == "bitsandbytes":
        return {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    if quantizer == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}
    return {}


def plain_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """torchao's tensors hold their codes and scales."""
    state = model.state_dict()
    for name, tensor in list(state.items()):
        if hasattr(tensor, "__tensor_flatten__"):
            del state[name]
            state.update(
                {f"{name}.{n}": getattr(tensor, n) for n in tensor.__tensor_flatten__()[0]}
            )
    return state


def trial(way: str, folder: str, quantizer: str) -> dict[str, Any]:
    def load(path: str) -> Any:
        if way == "lazyload":
            return lazyload.from_pretrained(AUTO, path, **options_for(quantizer))
        return AUTO.from_pretrained(path, **options_for(quantizer))

    load(f"{folder}-tiny")  # so that the imports are not measured
    prime_memory(3 << 30)
    set_cache(Path(folder), warm=True)
    with measured() as result:
        state = plain_tensors(load(folder))
        found = digest(state)  # or a model that only maps its file would not have been read
    return {**result, "rss_bytes": result["rss_bytes"] - nbytes(state), "digest": found}


def main() -> None:
    options, results = report.make_comparing_parser(__doc__, repeats=3).parse_args(), {}
    ways, module = ("lazyload", "transformers"), "benchmarks.quantizers"
    with report.scratch(options) as folder:
        tiny = {"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 64}
        write_model("Llama", folder / "model-tiny", **tiny)
        path = write_model("Llama", folder / "model")
        for quantizer in ("bitsandbytes", "torchao"):
            title = f"bfloat16 to int8 with {quantizer}, warm"
            results[quantizer] = contest(options, title, module, ways, path, quantizer)
    report.finish(options, results)


if __name__ == "__main__":
    run(main, trial)
