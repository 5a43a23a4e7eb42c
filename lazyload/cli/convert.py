from __future__ import annotations

import argparse
import os

from lazyload.api.convert import convert
from lazyload.cli import common
from lazyload.conversion.outputs import WRITERS
from lazyload.core.text import size

SUMMARY = "write a checkpoint as safetensors or .pt, resharded, cast or quantized"
EXAMPLES = """\
  lazyload convert model.pt model.safetensors
  lazyload convert glm-130b-sat.tar.part_aa glm-int4 --world-size 4 --quantize int4 --format pt
  lazyload convert llama-2-70b merged --world-size 1 --max-shard-size 5GB
  lazyload convert run/checkpoint-500 served --config base --adapter lora
  torchrun --nproc_per_node 4 -m lazyload convert glm-130b-sat glm-tp4 --world-size 4

If it is interrupted, run the same command again: it keeps the finished files."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint's folder, file or tar")
    parser.add_argument("dest", metavar="DEST", help="a .safetensors file, or a folder")
    parser.add_argument("--adapter", metavar="FOLDER", help="a peft LoRA to merge in")
    parser.add_argument(
        "--config", metavar="FOLDER", help="a config and tokenizer for weights that have none"
    )
    common.add_options(parser, *common.WEIGHTS_OPTIONS)
    parser.add_argument(
        "--format", choices=WRITERS, default="safetensors", help="default: %(default)s"
    )
    parser.add_argument(
        "--max-shard-size", metavar="SIZE", help="cut one rank into files, with an index"
    )
    parser.add_argument("--force", action="store_true", help="replace a checkpoint at DEST")
    common.add_options(parser, "verify", "buffer_size", "progress")


def run(options: argparse.Namespace) -> int:
    paths = convert(
        options.source,
        options.dest,
        adapter=options.adapter,
        config=options.config,
        format=options.format,
        max_shard_size=options.max_shard_size,
        force=options.force,
        **common.read_options(options),
    )
    if os.environ.get("RANK", "0") == "0":
        common.print_table([(str(path), size(path.stat().st_size)) for path in paths], "<>")
    return 0
