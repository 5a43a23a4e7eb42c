"""The shape of the package. `make lint` holds the order of its layers."""

import importlib
import inspect
import pkgutil
import re

import pytest
from support import ROOT, python

import lazyload

TARGET = "world_size=None dtype=None quantize=None key=None rules=None"
READING = "verify=True io='auto' progress=None"
LOADING = f"rank=None device=None {TARGET} {READING}"
TURNS = "group=None concurrency=1 timeout=600"
# What programs may rely on, since a release had it.
RELEASED = {
    "lazyload:load_tp_checkpoint": f"path {LOADING} {TURNS}",
    "lazyload:load_into": f"model path {LOADING} {TURNS} strict=True",
    "lazyload:iter_tensors": f"path {LOADING}",
    "lazyload:open_checkpoint": "path key=None rules=None",
    "lazyload:convert": f"source destination {TARGET} {READING} format='safetensors' "
    "max_shard_size=None force=False",
    "lazyload:LoadReport": "missing_keys unexpected_keys",
    "lazyload.errors:CheckpointError": "message",
    "lazyload.rules:Split": "axis parts=(1,)",
    "lazyload.rules:Unsettled": "reason",
    "lazyload.layouts.base:Layout": "folder query",
    "lazyload.layouts.base:by_heads": "heads source parts=(1,)",
    "lazyload.layouts.base:count_ranks": "folder found file_name recorded",
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_keep_their_arguments(path):
    module, name = path.split(":")
    arguments = inspect.signature(getattr(importlib.import_module(module), name)).parameters
    found = [n if a.default is a.empty else f"{n}={a.default!r}" for n, a in arguments.items()]
    assert set(RELEASED[path].split()) <= set(found)
    required = [argument for argument in RELEASED[path].split() if "=" not in argument]
    assert required == [argument for argument in found if "=" not in argument]


def test_no_folder_is_crowded():
    for marker in (ROOT / "lazyload").rglob("__init__.py"):
        modules = list(marker.parent.glob("*.py"))
        assert len(modules) <= (6 if marker.parent.name == "lazyload" else 20), marker.parent


def test_no_module_hides_behind_a_name_in_its_package():
    for found in pkgutil.walk_packages(lazyload.__path__, "lazyload."):
        package, _, name = found.name.rpartition(".")
        attribute = getattr(importlib.import_module(package), name, None)
        assert attribute is None or inspect.ismodule(attribute), found.name


def test_importing_lazyload_imports_no_torch():
    printed = python("-c", "import sys, lazyload.cli; print('torch' in sys.modules)").stdout
    assert printed == "False\n"


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (r"\bPy[A-Z_]", r"python/.*"),
        (r"\bcu[A-Z]", r"driver(_api)?\..pp"),
        (r"\bcurl_(easy|multi|slist|global)", r"remote/(curl|curl_api|connection)\..pp"),
    ],
    ids=["Python", "CUDA", "libcurl"],
)
def test_a_librarys_functions_are_called_from_one_place(names, files):
    csrc = ROOT / "csrc"
    users = [path for path in csrc.rglob("*.?pp") if re.search(names, path.read_text())]
    assert users
    assert [path for path in users if not re.fullmatch(files, str(path.relative_to(csrc)))] == []
