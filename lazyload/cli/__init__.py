"""The command line. Exit 0, 1 for a checkpoint at fault, 2 for usage."""

from __future__ import annotations

import sys
from typing import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    is_module = words[1:2] == ["-m"] and len(words) > 2
    if words[:1] == ["run"] and len(words) > 1 and (is_module or not words[1].startswith("-")):
        from lazyload.patching.run import become_python  # the parser takes longer to import

        become_python(words[1:], {})

    from lazyload.cli.commands import dispatch

    return dispatch(words)
