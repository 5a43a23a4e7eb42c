"""Runs the benchmarks that the docs name, and rewrites their tables there.

A page asks for one with two lines. Whatever the benchmark prints goes between them:

    <!-- figures: MODULE ARGUMENTS -->
    <!-- end of figures -->

`figures in FOLDER:` runs it in that virtual environment.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import ROOT

END = "<!-- end of figures -->"
_START = re.compile(r"^<!-- figures(?: in (\S+))?: (.*) -->$", re.M)


class Section(NamedTuple):
    page: Path
    marker: str
    environment: str | None
    command: str


def find_sections(root: Path) -> list[Section]:
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    found = [(page, match) for page in pages for match in _START.finditer(page.read_text())]
    return [Section(page, match[0], match[1], match[2]) for page, match in found]


def around(section: Section) -> tuple[str, str]:
    """The page up to the section's figures, and from their end on."""
    before, _, rest = section.page.read_text().partition(f"{section.marker}\n")
    old, end, after = rest.partition(END)
    if not end or _START.search(old) or section.marker in after:
        raise SystemExit(f"{section.page}: {section.marker} must stand once, and end with {END}")
    return f"{before}{section.marker}\n", f"{END}{after}"


def regenerate(section: Section, root: Path) -> bool:
    """A benchmark that fails leaves its page as it is."""
    python = root / section.environment / "bin/python" if section.environment else sys.executable
    if not Path(python).exists():
        print(f"{python} is missing. `make figures` installs it.", file=sys.stderr)
        return False
    module, *arguments = shlex.split(section.command)
    command = [str(python), "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode or not done.stdout.strip():
        return False
    shown = f"{section.environment}/bin/python" if section.environment else "python"
    figures = f"```sh\n{shown} -m benchmarks.{section.command}\n```\n\n{done.stdout.strip()}"
    before, after = around(section)
    section.page.write_text(f"{before}\n{figures}\n\n{after}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="only the commands that have one of these words")
    parser.add_argument("--list", action="store_true", help="show the commands, and run none")
    parser.add_argument("--environments", action="store_true", help="show those that they need")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout")
    options = parser.parse_args()
    sections, words = find_sections(options.root), set(options.words)
    if unknown := words.difference(*(section.command.split() for section in sections)):
        parser.error(f"no command has the word {min(unknown)!r}. --list shows them.")
    chosen = [each for each in sections if not words or words & set(each.command.split())]
    for section in chosen:
        around(section)
    if options.environments:
        return print(*sorted({each.environment for each in chosen if each.environment}))
    outcomes = []
    for section in chosen:
        print(f"{section.page.name}: {section.command}", flush=True)
        if not options.list:
            started, is_done = time.monotonic(), regenerate(section, options.root)
            outcomes.append((is_done, time.monotonic() - started, section.command))
    for is_done, seconds, command in outcomes:
        print(f"{'done' if is_done else 'FAILED':6} {seconds:5.0f} s  {command}")
    if not all(is_done for is_done, _, _ in outcomes):
        raise SystemExit("The tables of those that failed are still the old ones.")


if __name__ == "__main__":
    main()
