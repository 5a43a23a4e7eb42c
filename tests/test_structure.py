"""The shape of the package. `make lint` holds the order of its layers."""

import importlib
import inspect
import pkgutil
import re

import pytest
from support import ROOT, python

import lazyload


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


def test_the_startup_hook_can_be_imported_as_a_part_of_the_package():
    python("-c", "import lazyload.patching.startup.sitecustomize")
