"""What a model keeps in float32 when the rest is narrower, as far as its folder says."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, Mapping

from lazyload.core.dtypes import DTYPES, FLOAT16, DType
from lazyload.core.expression import Expression
from lazyload.errors import CheckpointError
from lazyload.formats.opaque import attributes, members
from lazyload.formats.side_files import read_line
from lazyload.layouts.base import Layout
from lazyload.layouts.corrections import DTYPE_KEYS, HF_CONFIG

FLOAT32 = DTYPES["float32"]
DIFFUSERS_MARK = "_diffusers_version"
_SETTING = r"_?keep_in_fp32_modules(_strict)?"
# The code is only searched, never run.
_ASSIGNMENT = re.compile(
    rf"^[ \t]*{_SETTING} *(?::[^=\n]{{1,200}})?= *[\[({{]([^\])}}]{{0,4096}})", re.MULTILINE
)
_CODE_FILE = re.compile(r"([A-Za-z_]\w*)\.\w+")


def kept_wide(layout: Layout, dtype: DType) -> set[str]:
    """The stored names that a cast to `dtype` should spare."""
    try:
        config = layout.settings(HF_CONFIG) if layout.root else {}
    except CheckpointError:  # it says nothing then, and opening the folder has warned of it
        return set()
    if not config or dtype.itemsize >= FLOAT32.itemsize:
        return set()
    tensors = layout.probe.tensors
    # transformers heeds the plain list only for float16.
    heeds_plain = dtype is FLOAT16 or DIFFUSERS_MARK in config
    modules = {
        module
        for is_strict, listed in _lists(layout, config)
        for module in (listed if is_strict or heeds_plain else ())
        if type(module) is str
    }
    named = {
        name
        for name, tensor in (tensors.items() if modules else ())
        if tensor.dtype.kind == "float" and is_under(name, modules)
    }
    return named | _saved_wide(tensors, config)


def is_under(name: str, modules: Iterable[str]) -> bool:
    return any(f".{each}." in f".{name}." for each in modules)


def _lists(layout: Layout, config: Mapping[str, Any]) -> Iterator[tuple[bool, Any]]:
    for key, value in config.items():
        setting = re.fullmatch(_SETTING, key)
        if setting:
            yield bool(setting[1]), members(value) or ()
    classes = [v for v in attributes(config.get("auto_map")).values() if type(v) is str]
    names = {f"{match[1]}.py" for match in map(_CODE_FILE.fullmatch, classes) if match}
    for source in map(layout.config_file, sorted(names)):
        lines = read_line(source).splitlines() if source and source.nbytes else ()
        code = "\n".join(line.partition("#")[0] for line in lines)
        for is_strict, listed in _ASSIGNMENT.findall(code):
            yield bool(is_strict), re.findall(r"""["']([^"']+)["']""", listed)


def _saved_wide(tensors: Mapping[str, Expression], config: Mapping[str, Any]) -> set[str]:
    """A model that is saved in 16 bits has few tensors in float32, and those by design."""
    parts = (config, attributes(config.get("text_config")))
    stated = [part.get(key) for part in parts for key in DTYPE_KEYS]
    if not (DIFFUSERS_MARK in config or "float16" in stated or "bfloat16" in stated):
        return set()
    wide = {name: t.nbytes for name, t in tensors.items() if t.dtype is FLOAT32}
    narrow_bytes = sum(t.nbytes for t in tensors.values() if t.dtype.itemsize < FLOAT32.itemsize)
    return set(wide) if sum(wide.values()) < narrow_bytes else set()
