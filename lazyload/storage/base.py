"""What a kind of storage must say, and a folder in any of them."""

from __future__ import annotations

import posixpath
import re
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Callable, Collection, Iterable, Sequence, TypeVar

from lazyload.core.manifest import Source
from lazyload.errors import CheckpointError
from lazyload.storage.parallel import parallel_map

T = TypeVar("T")
U = TypeVar("U")


def join_ranges(
    offsets: Sequence[int], nbytes: int, gap_bytes: int, max_bytes: int
) -> list[list[int]]:
    """The beginning and end of each run of ranges that lie close together."""
    runs: list[list[int]] = []
    last = [0, -gap_bytes - 1]
    for offset in offsets:
        if last[0] <= offset <= last[1] + gap_bytes and offset + nbytes - last[0] <= max_bytes:
            last[1] = offset + nbytes
        else:
            last = [offset, offset + nbytes]
            runs.append(last)
    return runs


class OpenFile(ABC):
    @abstractmethod
    def read(self, offset: int, nbytes: int) -> bytes:
        """May return fewer bytes, and none at the file's end."""

    def expect(self, offsets: Sequence[int], nbytes: int) -> None:  # noqa: B027
        """Many short ranges are about to be read, and a storage may ask for them all at once."""

    def read_each(self, offsets: Sequence[int], nbytes: int) -> list[bytes]:
        """They lie inside the file."""
        self.expect(offsets, nbytes)
        return [self.read(offset, nbytes) for offset in offsets]

    def close(self) -> None:  # noqa: B027
        """For a storage that holds something open."""


class Tree(ABC):
    """Folders and files. An archive is one too: its sources lie in the files that hold it."""

    @abstractmethod
    def list(self, path: str) -> Iterable[str]:
        """The names in a folder."""

    @abstractmethod
    def stat(self, path: str) -> Source:
        """Where a file's bytes lie. Raises CheckpointError, with the cause, if there is none."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    def is_on_network(self, path: str) -> bool:
        """Whether each request costs a round trip, so that many should be made at once."""
        return False

    def lists_ahead(self, path: str) -> bool:
        """Whether a folder's listing should answer for its names, to save a round trip for each."""
        return self.is_on_network(path)

    def parent(self, path: str) -> str:
        return posixpath.dirname(path)


class Storage(Tree):
    """A tree that holds its own bytes."""

    @abstractmethod
    def open(self, path: str) -> OpenFile: ...

    def version(self, path: str) -> object:
        """A value that is the same only for this very copy of a file, unchanged."""
        return uuid.uuid4()

    def absolute(self, path: str) -> str:
        return path.rstrip("/")


class Folder:
    def __init__(self, tree: Tree, path: str) -> None:
        self.tree, self.path, self.name = tree, path, posixpath.basename(path)

    @cached_property
    def names(self) -> Collection[str]:
        return dict.fromkeys(sorted(self.tree.list(self.path)))

    @property
    def parent(self) -> Folder:
        return Folder(self.tree, self.tree.parent(self.path))

    @cached_property
    def is_on_network(self) -> bool:
        return self.tree.is_on_network(self.path)

    def subfolder(self, name: str) -> Folder | None:
        path = posixpath.join(self.path, name)
        is_folder = self._is_listed(name) is not False and self.tree.is_folder(path)
        return Folder(self.tree, path) if is_folder else None

    def file(self, name: str) -> Source:
        return self.tree.stat(posixpath.join(self.path, name))

    def has(self, name: str) -> bool:
        is_listed = self._is_listed(name)
        return self.tree.exists(posixpath.join(self.path, name)) if is_listed is None else is_listed

    def for_each(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """In order. On a network they are done at once, and the first item's error is raised."""
        items = list(items)
        if len(items) < 2 or not self.is_on_network:
            return list(map(function, items))
        return parallel_map(function, items)

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for match in (re.fullmatch(pattern, name) for name in self.names) if match]

    @cached_property
    def _lists_ahead(self) -> bool:
        return self.tree.lists_ahead(self.path)

    def _is_listed(self, name: str) -> bool | None:
        """None: ask for the name."""
        if self._lists_ahead and "/" not in name:
            with suppress(CheckpointError):  # a folder may be open to a user who can't list it
                return name in self.names
        return None
