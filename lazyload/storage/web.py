"""http:// and https://. A server lists nothing, so a file's neighbours are asked for by name."""

from __future__ import annotations

import re
import string
from functools import cached_property
from itertools import product
from typing import Iterable, Iterator
from urllib.parse import quote, unquote

from lazyload.errors import Missing, UsageError
from lazyload.storage.http import Route, route_to
from lazyload.storage.remote import WEIGHTS, RemoteStorage

PART = r"(.*(?:[._-]|part))([a-z]{2,4}|[0-9]{1,6})"
NUMBERED_SHARD = r".*-[0-9]+-of-[0-9]+\.[^/]*"


class WebStorage(RemoteStorage):
    """The URL's query and user part go with each file of its folder, and nowhere else."""

    def __init__(self, url: str) -> None:
        try:
            self._given = route_to(url)
        except ValueError:  # the URL is not shown, since nothing tells which part is secret
            raise UsageError(
                "The URL is not valid. It should look like https://host/folder/file, with any "
                "/, ? or # in a password percent-encoded."
            ) from None
        address, mark, query = self._given.url.partition("?")
        self._query = mark + query
        folder, _, name = address.rpartition("/")
        if not name or address.count("/") < 3:
            raise UsageError(
                f"{address} names no file, and HTTP can't list a folder. Pass the URL of a weights "
                "file, of a shard index, or of the first part of a tar."
            )
        self._name = unquote(name).replace("/", "%2F")
        super().__init__(url, f"{folder}/{self._name}", folder)

    def route(self, path: str) -> Route:
        if path == self._path:
            return self._given
        name = quote(self.inner(path), errors="replace")
        return Route(f"{self._root}/{name}{self._query}", self._given.headers)

    def list(self, path: str) -> Iterable[str]:
        return self._names if self.is_folder(path) else ()

    def is_folder(self, path: str) -> bool:
        return path.rstrip("/") == self._root.rstrip("/")

    def exists(self, path: str) -> bool:
        """A file that is known to be needed is left to `stat`, which says why it can't be had."""
        if path in (self._path, self._root) or re.fullmatch(NUMBERED_SHARD, path):
            return True
        if re.fullmatch(WEIGHTS, path) and not self._name.endswith(".json"):
            return False  # only an index brings other weights with it
        return self.has_file(path) and not self.file(path).is_page  # some say 200 to anything

    @cached_property
    def _names(self) -> set[str]:
        """The file and, if it is a part of a tar, the parts around it."""
        names = {self._name}
        part = re.fullmatch(PART, self._name)
        if not part or not (".tar" in part[1] or re.fullmatch("a+|0+1?", part[2])):
            return names
        for suffix in _suffixes(part[2]):
            name = part[1] + suffix
            if self.exists(f"{self._root}/{name}"):
                names.add(name)
            elif name > self._name:
                break
            elif suffix.strip("0"):  # some tools count from 1
                raise Missing(f"{self._root}/{name} does not exist. Check the URL.")
        return names


def _suffixes(like: str) -> Iterator[str]:
    alphabet = string.digits if like.isdigit() else string.ascii_lowercase
    return map("".join, product(alphabet, repeat=len(like)))
