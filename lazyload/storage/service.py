"""What a request must know of S3, the hub or a web server: its routes, and its errors."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING

from lazyload.core.extension import native
from lazyload.errors import Denied, Missing, RemoteError
from lazyload.storage import http
from lazyload.storage.http import REDIRECTS, UNTRUSTED, Reply, Route

if TYPE_CHECKING:
    from lazyload._native import Pool

INSTALL_CURL = "`apt install libcurl4` or `dnf install libcurl`"


class Service(ABC):
    ca_variable = "CURL_CA_BUNDLE"
    access_advice = "Check the URL's credentials, and that its signature has not expired."

    def __init__(self, path: str, ca_file: str | None) -> None:
        self._path = path
        # The curl program reads these variables, and its library only the proxy's.
        bundle = ca_file or os.environ.get("CURL_CA_BUNDLE")
        self.ca_file = bundle or os.environ.get("SSL_CERT_FILE") or None
        self._ca_folder = "" if bundle else os.environ.get("SSL_CERT_DIR", "")
        self.was_reached = False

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

    def relocate(self, reply: Reply) -> bool:
        """Whether the reply says that the files are elsewhere. Later routes then lead there."""
        return False

    def forget_credentials(self) -> None:  # noqa: B027
        """Makes the next route look them up again."""

    def error_for(self, name: str, reply: Reply) -> RemoteError:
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
