"""A conversion's files, shared among the processes of a job and resumed after a kill."""

from __future__ import annotations

import hashlib
import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Callable, Mapping

from lazyload.conversion.destination import file_state, read_stamp
from lazyload.conversion.outputs import Output
from lazyload.conversion.plan import Conversion
from lazyload.conversion.transaction import IsReusable, open_transaction
from lazyload.engine.progress import Progress, show_progress

Write = Callable[[Output, Progress, str], None]  # to a path, which it syncs
Checksums = Callable[[Output], Mapping[str, int]]  # those that its tensors would have


def place_in_job() -> tuple[int, int]:
    """The rank and the job's size, from torchrun's variables: a process group would need torch."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), max(int(size), 1)) if rank.isdigit() and size.isdigit() else (0, 1)


def run_job(
    conversion: Conversion, force: bool, write: Write, checksums: Checksums, progress: bool | None
) -> None:
    """A process writes its share, then any file that nobody is writing, then waits for the rest."""
    rank, size = place_in_job()
    job = _job_name(conversion.fingerprint.conversion) if size > 1 else None
    is_reusable = _reusable(conversion, checksums)
    with open_transaction(conversion.destination, force, is_reusable, job) as transaction:
        outputs, pending = conversion.outputs, transaction.pending()
        share = [output for output in outputs[rank::size] if output.name in pending]
        total_bytes, shown = sum(out.read_bytes for out in share), progress if rank == 0 else False
        with show_progress("converting", total_bytes, shown, long=True) as display:
            for chosen, wait in ((share, False), (outputs[::-1], False), (outputs, True)):
                for output in chosen:
                    transaction.write_once(output.name, partial(write, output, display), wait)
        transaction.commit()


def _job_name(conversion: str) -> str:
    """Not from MASTER_ADDR, which the hosts of one job may spell differently."""
    settings = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
    return hashlib.sha256(ascii((conversion, settings)).encode()).hexdigest()[:32]


def _reusable(conversion: Conversion, checksums: Checksums) -> IsReusable:
    """A file from another copy of a source without checksums is compared with this copy."""
    outputs, ours = {out.name: out for out in conversion.outputs}, conversion.fingerprint
    expected = lru_cache(maxsize=None)(lambda name: checksums(outputs[name]))

    @lru_cache(maxsize=None)
    def judge(name: str, path: Path, state: object) -> bool:
        stamp = read_stamp(path)
        if stamp is None or stamp.conversion != ours.conversion:
            return False
        return stamp.source_copy == ours.source_copy or expected(name).items() <= stamp.crcs.items()

    return lambda name, path: judge(name, path, file_state(path))
