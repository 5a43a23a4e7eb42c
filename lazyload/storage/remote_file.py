"""One version of a remote file, and the reading of its index in few round trips."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from typing import TYPE_CHECKING, Any, Sequence

from lazyload.core.collector import with_collector
from lazyload.core.extension import native
from lazyload.core.limits import KIB
from lazyload.errors import RemoteError
from lazyload.storage.base import OpenFile, join_ranges
from lazyload.storage.client import FileClient
from lazyload.storage.http import Reply, Route
from lazyload.storage.parallel import MAX_REQUESTS, check_cancelled, parallel_map

if TYPE_CHECKING:
    from lazyload._native import Pool

HEAD_BYTES = 32 * KIB  # come with the file's size
MIN_READ_BYTES = 8 * KIB
MAX_GAP_BYTES, MAX_RUN_BYTES = 16 * KIB, 128 * KIB
KEPT_BLOCKS = 2 * MAX_REQUESTS + 8
VALIDATORS = ("etag", "last-modified")


class RemoteFile:
    """With a `commit`, the route names one version, so the servers' ETags are ignored."""

    def __init__(self, name: str, client: FileClient, pool: Pool, commit: str) -> None:
        self._name, self._client, self._pool = name, client, pool
        reply = client.request_start(HEAD_BYTES, _describes_file)
        self.head = reply.body if reply.is_success else b""
        self.nbytes = len(self.head) if reply.file_bytes is None else reply.file_bytes
        is_html = reply.headers.get("content-type", "").startswith("text/html")
        self.is_page = is_html and (reply.is_encoded or self.head.lstrip().startswith(b"<"))
        if reply.is_encoded and not self.is_page:
            raise self._compresses()
        is_endless = reply.status == 200 and reply.file_bytes is None and self.nbytes == HEAD_BYTES
        if is_endless and not self.is_page:
            raise self._ignores_ranges()
        validators = [name for name in VALIDATORS if name in reply.headers and not commit]
        self._validator_header = validators[0] if validators else ""
        self._validator = reply.headers.get(self._validator_header, "")
        self.version = commit or self._validator
        self._blocks: list[tuple[int, bytes]] = []
        self._expected: list[list[int]] = []
        self._readers: set[object] = set()

    @property
    def version_hash(self) -> int:
        """Changes with the version, as a local file's modification time does."""
        return int(hashlib.sha256(self.version.encode()).hexdigest()[:15], 16)

    def for_engine(self) -> tuple[object, ...]:
        validator = self._validator_header, self._validator.encode("latin-1")
        return self._pool, self.nbytes, *validator, self._client.route, self._on_failure

    def read(self, offset: int, nbytes: int) -> bytes:
        end = min(offset + nbytes, self.nbytes)
        if end <= offset:
            return b""
        for begin, data in [(0, self.head), *self._blocks]:
            if begin <= offset and end <= begin + len(data):
                return data[offset - begin : end - begin]
        runs = self._runs_for(offset, end)
        blocks = parallel_map(lambda run: (run[0], self._download(*run)), runs)
        kept = [block for block in blocks if len(block[1]) <= MAX_RUN_BYTES]
        self._blocks = [*kept, *self._blocks][:KEPT_BLOCKS]
        begin, data = blocks[0]
        return data[offset - begin : end - begin]

    def expect(self, offsets: Sequence[int], nbytes: int) -> None:
        runs = join_ranges(sorted(offsets), nbytes, MAX_GAP_BYTES, MAX_RUN_BYTES)
        self._expected = [[begin, min(end, self.nbytes)] for begin, end in runs]

    def open(self, reader: object) -> None:
        self._readers.add(reader)

    def close(self, reader: object) -> None:
        self._readers.discard(reader)
        if not self._readers:
            self._blocks, self._expected = [], []

    def _runs_for(self, offset: int, end: int) -> list[list[int]]:
        """What to fetch for a range that is not at hand. The first run holds it."""
        expected = self._expected
        index = bisect_right(expected, [offset, self.nbytes]) - 1
        if index >= 0 and end <= expected[index][1]:
            return expected[index : index + 2 * MAX_REQUESTS]
        if self.nbytes - offset <= HEAD_BYTES:  # a zip's directory is read from its end
            return [[max(self.nbytes - HEAD_BYTES, 0), self.nbytes]]
        return [[offset, max(end, offset + MIN_READ_BYTES)]]

    @with_collector
    def _download(self, begin: int, end: int) -> bytes:
        return native.download(self.for_engine(), begin, end - begin, check_cancelled)

    def _on_failure(
        self, route: Sequence[Any], packed: Sequence[Any], earlier: Sequence[int]
    ) -> tuple[Route, float]:
        reply = Reply.unpack(packed)
        if reply.is_encoded:
            raise self._compresses()
        validator = reply.headers.get(self._validator_header, self._validator)
        is_other = validator != self._validator or reply.file_bytes not in (None, self.nbytes)
        if reply.status == 416 or (reply.is_success and is_other):
            raise RemoteError(
                f"{self._name} was replaced while it was being read (HTTP {reply.status}, with "
                "another version or size). Load it again once nothing writes to it."
            )
        if reply.status == 200 and reply.body:
            raise self._ignores_ranges()
        return self._client.on_failure(Route(*route), reply, earlier)

    def _compresses(self) -> RemoteError:
        return RemoteError(
            f"{self._name} can't be streamed: the server sends it compressed (Content-Encoding), "
            "although plain bytes were asked for. Serve it uncompressed, or download it first."
        )

    def _ignores_ranges(self) -> RemoteError:
        return RemoteError(
            f"{self._name} can't be streamed: the server ignores Range requests (HTTP 200 in place "
            "of 206). Serve it from one that honours them, or download it first."
        )


class RemoteReader(OpenFile):
    """The readers of one file share what has been fetched, since they nest."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._token = file, object()
        file.open(self._token)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self._file.read(offset, nbytes)

    def expect(self, offsets: Sequence[int], nbytes: int) -> None:
        self._file.expect(offsets, nbytes)

    def read_each(self, offsets: Sequence[int], nbytes: int) -> list[bytes]:
        if len(offsets) > 1:  # an embedded archive leaves alone what its outer reader expects
            self.expect(offsets, nbytes)
        found = {offset: self.read(offset, nbytes) for offset in sorted(offsets)}
        return [found[offset] for offset in offsets]

    def close(self) -> None:
        self._file.close(self._token)


def _describes_file(reply: Reply) -> bool:
    if reply.status == 416:  # not even the first byte is there
        return True
    if reply.status == 206:
        is_start = reply.headers.get("content-range", "").startswith("bytes 0-")
        return is_start and reply.file_bytes is not None and bool(reply.body)
    if reply.status != 200 or reply.error:
        return False
    return bool(reply.body) or reply.file_bytes == 0
