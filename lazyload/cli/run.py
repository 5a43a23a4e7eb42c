from __future__ import annotations

import argparse

from lazyload.api.arguments import parse_reading
from lazyload.api.options import ReadingOptions, names_in
from lazyload.cli import common
from lazyload.errors import UsageError
from lazyload.patching.run import become_python

SUMMARY = "run a Python script unchanged, with its checkpoints streamed"
EXAMPLES = """\
  lazyload run generate.py --load glm-130b-sat
  lazyload run --no-verify -m package.train --resume last.pt
  torchrun --nproc_per_node 4 -m lazyload run generate.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lazyload run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    common.add_options(parser, *names_in(ReadingOptions))
    parser.add_argument("--progress", action="store_true", default=None, help="show progress")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def run(options: argparse.Namespace) -> int:
    arguments = ["-m", *options.module] if options.module else []
    arguments += options.script
    if not arguments:
        raise UsageError("run needs a script, or -m and a module: lazyload run script.py ARGS...")
    chosen = common.read_options(options)
    become_python(arguments, {**chosen, "buffer_size": parse_reading(chosen).buffer_bytes})
