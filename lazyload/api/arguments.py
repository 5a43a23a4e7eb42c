"""The callers' arguments, checked once."""

from __future__ import annotations

import operator
import os
import re
from typing import TYPE_CHECKING, Any, Iterable, Mapping

from lazyload.api.options import (
    AnyPath,
    Options,
    Patterns,
    Rules,
    SourceOptions,
    names_in,
    values_of,
)
from lazyload.core.dtypes import DTYPES
from lazyload.core.limits import KIB, MAX_RANKS, MAX_TENSOR_BYTES
from lazyload.engine.engine import IO_MODES, ReadOptions
from lazyload.errors import CheckpointError, UsageError
from lazyload.planning.selection import Selection
from lazyload.planning.specs import Target
from lazyload.quantization import GLM_SCHEMES, SCHEMES
from lazyload.quantization.compressed import COMPRESSED_SCHEMES
from lazyload.rules import Replicate, Rule, RuleIndex, Split
from lazyload.storage import STORAGES, scheme_of, storage_for

if TYPE_CHECKING:
    from lazyload.planning.catalog import Catalog

MIN_BUFFER_BYTES = 64 * KIB
HUB_NAME = r"\w[\w-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.safetensors)"
CAST_NAMES = {
    **{name: name for name, dtype in DTYPES.items() if dtype.kind == "float"},
    **{"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"},
}


def parse_target(options: Options) -> Target:
    world_size, dtype, quantize = values_of(options, "world_size", "dtype", "quantize")
    if world_size is not None and not 1 <= parse_integer("world_size", world_size) <= MAX_RANKS:
        raise UsageError(f"world_size must be from 1 to {MAX_RANKS}, not {world_size}.")
    if quantize is not None:
        check_choice("quantize", quantize, tuple(SCHEMES))
    name = str(dtype).rpartition("torch.")[2]
    if dtype is not None and name not in CAST_NAMES:
        raise UsageError(
            f"dtype must be float16, bfloat16, float32 or float64, not {dtype}. "
            "For integer weights, use quantize."
        )
    return Target(
        None if world_size is None else int(world_size),
        None if dtype is None else DTYPES[CAST_NAMES[name]],
        SCHEMES[quantize] if quantize else None,
    )


def parse_load_target(options: Options) -> Target:
    quantize = options.get("quantize")
    if quantize in tuple(COMPRESSED_SCHEMES):
        raise UsageError(
            f"quantize={quantize!r} makes a folder for transformers and vLLM, and a load takes "
            f"only int8 or int4. Write the folder with `lazyload convert SOURCE DEST --quantize "
            f"{quantize}`."
        )
    if quantize is not None:
        check_choice("quantize", quantize, tuple(GLM_SCHEMES))
    return parse_target(options)


def parse_reading(options: Options) -> ReadOptions:
    verify, io, buffer_size = values_of(options, "verify", "io", "buffer_size")
    check_choice("io", io, IO_MODES)
    buffer_bytes = parse_size("buffer_size", buffer_size)
    if buffer_bytes < MIN_BUFFER_BYTES:
        raise UsageError(f"buffer_size must be at least 64KiB, not {buffer_size!r}.")
    return ReadOptions(verify, io, min(buffer_bytes, MAX_TENSOR_BYTES))


def parse_size(option: str, value: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(value).strip().upper())
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ") if match else 0
    if not match or float(match[1]) * unit < 1:
        raise UsageError(f"{option} must be a size such as 5GB or 500MiB, not {value!r}.")
    return int(float(match[1]) * unit)


def parse_turns(options: Options) -> tuple[int | None, float]:
    concurrency, timeout = values_of(options, "concurrency", "timeout")
    if concurrency is not None and parse_integer("concurrency", concurrency) < 1:
        raise UsageError(f"concurrency must be at least 1, or None, not {concurrency}.")
    if not (isinstance(timeout, (int, float)) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return concurrency, timeout


def open_catalog(
    path: AnyPath,
    options: Options,
    probe_shard: int = 0,
    may_be_empty: bool = False,
    takes_packed: bool = False,
) -> Catalog:
    # Only now, since a patched torch.load needs this module and no layout.
    from lazyload.layouts import open_layout
    from lazyload.layouts.base import Query
    from lazyload.planning.catalog import Catalog

    key, rules, include, exclude, rename, variant = values_of(options, *names_in(SourceOptions))
    table, absolute = parse_rules(rules), parse_source(path)
    selection = Selection(
        None if include is None else parse_patterns("include", include),
        parse_patterns("exclude", exclude or ()),
        parse_rename(rename),
    )
    if not (variant is None or re.fullmatch(r"[\w.-]+", str(variant))):
        raise UsageError(f"variant must be a word such as 'fp16', not {variant!r}.")
    layout = open_layout(
        absolute, Query(key, probe_shard, variant, may_be_empty, {} if takes_packed else None)
    )
    return Catalog(absolute, layout, table, selection)


def parse_patterns(option: str, value: Patterns) -> tuple[str, ...]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    patterns = tuple(value) if is_many else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"{option} must be a glob pattern, or a list of them, not {value!r}.")
    return tuple(map(str, patterns))


def parse_rename(rename: Mapping[str, str] | None) -> tuple[tuple[re.Pattern[str], str], ...]:
    if rename is None:
        return ()
    if not (isinstance(rename, Mapping) and all(isinstance(new, str) for new in rename.values())):
        raise UsageError(f"rename must be a dict from regular expressions to text, not {rename!r}.")
    try:
        return tuple((re.compile(pattern), new) for pattern, new in rename.items())
    except (re.error, TypeError) as error:
        raise UsageError(f"rename holds a regular expression that is not valid: {error}.") from None


def parse_rules(rules: Rules | None) -> RuleIndex[Rule]:
    if rules is not None and not isinstance(rules, Mapping):
        raise UsageError("rules must be a dict from glob patterns to Split(axis) or Replicate().")
    for pattern, rule in (rules or {}).items():
        if not (isinstance(pattern, str) and isinstance(rule, (Split, Replicate))):
            raise UsageError(
                f"rules maps glob patterns to Split(axis) or Replicate(), not {pattern!r} to "
                f"{rule!r}."
            )
    return RuleIndex(rules or {})


def parse_integer(option: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{option} must be an integer, not {value!r}.") from None


def parse_path(path: AnyPath) -> str:
    """A URL comes back without its secrets."""
    text = os.fsdecode(path)
    scheme, collapsed = scheme_of(text), text.partition(":/")[0]
    if scheme and scheme not in STORAGES:
        known = ", ".join(f"{name}://" for name in STORAGES)
        raise UsageError(f"{scheme}:// URLs can't be read. Pass a local path, or one of {known}.")
    if not scheme and collapsed != text and collapsed in STORAGES and not os.path.lexists(text):
        raise UsageError(
            f"Pass a {collapsed}:// URL as a str, since a Path drops one of its slashes."
        )
    return storage_for(text).absolute(text)


def check_local(option: str, path: AnyPath) -> None:
    scheme = scheme_of(os.fsdecode(path))
    if scheme:
        raise UsageError(f"{option} must be a local path, not a URL ({scheme}://).")


def parse_source(path: AnyPath) -> str:
    text, absolute = os.fsdecode(path), parse_path(path)
    if re.fullmatch(HUB_NAME, text) and not os.path.lexists(text.partition("/")[0]):
        raise CheckpointError(
            f"{absolute} does not exist (no such file or folder). For the model of that name on "
            f"the Hugging Face hub, pass hf://{text}."
        )
    return absolute


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
