from __future__ import annotations

import argparse

from lazyload.errors import UsageError
from lazyload.patching.patch import Options
from lazyload.patching.run import become_python

SUMMARY = "run a Python script unchanged, with its checkpoints streamed"
EXAMPLES = """\
  lazyload run generate.py --load glm-130b-sat
  lazyload run --no-verify -m package.train --resume last.pt
  torchrun --nproc_per_node 4 -m lazyload run generate.py"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lazyload run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--verify", action="store_true", help="check checksums, as is the default"
    )
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip them")
    parser.add_argument("--io", help="auto, mmap, pread or direct")
    parser.add_argument("--buffer-size", metavar="SIZE", help="host memory for reads in flight")
    parser.add_argument("--progress", action="store_true", help="show progress")
    parser.add_argument("--no-progress", dest="progress", action="store_false", help="show none")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    parser.set_defaults(**Options()._asdict())


def run(options: argparse.Namespace) -> int:
    arguments = ["-m", *options.module] if options.module else []
    arguments += options.script
    if not arguments:
        raise UsageError("run needs a script, or -m and a module: lazyload run script.py ARGS...")
    chosen = Options(options.verify, options.io, options.buffer_size, options.progress)
    if (chosen.io, chosen.buffer_size) != (Options().io, Options().buffer_size):
        chosen = chosen._replace(buffer_size=chosen.reading().buffer_bytes)
    become_python(arguments, chosen)
