"""Each scheme's perplexity on published models, on the text of Python's own help topics."""

from __future__ import annotations

import math
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import lazyload
from benchmarks import report
from lazyload.quantization.compressed import COMPRESSED_SCHEMES

MODELS = ["EleutherAI/pythia-160m"]  # its widths are multiples of 128, so every layer is taken
WINDOW = 512


def perplexity(path: str | Path, windows: torch.Tensor) -> float:
    """In float32, so that only the scheme rounds. The fp8 schemes round the activations too."""
    model, keys = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    if any(keys.values()):
        raise SystemExit(f"transformers did not open {path} cleanly: {keys}")
    with torch.no_grad():
        losses = [float(model(each[None], labels=each[None]).loss) for each in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names on the hub")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, evenly spread")
    options = parser.parse_args()
    results: dict[str, dict[str, float]] = {}
    for name in options.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(
            "".join(topics[key] for key in sorted(topics)), return_tensors="pt"
        ).input_ids
        windows = ids[0].unfold(0, WINDOW, ids.shape[1] // options.windows)[: options.windows]
        results[name] = {"original": perplexity(name, windows)}
        with report.scratch(options) as folder:
            for scheme in COMPRESSED_SCHEMES:
                lazyload.convert(f"hf://{name}", folder / "out", quantize=scheme)
                results[name][scheme] = perplexity(folder / "out", windows)
                shutil.rmtree(folder / "out")
    rows = [[name, *(f"{value:.2f}" for value in own.values())] for name, own in results.items()]
    report.print_table("Perplexity", [["model", "original", *COMPRESSED_SCHEMES], *rows])
    report.finish(options, results)


if __name__ == "__main__":
    main()
