"""Waits for the program to import a module, without importing it."""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, Callable, Iterator, Mapping

Actions = Mapping[str, Callable[[ModuleType], object]]


@contextmanager
def after_import(actions: Actions) -> Iterator[None]:
    """Calls each action with its module, now or as soon as the module's own code has run."""
    finder = _Finder(dict(actions))
    sys.meta_path.insert(0, finder)
    try:
        for name in actions:
            if sys.modules.get(name) is not None:
                finder.act(name, sys.modules[name])
        yield
    finally:
        finder.waiting.clear()
        with suppress(ValueError):  # the program may have replaced the list
            sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, waiting: dict[str, Callable[[ModuleType], object]]) -> None:
        self.waiting = waiting
        self._asking: set[str] = set()  # the import system holds a lock around find_spec

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def act(self, name: str, module: ModuleType) -> None:
        action = self.waiting.pop(name, None)
        if action:
            action(module)


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.act(name, module)
