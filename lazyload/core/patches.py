"""Replaces functions of other libraries for a while."""

from __future__ import annotations

import inspect
import os
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from typing import Any, Callable, Iterator

Replacement = Callable[..., Any]  # takes the original function, and then the call's arguments

_lock = threading.RLock()  # a finalizer may end a block
_is_suspended = ContextVar("is_suspended", default=False)


def _renew_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Patch:
    """A function or method that is replaced while any block needs it. The innermost block wins."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._users = owner, name, 0
        self._in_thread: ContextVar[Replacement | None] = ContextVar(name, default=None)
        self._in_process: list[Replacement] = []

    @contextmanager
    def applied(self, replacement: Replacement) -> Iterator[None]:
        """For the calling thread alone."""
        token = self._in_thread.set(replacement)
        try:
            with self._installed():
                yield
        finally:
            self._in_thread.reset(token)

    @contextmanager
    def applied_everywhere(self, replacement: Replacement) -> Iterator[None]:
        """For every thread that has no replacement of its own."""
        self._in_process.append(replacement)
        try:
            with self._installed():
                yield
        finally:
            self._in_process.remove(replacement)

    @contextmanager
    def _installed(self) -> Iterator[None]:
        with _lock:
            if not self._users:
                self._original = inspect.getattr_static(self._owner, self._name)
                self._is_inherited = self._name not in vars(self._owner)
                self._wrapper = self._wrap(self._original)
                setattr(self._owner, self._name, self._wrapper)
            self._users += 1
        try:
            yield
        finally:
            with _lock:
                self._users -= 1
                if not self._users:
                    self._restore()

    def _restore(self) -> None:
        """If the program has wrapped our function in turn, its own stays, and ours steps aside."""
        if vars(self._owner).get(self._name) is not self._wrapper:
            return
        if self._is_inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)

    def _wrap(self, original: Any) -> Any:
        is_method = isinstance(original, (staticmethod, classmethod))
        function = original.__func__ if is_method else original

        @wraps(function)
        def either(*args: Any, **kwargs: Any) -> Any:
            replacement = self._in_thread.get() or next(reversed(self._in_process), None)
            if replacement is None or _is_suspended.get():
                return function(*args, **kwargs)
            return replacement(function, *args, **kwargs)

        if isinstance(original, type):
            return _as_class(original, either)
        return type(original)(either) if is_method else either


@lru_cache(None)
def patch_of(owner: Any, name: str) -> Patch:
    """For an owner that can't be imported until the patch is needed."""
    return Patch(owner, name)


def _as_class(original: type, make: Callable[..., Any]) -> type:
    """Programs also use a class in annotations and in `isinstance`."""

    class StandIn(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    return StandIn(original.__name__, (), {"__doc__": original.__doc__, "__wrapped__": original})


@contextmanager
def unpatched() -> Iterator[None]:
    """The calling thread gets every original function."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def by_name(replacement: Replacement, *leading: Any) -> Replacement:
    """Calls `replacement(*leading, call, given)`, where `given` has all the arguments by name.

    `call(**changes)` runs the original function, with those of its arguments changed.
    """

    def bind(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        defaults = {name: each.default for name, each in bound.signature.parameters.items()}
        given = {**defaults, **bound.arguments}
        return replacement(*leading, partial(_call, function, bound), given)

    return bind


def _call(function: Any, bound: inspect.BoundArguments, /, **changes: Any) -> Any:
    bound.arguments.update(changes)
    return function(*bound.args, **bound.kwargs)
