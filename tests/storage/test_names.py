"""File names that come from a checkpoint or a listing."""

import pytest

from lazyload.storage.names import is_safe_name


def uses_of(name):
    """As a file to create, as a path that an index or a tag gives, and as a key in a listing."""
    return is_safe_name(name), is_safe_name(name, nested=True), is_safe_name(name, listed=True)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "./", "/", "/a", "../a", "a/..", "a/../../b", "a\0", None, 3, b"a"]
)
def test_a_name_that_leaves_its_folder_or_names_nothing_is_never_safe(name):
    assert uses_of(name) == (False, False, False)


@pytest.mark.parametrize("name", ["a.pt", ".hidden", "..a", "a b+é?#", "模型", "x" * 255])
def test_an_ordinary_name_is_always_safe(name):
    assert uses_of(name) == (True, True, True)


@pytest.mark.parametrize("name", ["a/b.pt", "./a.pt", "global_step1/", f"{'x' * 255}/{'y' * 255}"])
def test_only_a_nested_name_may_lead_through_folders(name):
    assert uses_of(name) == (False, True, False)


@pytest.mark.parametrize("name", ["\x1b[2J", "a\nb", "a\u3000b", "\udcff", "x" * 256, "é" * 128])
def test_only_a_listed_name_may_be_long_or_unprintable(name):
    assert uses_of(name) == (False, False, True)
