"""In CI, a test that skips for a missing tool or sample fails."""

import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, python

TESTS = """
import pytest

def test_sample(samples): ...
def test_tool(): pytest.skip("g++ is not installed")
def test_download(): pytest.skip("a model can't be downloaded here: no file for torch")
def test_library(): pytest.importorskip("absent.torch")
def test_part_of_torch(): pytest.importorskip("torch.absent")
def test_old_torch(): pytest.skip("this torch has no float8")

@pytest.mark.skipif(True, reason="nginx is absent")
def test_marked_tool(): ...

@pytest.mark.skipif(True, reason="there is no CUDA GPU")
def test_gpu(): ...

@pytest.mark.parametrize("case", [])
def test_no_cases(case): ...

@pytest.mark.xfail
def test_known_fault(): raise ValueError
"""
MODULE = "import pytest; pytest.skip({!r}, allow_module_level=True)"
ALLOWED = {"part_of_torch", "old_torch", "gpu", "known_fault", "other_target"}
REFUSED = {"sample", "tool", "download", "marked_tool", "no_cases", "whole_module"}


@pytest.mark.parametrize("ci", ["true", ""])
def test_only_ci_refuses_skips_and_only_for_what_it_could_install(tmp_path, ci):
    tests = tmp_path / "clone" / "tests"
    tests.mkdir(parents=True)
    shutil.copy(ROOT / "tests" / "conftest.py", tests)
    (tests / "test_kinds.py").write_text(TESTS)
    (tests / "test_whole_module.py").write_text(MODULE.format("clang is not installed"))
    (tests / "test_other_target.py").write_text(MODULE.format("no vLLM; run `make test-vllm`"))
    flags = "--continue-on-collection-errors", "--junitxml=results.xml"
    done = python("-m", "pytest", *flags, cwd=tests, check=False, CI=ci)

    is_skipped = {
        re.match(r"test_(\w+)", case.get("name"))[1]: case[0].tag == "skipped"
        for case in ElementTree.parse(tests / "results.xml").iter("testcase")
    }
    assert is_skipped == {
        **dict.fromkeys(ALLOWED, True),
        **dict.fromkeys(REFUSED, not ci),
        "library": not ci or sys.version_info < (3, 10),
    }
    assert done.returncode == (1 if ci else 0)
    assert "../shared/samples are not here" in (tests / "results.xml").read_text()
