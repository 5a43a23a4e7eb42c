"""Checks that a framework still has the private names that lazyload relies on."""

from __future__ import annotations

import importlib
import inspect
import re
from dataclasses import dataclass
from functools import reduce
from typing import Mapping, Sequence

from lazyload.errors import UsageError


@dataclass(frozen=True)
class PrivateApi:
    """What lazyload uses of a range of a framework's versions."""

    lowest: str
    below: str
    tested: str
    # From `module:path` to the parameters of that function, or the fields of that dataclass.
    names: Mapping[str, Sequence[str]]


def require(framework: str, *apis: PrivateApi) -> PrivateApi:
    """Returns the one of `apis` that describes the installed version, or raises UsageError."""
    version = importlib.import_module(framework).__version__
    for api in apis:
        if _numbers(api.lowest) <= _numbers(version) < _numbers(api.below):
            for place, parameters in api.names.items():
                missing = _missing(place, parameters)
                if missing:
                    raise UsageError(
                        f"lazyload needs {missing}, which {framework} {version} does not have. "
                        f"Upgrade lazyload, or run `pip install '{framework}=={api.tested}.*'`."
                    )
            return api
    served = " and ".join(f"from {api.lowest} to before {api.below}" for api in apis)
    raise UsageError(
        f"lazyload serves {framework} {served}, and this is {version}. "
        f"Run `pip install '{framework}=={apis[-1].tested}.*'`."
    )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _missing(place: str, parameters: Sequence[str]) -> str | None:
    module, path = place.split(":")
    try:
        found = reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        return f"{module}.{path}"
    known = inspect.signature(found).parameters if parameters else {}  # type: ignore[arg-type]
    return next((f"{name} in {module}.{path}" for name in parameters if name not in known), None)
