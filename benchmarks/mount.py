"""A folder mounted again with a delay on each request, as a network file system has."""

from __future__ import annotations

import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, NamedTuple

SOURCE = Path(__file__).with_name("slowfs.c")


class NoMount(Exception):
    """Says why this machine can't have one."""


class Traffic(NamedTuple):
    opens: int
    reads: int
    nbytes: int


def traffic(mount: Path) -> Traffic:
    return Traffic(*map(int, (mount / ".stats").read_text().split()))


@contextmanager
def slow_mount(folder: Path, milliseconds: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        program, mount = _build(Path(scratch, "slowfs")), Path(scratch, "mount")
        mount.mkdir()
        command = list(map(str, (program, folder, mount, milliseconds)))
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            while not mount.is_mount():
                if server.poll() is not None:
                    raise NoMount(f"FUSE can't be mounted here: {server.communicate()[1].strip()}")
                time.sleep(0.01)
            try:
                yield mount
            finally:
                server.terminate()


def _build(program: Path) -> Path:
    try:
        query = ["pkg-config", "--cflags", "--libs", "fuse3 >= 3.12"]
        flags = subprocess.check_output(query, text=True)
    except (OSError, subprocess.CalledProcessError):
        raise NoMount("FUSE 3.12 is absent: install libfuse3-dev, fuse3 and pkg-config") from None
    subprocess.run(["cc", "-O2", SOURCE, "-o", program, *shlex.split(flags)], check=True)
    return program
