"""Replaces functions of other libraries for a while."""

from __future__ import annotations

import inspect
import re
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence

from lazyload.errors import UsageError

_lock = threading.Lock()


def require_version(framework: ModuleType, lowest: str, below: str) -> None:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    if not numbers(lowest) <= numbers(framework.__version__) < numbers(below):
        name = framework.__name__
        raise UsageError(
            f"lazyload serves {name} from {lowest} to before {below}, and this is "
            f"{framework.__version__}. Run `pip install '{name}>={lowest},<{below}'`."
        )


def require_parameters(
    framework: ModuleType, tested: str, function: Any, names: Sequence[str]
) -> None:
    """The patched functions are private, so a later release may move them."""
    if function is None or not inspect.signature(function).parameters.keys() >= set(names):
        name = framework.__name__
        raise UsageError(
            f"{name} {framework.__version__} loads weights in a way that lazyload does not know. "
            f"Upgrade lazyload, or run `pip install '{name}=={tested}.*'`."
        )


class Patch:
    """An attribute that is replaced while any call needs it. Other threads get the original."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._users = owner, name, 0
        self._replacement: ContextVar[Callable[..., Any] | None] = ContextVar(name, default=None)

    @contextmanager
    def applied(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """`replacement` is given the original function, and its arguments by name."""
        with _lock:
            if not self._users:
                self._original = vars(self._owner)[self._name]
                setattr(self._owner, self._name, self._wrap(self._original))
            self._users += 1
        token = self._replacement.set(replacement)
        try:
            yield
        finally:
            self._replacement.reset(token)
            with _lock:
                self._users -= 1
                if not self._users:
                    setattr(self._owner, self._name, self._original)

    def _wrap(self, original: Any) -> Any:
        is_method = isinstance(original, (staticmethod, classmethod))
        function = original.__func__ if is_method else original

        @wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            replacement = self._replacement.get()
            if replacement is None:
                return function(*args, **kwargs)
            return replacement(
                function, inspect.signature(function).bind(*args, **kwargs).arguments
            )

        return type(original)(either) if is_method else either
