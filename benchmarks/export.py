"""Converts a Llama of 1 GiB with each scheme, beside a plain conversion and llm-compressor."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks import report, sampler
from benchmarks.measure import digest, in_fresh_process, measured, prime_memory, set_cache

TRIAL = "--trial"
# Our names, and llm-compressor's.
PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "w8a16": "W8A16", "w4a16": "W4A16"}
PLAIN, PEER, ADAPTER = "plain", "llm-compressor ", " with an adapter"
# Llama 3 8B's layers, and the least that every scheme takes, for a first run that does the imports.
SIZES = {"large": (4096, 14336, 1024, 12288), "small": (128, 128, 128, 128)}
LORA_RANK = 16


def write_model(folder: Path, width: int, inner: int, keys: int, vocabulary: int) -> None:
    """With a file for each layer, so that the peer can use all cores, and a LoRA on all of them."""
    import peft
    import torch
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=width // 128,
        num_key_value_heads=keys // 128,
        num_hidden_layers=2,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model", max_shard_size="540MB")
    lora = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")


def export(way: str, folder: Path) -> None:
    source, destination = folder / "model", folder / "out"
    if way.startswith(PEER):
        from llmcompressor import model_free_ptq

        ignore = ["lm_head", "model.embed_tokens"]
        model_free_ptq(source, destination, PRESETS[way[len(PEER) :]], ignore=ignore, device="cpu")
        return
    import lazyload

    scheme = way.split()[0]
    adapter = folder / "adapter" if way.endswith(ADAPTER) else None
    lazyload.convert(source, destination, quantize=PRESETS.get(scheme) and scheme, adapter=adapter)


def trial(way: str, root: str) -> dict[str, Any]:
    """Only the ways that need torch get a first run, whose imports would outweigh the rest."""
    if way.startswith(PEER) or way.endswith(ADAPTER):
        export(way, Path(root, "small"))
        shutil.rmtree(Path(root, "small", "out"))
    with measured() as result:
        export(way, Path(root, "large"))
    return {**result, "whole_bytes": sampler.status()["VmHWM"]}


def digest_of(folder: Path) -> int:
    from safetensors.torch import load_file

    return digest(
        {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}
    )


def main() -> None:
    parser = report.make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="measure only lazyload")
    parser.add_argument("--cold", action="store_true", help="read from the disk")
    options = parser.parse_args()
    ways = [PLAIN, *PRESETS, PLAIN + ADAPTER, f"w4a16{ADAPTER}", f"fp8-block{ADAPTER}"]
    ways += () if options.no_peers else [PEER + scheme for scheme in PRESETS]
    trials: dict[str, list[Any]] = {way: [] for way in ways}
    digests: dict[str, int] = {}
    with report.scratch(options) as root:
        for name, sizes in SIZES.items():
            write_model(root / name, *sizes)
        for way in report.alternating(ways, options.repeats):
            set_cache(root / "large", warm=not options.cold)
            prime_memory(2 << 30)
            trials[way].append(in_fresh_process("benchmarks.export", TRIAL, way, root))
            print(f"{way}: {trials[way][-1]['seconds']:.2f} s", file=sys.stderr)
            found = digest_of(root / "large" / "out")
            if digests.setdefault(way.replace(PEER, ""), found) != found:
                raise SystemExit(f"{way}: the results differ.")
            shutil.rmtree(root / "large" / "out")
    results = {way: report.summarize(runs) for way, runs in trials.items()}
    rows = [["way", "seconds", "range", "x plain", "x its peer", "MiB in all", "MiB it adds"]]
    for way, result in results.items():
        others = [results.get(other) for other in (PLAIN, PEER + way)]
        ratios = [f"{result['seconds'] / each['seconds']:.2f}" if each else "" for each in others]
        memory = [report.mib(result[key]) for key in ("whole_bytes", "rss_bytes")]
        rows.append([way, f"{result['seconds']:.2f}", report.spread(result), *ratios, *memory])
    report.print_table("1 GiB of bfloat16", rows)
    report.finish(options, results)


if __name__ == "__main__":
    print(f"\n{json.dumps(trial(*sys.argv[2:]))}") if sys.argv[1:2] == [TRIAL] else main()
