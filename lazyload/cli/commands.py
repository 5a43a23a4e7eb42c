"""Parses the arguments, runs a command, and words its failure."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
from typing import Sequence

import lazyload
from lazyload.cli import convert, doctor, inspect, run, verify
from lazyload.core.text import log
from lazyload.errors import CheckpointError, UsageError
from lazyload.planning.reshard import MissingRules

COMMANDS = {"run": run, "convert": convert, "inspect": inspect, "verify": verify, "doctor": doctor}


def dispatch(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lazyload",
        description="Stream, convert and verify checkpoints of any size in a few MiB of memory.",
        epilog="examples:\n" + "\n".join(c.EXAMPLES.split("\n")[0] for c in COMMANDS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lazyload {lazyload.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_arguments(
            commands.add_parser(
                name,
                help=command.SUMMARY,
                description=f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}.",
                epilog=f"examples:\n{command.EXAMPLES}",
                formatter_class=argparse.RawDescriptionHelpFormatter,
                allow_abbrev=False,  # a later flag would break an abbreviation
            )
        )
    options = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("lazyload: %(message)s"))
    log.addHandler(handler)
    try:
        status: int = COMMANDS[options.command].run(options)
        sys.stdout.flush()
        return status
    except (CheckpointError, ImportError) as error:
        shown = error.for_command_line if isinstance(error, MissingRules) else error
        print(f"lazyload: {shown}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        print("lazyload: out of memory. `lazyload doctor` shows the limits.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("lazyload: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        log.removeHandler(handler)
