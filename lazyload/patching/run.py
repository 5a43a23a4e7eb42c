"""`lazyload run` becomes Python itself, which enters the patch before it runs the script.

So argv, `__main__`, tracebacks, signals and the exit code are Python's own, and the processes that
the script starts find the patch in their environment.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn, Sequence

from lazyload.core import totals
from lazyload.patching.libraries import patched

if TYPE_CHECKING:
    from lazyload.api.options import Options

# The first process's pid, the address of the totals, the options, and for sitecustomize.py the
# prefix of the Python that has lazyload.
VARIABLE = "LAZYLOAD_RUN"
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_TRUTHS = {"True": True, "False": False, "None": None}
_patch = ExitStack()


def become_python(arguments: Sequence[str], options: Options) -> NoReturn:
    import subprocess

    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    environment = dict(os.environ)
    if sys.flags.ignore_environment:  # those flags would hide PYTHONPATH too
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
        isolated = ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
        flags = [new for old in flags for new in {"-E": [], "-I": isolated}.get(old, [old])]
    paths = [STARTUP, *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    settings = ",".join(f"{name}={value}" for name, value in options.items())
    environment[VARIABLE] = f"{os.getpid()} - {settings} {sys.prefix}"
    os.execve(sys.executable, [sys.executable, *flags, *arguments], environment)


def start_patch() -> None:
    """In each process of the job. The first one keeps the totals, and prints them at its end."""
    pid, address, *rest = os.environ[VARIABLE].split(" ")
    if int(pid) == os.getpid():
        os.environ[VARIABLE] = " ".join([pid, totals.create(), *rest])
        atexit.register(_print_totals, int(pid))
    else:
        totals.join(address)
    atexit.register(_patch.close)  # the first to be registered runs last
    settings = (setting.split("=") for setting in rest[0].split(",") if setting)
    _patch.enter_context(patched({name: _TRUTHS.get(value, value) for name, value in settings}))


def _print_totals(pid: int) -> None:
    if os.getpid() == pid and sys.stderr is not None:
        with suppress(OSError, ValueError):  # the script may have closed it
            sys.stderr.write(f"lazyload: {totals.summary()}\n")
            sys.stderr.flush()
