from __future__ import annotations

import argparse
import importlib
import json
import platform
import shutil
import subprocess
import sys
from typing import Any

import lazyload
from lazyload.cli import common
from lazyload.core.extension import native
from lazyload.core.limits import GIB
from lazyload.core.text import printable, size
from lazyload.resources.gpus import describe_gpus
from lazyload.resources.memory import host_pools
from lazyload.storage.remote import EXTRAS
from lazyload.storage.service import INSTALL_CURL

SUMMARY = "check this machine: torch, the driver, the GPUs, memory limits, /dev/shm and URLs"
EXAMPLES = """\
  lazyload doctor
  lazyload doctor --json"""

MIN_SHM_BYTES = 1 * GIB  # what NCCL's manual gives containers
TORCH_IMPORT_SECONDS = 120
ASK_TORCH = """
import json, torch, torch.distributed as dist
nccl = dist.is_available() and dist.is_nccl_available()
gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
found = dict(version=torch.__version__, cuda=torch.version.cuda, nccl=nccl, gpus=gpus)
try:
    [torch.ones(1, device=index).add_(1).item() for index in range(gpus)]
    print(json.dumps(dict(found, kernel_error=None)))
except RuntimeError as error:
    print(json.dumps(dict(found, kernel_error=str(error).partition("\\n")[0])))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    pools = host_pools()
    limits = [{"limit_bytes": p.total_bytes, "free_bytes": p.free_bytes} for p in pools]
    report = {
        "python": platform.python_version(),
        "lazyload": lazyload.__version__,
        "extension": _extension(),
        "torch": _torch(),
        "driver": describe_gpus(test_copy=True),
        "host": limits[0] if limits else None,
        "cgroup": min(limits[1:], key=lambda limit: limit["free_bytes"], default=None),
        "shm": _shm(),
        "remote": {"libcurl": _libcurl(), **{extra: _extra(extra) for extra in EXTRAS}},
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        common.print_table(_rows(report), "<<")
        for remedy in _remedies(report):
            print(f"\n{remedy}")
    return 0


def _extension() -> dict[str, Any]:
    try:
        native.null_sink()
    except Exception as error:
        return {"error": str(error)}
    return {"error": None}


def _libcurl() -> dict[str, Any]:
    try:
        version, tls = native.curl_version()
    except (RuntimeError, ImportError) as error:
        return {"error": f"{error}. URLs need it: {INSTALL_CURL}"}
    return {"error": None, "version": f"{version}, with {tls or 'no TLS'}"}


def _extra(extra: str) -> dict[str, Any]:
    name = EXTRAS[extra]
    try:
        return {"error": None, "version": f"{name} {importlib.import_module(name).__version__}"}
    except Exception:
        return {"error": f"{name} can't be imported: `pip install {name}`"}


def _torch() -> dict[str, Any]:
    """In another process, since a broken torch can crash or hang on import."""
    try:
        command = [sys.executable, "-c", ASK_TORCH]
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=TORCH_IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"importing it takes over {TORCH_IMPORT_SECONDS} s"}
    if done.returncode or not done.stdout:
        return {"error": done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"}
    return {"error": None, **json.loads(done.stdout.splitlines()[-1])}


def _shm() -> dict[str, Any]:
    try:
        total, _, free = shutil.disk_usage("/dev/shm")
    except OSError:
        total = free = 0
    return {"total_bytes": total, "free_bytes": free, "too_small_for_nccl": total < MIN_SHM_BYTES}


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    torch, driver, shm = report["torch"], report["driver"], report["shm"]
    error = report["extension"]["error"]
    rows = [
        ("Python", report["python"]),
        ("lazyload", report["lazyload"]),
        ("extension", f"FAILS to import: {error}" if error else "ok"),
    ]
    if torch["error"]:
        rows.append(("torch", f"FAILS to import: {torch['error']}"))
    else:
        build = (
            f"for CUDA {torch['cuda']}, sees {torch['gpus']} GPUs"
            if torch["cuda"]
            else "without CUDA"
        )
        rows += [("torch", f"{torch['version']}, built {build}")]
        rows += [("NCCL", "in torch" if torch["nccl"] else "not in this torch")]
    rows.append(("driver", driver["error"] or f"supports CUDA {driver['cuda_version']}"))
    for gpu in driver["gpus"]:
        facts = []
        if "name" in gpu:
            memory = f"{size(gpu['free_bytes'])} free of {size(gpu['total_bytes'])}"
            facts = [gpu["name"], memory, f"display watchdog {'ON' if gpu['watchdog'] else 'off'}"]
        facts.append(f"FAILS: {gpu['error']}" if gpu["error"] else "pinned copy ok")
        rows.append((f"GPU {gpu['index']}", ", ".join(facts)))
    for key, absent in (("host", "unknown"), ("cgroup", "no limit")):
        limit = report[key]
        text = limit and f"{size(limit['free_bytes'])} free of {size(limit['limit_bytes'])}"
        rows.append((f"{key} memory", text or absent))
    rows.append(("/dev/shm", f"{size(shm['free_bytes'])} free of {size(shm['total_bytes'])}"))
    for name, found in report["remote"].items():
        label = f"{name} extra" if name in EXTRAS else name
        rows.append((label, found["error"] or found["version"]))
    return rows


def _remedies(report: dict[str, Any]) -> list[str]:
    torch, gpus = report["torch"], report["driver"]["gpus"]
    remedies = []
    if report["shm"]["too_small_for_nccl"]:
        remedies.append(
            "/dev/shm is too small for NCCL, which then dies with a bus error. Loading does not "
            "use it.\nStart the container with --shm-size=1g or more."
        )
    if any(gpu.get("watchdog") for gpu in gpus):
        remedies.append(
            "A display watchdog kills kernels that wait, such as an NCCL barrier.\nRun the display "
            "on another GPU, or stop it."
        )
    if gpus and not torch["error"] and not torch["gpus"]:
        remedies.append(
            "The driver sees GPUs, and torch does not. Install a torch built for this driver."
        )
    if torch.get("kernel_error"):
        remedies.append(
            f"torch can't run a kernel on a GPU here: {printable(torch['kernel_error'])}\nInstall "
            "a torch built for that GPU. Builds for CUDA 13 leave out the V100."
        )
    return remedies
