"""What S3, the hub and plain HTTP share. One storage serves one opening of one URL."""

from __future__ import annotations

import hashlib
import importlib
import weakref
from collections import deque
from typing import Any

from lazyload.core.manifest import Extent, Source
from lazyload.errors import Denied, Missing, RemoteError
from lazyload.storage.base import OpenFile, Storage
from lazyload.storage.client import FileClient
from lazyload.storage.remote_file import RemoteFile, RemoteReader
from lazyload.storage.service import Service

EXTRAS = {"s3": "botocore", "hub": "huggingface_hub"}
KEPT_HEADS = 64
WEIGHTS = r".*\.(safetensors|bin|pt|pth|ckpt)"


class RemotePath(str):
    """A URL without its secrets, fit for any message. Its storage keeps the secrets."""

    storage: RemoteStorage

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class RemoteStorage(Service, Storage):
    def __init__(self, url: str, path: str, root: str, ca_file: str | None = None) -> None:
        """`path` stands for `url` from here on. Nothing above `root` is ever asked for."""
        super().__init__(path, ca_file)
        self._url, self._root = url, root
        self._files: dict[str, RemoteFile] = {}
        self._with_head: deque[RemoteFile] = deque()

    def commit_hash(self) -> str:
        """The version that the routes name for every file, if they name one."""
        return ""

    def file_id(self, path: str) -> str:
        """The same in every process that opened this URL, and free of its secrets."""
        return hashlib.sha256(ascii((self._url, str(path))).encode()).hexdigest()[:16]

    def absolute(self, path: str) -> str:
        carried = RemotePath(self._path if path == self._url else path.rstrip("/"))
        carried.storage = self
        return carried

    def parent(self, path: str) -> str:
        """A doubled slash is a part of a key, and stays."""
        above = path.rpartition("/")[0]
        if path == self._root:
            return str(path)
        return f"{above}/" if above.endswith("/") else above

    def is_on_network(self, path: str) -> bool:
        return True

    def lists_ahead(self, path: str) -> bool:
        return False

    def stat(self, path: str) -> Source:
        file = self.file(path)
        extent = Extent(self.absolute(path), 0, file.nbytes, file.nbytes, file.version_hash)
        return Source(str(path), file.nbytes, (extent,))

    def open(self, path: str) -> OpenFile:
        return RemoteReader(self.file(path))

    def version(self, path: str) -> object:
        version = self.file(path).version
        return (str(path), version) if version else super().version(path)

    def file(self, path: str) -> RemoteFile:
        """As it was when it was first asked for."""
        name = str(path)
        if name not in self._files:
            self.inner(name)
            # Without a cycle, the connections close as soon as the last path is gone.
            storage = weakref.proxy(self)
            client = FileClient(storage, name, lambda: storage.route(name))
            file = RemoteFile(name, client, self.pool, self.commit_hash())
            self._with_head.append(self._files.setdefault(name, file))
            if len(self._with_head) > KEPT_HEADS:
                self._with_head.popleft().head = b""
        return self._files[name]

    def has_file(self, path: str) -> bool:
        """Servers deny what is absent to a user who may not list it."""
        try:
            self.file(path)
        except (Missing, Denied):
            return False
        return True

    def inner(self, path: str) -> str:
        """What follows the root."""
        inner = path[len(self._root) + 1 :]
        if not f"{path}/".startswith(f"{self._root}/") or ".." in inner.split("/"):
            raise Missing(f"{path} lies outside {self._root}, so it is not read.")
        return inner


def require_extra(extra: str, path: str) -> None:
    try:
        importlib.import_module(EXTRAS[extra])
    except ImportError:
        raise RemoteError(
            f"{path} needs {EXTRAS[extra]}, which can't be imported. Run `pip install "
            f"{EXTRAS[extra]}`, or install lazyload with its `{extra}` extra."
        ) from None
