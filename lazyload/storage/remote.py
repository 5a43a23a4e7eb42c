"""What S3, the hub and plain HTTP share. One storage serves one opening of one URL."""

from __future__ import annotations

import hashlib
import importlib
import os
import weakref
from abc import abstractmethod
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lazyload.core.extension import native
from lazyload.core.manifest import Extent, Source
from lazyload.errors import Denied, Missing, RemoteError
from lazyload.storage import http
from lazyload.storage.base import OpenFile, Storage
from lazyload.storage.http import REDIRECTS, UNTRUSTED, Reply, Route
from lazyload.storage.link import Link
from lazyload.storage.remote_file import RemoteFile, RemoteReader

if TYPE_CHECKING:
    from lazyload._native import Pool

INSTALL_CURL = "`apt install libcurl4` or `dnf install libcurl`"
EXTRAS = {"s3": "botocore", "hub": "huggingface_hub"}
KEPT_HEADS = 64


class RemotePath(str):
    """A URL without its secrets, fit for any message. Its storage has them, and the pins."""

    storage: RemoteStorage

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class RemoteStorage(Storage):
    ca_variable = "CURL_CA_BUNDLE"
    access_advice = "Check the URL's credentials, and that its signature has not expired."

    def __init__(self, url: str, path: str, root: str, ca_file: str | None = None) -> None:
        """`path` stands for `url` from here on. Nothing above `root` is ever asked for."""
        self._url, self._path, self._root = url, path, root
        # The curl program reads these variables, and its library only the proxy's.
        bundle = ca_file or os.environ.get("CURL_CA_BUNDLE")
        self.ca_file = bundle or os.environ.get("SSL_CERT_FILE") or None
        self._ca_folder = "" if bundle else os.environ.get("SSL_CERT_DIR", "")
        self.was_reached = False
        self._files: dict[str, RemoteFile] = {}
        self._with_head: deque[RemoteFile] = deque()

    @cached_property
    def pool(self) -> Pool:
        ca_file, ca_folder = os.fsencode(self.ca_file or ""), os.fsencode(self._ca_folder)
        try:
            return native.open_pool(ca_file, ca_folder, http.STALL_SECONDS)
        except RuntimeError as error:
            raise RemoteError(
                f"{self._path} needs libcurl, which can't be loaded ({error}). Install it with "
                f"{INSTALL_CURL}."
            ) from None

    @abstractmethod
    def route(self, path: str) -> Route:
        """Which URL and headers for this file, now."""

    def edition(self) -> str:
        """What its routes already pin every file to, if anything."""
        return ""

    def fingerprint(self, path: str) -> str:
        """The same in every process that opened this URL, and free of its secrets."""
        return hashlib.sha256(ascii((self._url, str(path))).encode()).hexdigest()[:16]

    def relocate(self, reply: Reply) -> bool:
        """Takes note of a reply that says where the files are instead, if it does."""
        return False

    def forget_credentials(self) -> None:
        """The next route is to look them up afresh."""

    def refusal(self, name: str, reply: Reply) -> RemoteError:
        cause = f"({reply.summary})"
        if reply.error in UNTRUSTED:
            return RemoteError(
                f"{name} can't be read: the server's certificate is not trusted {cause}. If it "
                f"comes from an authority of your own, set {self.ca_variable} to that one's file."
            )
        if reply.status in (404, 410):
            return Missing(f"{name} does not exist {cause}. Check the URL.")
        if reply.status in (400, 401, 403):
            return Denied(f"{name} can't be read: access is denied {cause}. {self.access_advice}")
        if reply.status in REDIRECTS:
            return RemoteError(f"{name} is redirected, but never to a file {cause}. Check the URL.")
        return RemoteError(f"{name} can't be read {cause}. Check the URL, and any proxy.")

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
        extent = Extent(self.absolute(path), 0, file.nbytes, file.nbytes, file.mark)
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
            link = Link(storage, name, lambda: storage.route(name))
            file = RemoteFile(name, link, self.pool, self.edition())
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
