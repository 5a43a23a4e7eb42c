"""hf://. huggingface_hub gives the token, the commit, the listing and the local cache."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Iterable, NamedTuple
from urllib.parse import quote, unquote

from lazyload.core.manifest import Source
from lazyload.core.text import log
from lazyload.errors import Denied, Missing, RemoteError, UsageError
from lazyload.storage import http
from lazyload.storage.client import FileClient, follow
from lazyload.storage.http import REDIRECTS, Reply, Route, Unavailable, route_to, with_retries
from lazyload.storage.local import LOCAL
from lazyload.storage.names import is_safe_name
from lazyload.storage.remote import WEIGHTS, RemoteStorage, require_extra

REPOSITORY = r"\w[\w.-]*(?:/\w[\w.-]*)?"
URL = rf"(({REPOSITORY})(?:@(refs/(?:pr|convert)/\w+|[^/?:@]+))?)(/[^?]*)?"


class _Commit(NamedTuple):
    hash: str
    files: frozenset[str]
    origin: str  # of the list of files, for messages


class HubStorage(RemoteStorage):
    ca_variable = "SSL_CERT_FILE and CURL_CA_BUNDLE"  # the first is for huggingface_hub
    access_advice = "Log in with `hf auth login`, or set HF_TOKEN to a token that may read it."

    def __init__(self, url: str) -> None:
        match = re.fullmatch(URL, url.partition("://")[2])
        if not match:
            raise UsageError(
                "A hub URL should look like hf://org/name[@revision][/path]. A token goes in "
                "HF_TOKEN."
            )
        root = f"hf://{match[1]}"
        require_extra("hub", root)
        from huggingface_hub import HfApi

        self.repository, self._revision = match[2], unquote(match[3] or "main")
        self._api = HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        super().__init__(url, f"{root}{match[4] or ''}".rstrip("/"), root)

    def route(self, path: str) -> Route:
        """Asked with a Range, the hub may sign a URL for that range alone."""
        from huggingface_hub.utils import build_hf_headers

        folder = f"{self._api.endpoint}/{self.repository}/resolve/{self._commit.hash}"
        headers = build_hf_headers(library_name="lazyload")
        plain = route_to(f"{folder}/{quote(self.inner(path))}")
        route = Route(plain.url, (*plain.headers, *map(": ".join, headers.items())))
        client = FileClient(self, path, lambda: route)

        def leaves(reply: Reply) -> bool:
            is_redirect = reply.status in REDIRECTS and "location" in reply.headers
            if is_redirect and "x-linked-etag" in reply.headers:  # it may be signed for GET alone
                return True
            return is_redirect and follow(path, client.route, reply).origin != route.origin

        reply = client.request_start(0, lambda reply: reply.is_success or leaves(reply))
        return client.route if reply.is_success else follow(path, client.route, reply)

    def error_for(self, name: str, reply: Reply) -> RemoteError:
        cause = f"({reply.summary})"
        if reply.code == "GatedRepo":
            return Denied(
                f"{name} is gated {cause}. Accept the terms on the page of {self.repository}. "
                f"{self.access_advice}"
            )
        if reply.code == "RevisionNotFound":
            return Missing(f"{name} has no revision {self._revision!r} {cause}. Check the URL.")
        if reply.code == "RepoNotFound" or reply.status == 401:
            return Missing(
                f"{name} does not exist, or is private {cause}. Check the name. "
                f"{self.access_advice}"
            )
        return super().error_for(name, reply)

    def list(self, path: str) -> Iterable[str]:
        prefix = f"{self.inner(path)}/".lstrip("/")
        below = (name[len(prefix) :] for name in self._commit.files if name.startswith(prefix))
        return {name.partition("/")[0] for name in below}

    def is_folder(self, path: str) -> bool:
        return bool(self.list(path)) or path == self._root

    def exists(self, path: str) -> bool:
        return self.inner(path) in self._commit.files or self.is_folder(path)

    def stat(self, path: str) -> Source:
        from huggingface_hub import try_to_load_from_cache

        name, commit = self.inner(path), self._commit
        if name not in commit.files:
            raise Missing(f"{path} does not exist in {commit.origin}. Check the URL.")
        cached = try_to_load_from_cache(self.repository, name, revision=commit.hash)
        if isinstance(cached, str):
            return replace(LOCAL.stat(cached), name=str(path))
        return super().stat(path)

    def download(self, path: str) -> str:
        """Puts a file into the local cache, and returns its path there."""
        name, commit = self.inner(path), self._commit.hash
        return str(self._api.hf_hub_download(self.repository, name, revision=commit))

    def commit_hash(self) -> str:
        return self._commit.hash

    @cached_property
    def _commit(self) -> _Commit:
        """The revision as it was when first asked for."""
        if _is_offline():
            cached = self._cached_commit("HF_HUB_OFFLINE is set")
            if cached is None:
                raise Missing(
                    f"{self._root} is not in the local hub cache, and HF_HUB_OFFLINE is set. Unset "
                    "it, or download the model first."
                )
            return cached
        try:
            return self._current_commit()
        except Unavailable as error:
            cached = self._cached_commit("the hub is not available")
            if cached is None or not self._has_weights(cached):
                raise
            log.warning(
                "%s Using the files that the local cache has of commit %s.",
                error,
                cached.hash,
            )
            return cached

    def _has_weights(self, commit: _Commit) -> bool:
        """Whether it has the URL's file, or weights in the URL's folder."""
        wanted = self.inner(self._path)
        below = (name for name in commit.files if name.startswith(f"{wanted}/".lstrip("/")))
        return wanted in commit.files or any(re.fullmatch(WEIGHTS, name) for name in below)

    def _current_commit(self) -> _Commit:
        ask = partial(
            self._api.model_info,
            self.repository,
            revision=self._revision,
            timeout=http.STALL_SECONDS,
        )
        found = with_retries(self._root, ask, _reply_of, self.error_for)
        if not re.fullmatch("[0-9a-f]{40,64}", str(found.sha)):
            raise RemoteError(f"{self._root}: the hub names no commit for it. Check HF_ENDPOINT.")
        names = (file.rfilename for file in found.siblings or ())
        is_inside = partial(is_safe_name, listed=True)
        files = frozenset(name for name in names if all(map(is_inside, name.split("/"))))
        return _Commit(str(found.sha), files, "the hub")

    def _cached_commit(self, reason: str) -> _Commit | None:
        from huggingface_hub import snapshot_download

        try:
            found = snapshot_download(
                self.repository, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return None
        paths = filter(Path.is_file, Path(found).rglob("*"))
        files = frozenset(str(path.relative_to(found)) for path in paths)
        return _Commit(Path(found).name, files, f"the local cache, and {reason}")


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _reply_of(error: Exception) -> Reply:
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, HFValidationError):
        raise UsageError(f"The name of the hub repository is not valid: {error}") from None
    response = getattr(error, "response", None)
    if response is None:
        return Reply.of_exception(error)
    headers = {name.lower(): value for name, value in response.headers.items()}
    return Reply(0, "", response.status_code, headers)
