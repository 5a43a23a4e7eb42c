from __future__ import annotations

import argparse

from lazyload.api.verify import Finding, verify_checkpoint
from lazyload.cli import common
from lazyload.core.text import counted, printable, size

SUMMARY = "read every byte of a checkpoint against its checksums"
EXAMPLES = """\
  lazyload verify glm-130b-sat.tar.part_aa
  lazyload verify model.safetensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a checkpoint's folder, file or tar, or its URL"
    )
    common.add_options(parser, "key", "progress")


def run(options: argparse.Namespace) -> int:
    findings, skipped = verify_checkpoint(options.path, options.key, options.progress)
    for finding in findings:
        print(*_lines(finding), sep="\n")
    for name in skipped:
        print(f"skipped    {printable(name)} lies beside the checkpoint; pass its path")
    bad = sum(bool(finding.error or finding.damaged) for finding in findings)
    unchecked = sum(finding.unchecked_bytes for finding in findings)
    checked = sum(finding.nbytes for finding in findings) - unchecked
    if bad:
        print(f"\n{bad} of {counted(len(findings), 'file')} damaged. Download or copy those again.")
    elif unchecked:
        print(
            f"\n{size(unchecked)} could be read, but have no checksums, so damage there would not "
            "show. Compare the files with their publisher's hashes."
        )
    else:
        print(f"\nAll {size(checked)} in {counted(len(findings), 'file')} match their checksums.")
    return 1 if bad else 0


def _lines(finding: Finding) -> list[str]:
    name = printable(finding.name)
    if finding.error:
        return [f"DAMAGED    {finding.error}"]
    if finding.damaged:
        tensors = (f"             {printable(tensor)}" for tensor in finding.damaged)
        return [f"DAMAGED    {name}: these fail their CRC checksum:", *tensors]
    if finding.unchecked_bytes:
        share = (
            ""
            if finding.unchecked_bytes == finding.nbytes
            else f" for {size(finding.unchecked_bytes)}"
        )
        return [f"unchecked  {name} has no checksums{share}"]
    return [f"ok         {name}"]
