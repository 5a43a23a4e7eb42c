"""The options that the calls and the commands share: their types, defaults and meanings."""

from __future__ import annotations

import inspect
import os
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Mapping,
    NamedTuple,
    Sequence,
    TypedDict,
    TypeVar,
    Union,
    cast,
)

from lazyload.rules import Replicate, Split

if TYPE_CHECKING:
    import torch

AnyPath = Union[str, "os.PathLike[str]"]
Rules = Mapping[str, Union[Split, Replicate]]
Patterns = Union[str, Sequence[str]]
Options = Mapping[str, Any]  # as a caller gave them
Call = TypeVar("Call", bound=Callable[..., Any])


class SourceOptions(TypedDict, total=False):
    key: str | None
    rules: Rules | None
    include: Patterns | None
    exclude: Patterns | None
    rename: Mapping[str, str] | None
    variant: str | None


class ReadingOptions(TypedDict, total=False):
    verify: bool
    io: str
    buffer_size: int | str
    progress: bool | None


class LazyOptions(SourceOptions, ReadingOptions, total=False):
    world_size: int | None
    dtype: torch.dtype | str | None


class ConvertOptions(LazyOptions, total=False):
    quantize: str | None


class IterOptions(ConvertOptions, total=False):
    device: torch.device | str | int | None


class LoadOptions(IterOptions, total=False):
    group: Any
    concurrency: int | None
    timeout: float


class Option(NamedTuple):
    default: Any
    meaning: str


OPTIONS = {
    "world_size": Option(None, "the number of ranks to reshard to; 1 merges"),
    "device": Option(None, "where tensors go; by default the current CUDA device, else the CPU"),
    "dtype": Option(None, "cast floats to float16, bfloat16, float32 or float64"),
    "quantize": Option(
        None,
        "quantize the linear layers: GLM-130B's int8 or int4, or, into a folder for "
        "transformers and vLLM, fp8, fp8-block, w8a16 or w4a16",
    ),
    "key": Option(None, "where the weights sit in the payload; '' for all of it"),
    "rules": Option(None, "how tensors are split among ranks, by glob patterns"),
    "include": Option(None, "glob patterns of the stored names to take"),
    "exclude": Option(None, "glob patterns of the stored names to leave out"),
    "rename": Option(None, "regular expressions and their replacements, applied in order"),
    "variant": Option(None, "such as fp16, for model.fp16.safetensors"),
    "group": Option(None, "the process group that takes turns; by default the whole job"),
    "concurrency": Option(1, "how many ranks of a host read at once; None: not collective"),
    "timeout": Option(600, "seconds to wait for a rank that is absent or makes no progress"),
    "verify": Option(True, "check the stored checksums"),
    "io": Option("auto", "the way of reading: auto, mmap, pread or direct"),
    "buffer_size": Option("32MiB", "the most memory that reads in flight may hold"),
    "progress": Option(None, "show progress on stderr; by default if that is a terminal"),
}


def values_of(options: Options, *names: str) -> list[Any]:
    return [options.get(name, OPTIONS[name].default) for name in names]


def names_in(group: type) -> list[str]:
    return [name for name in OPTIONS if name in group.__annotations__]


def takes(group: type) -> Callable[[Call], Call]:
    """Makes a call's `**options` these, in its signature, its docstring and its TypeErrors.

    A call that has `**kwargs` in their place takes any others too.
    """
    names = names_in(group)

    def declare(function: Call) -> Call:
        *own, rest = inspect.signature(function).parameters.values()
        others = [rest] if rest.name == "kwargs" else []
        parameters = [*own, *map(_parameter, names), *others]
        signature = inspect.signature(function).replace(parameters=parameters)

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name in () if others else kwargs.keys() - signature.parameters.keys():
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}"
                )
            return function(*args, **kwargs)

        meanings = [f"    {name}: {OPTIONS[name].meaning}" for name in names]
        checked.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *meanings])
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Call, checked)

    return declare


def _parameter(name: str) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=OPTIONS[name].default)
