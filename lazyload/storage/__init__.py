"""Where bytes lie: list a folder, stat a file, read a range."""

from __future__ import annotations

import posixpath
from typing import Callable, Iterable

from lazyload.core.manifest import AnySource, Extent, Source
from lazyload.storage.base import Storage
from lazyload.storage.hub import HubStorage
from lazyload.storage.local import LOCAL
from lazyload.storage.remote import RemotePath
from lazyload.storage.s3 import S3Storage
from lazyload.storage.web import WebStorage

# By a URL's scheme. Any other path is local.
STORAGES: dict[str, Callable[[str], Storage]] = {
    "s3": S3Storage,
    "hf": HubStorage,
    "https": WebStorage,
    "http": WebStorage,
}


def storage_for(path: str) -> Storage:
    """A URL is opened afresh. The paths that `absolute` and `stat` give lead back to it."""
    if isinstance(path, RemotePath):
        return path.storage
    return STORAGES[scheme_of(path)](path) if scheme_of(path) in STORAGES else LOCAL


def scheme_of(path: str) -> str:
    scheme, is_url, _ = path.partition("://")
    return scheme.lower() if is_url and scheme.isalnum() else ""


def network_extents(sources: Iterable[AnySource]) -> list[Extent]:
    """Those on a network mount, whose page cache the ranks of a host share."""
    answers: dict[str, bool] = {}  # one file answers for its folder
    found = []
    for source in sources:
        for extent in source.extents if isinstance(source, Source) else ():
            if isinstance(extent.path, RemotePath):
                continue
            folder = posixpath.dirname(extent.path)
            if folder not in answers:
                answers[folder] = storage_for(extent.path).is_on_network(extent.path)
            if answers[folder]:
                found.append(extent)
    return found


def remote_versions(path: str, sources: Iterable[AnySource]) -> dict[str, str]:
    """Which version of each remote file, and of their repository, this process has pinned."""
    if not isinstance(path, RemotePath):
        return {}
    storage = path.storage
    extents = [e for source in sources if isinstance(source, Source) for e in source.extents]
    found = {
        storage.file_id(extent.path): f"{extent.file_bytes} {extent.mtime_ns}"
        for extent in extents
        if isinstance(extent.path, RemotePath)
    }
    return {**found, storage.file_id(""): storage.commit_hash()}
