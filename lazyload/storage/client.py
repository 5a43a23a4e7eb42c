"""The route to one remote file, mended as requests for it fail."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Callable, Sequence

from lazyload.core.extension import native
from lazyload.errors import RemoteError
from lazyload.storage.http import REDIRECTS, Reply, Route, retry_delay
from lazyload.storage.together import check_stopped, sleep

if TYPE_CHECKING:
    from lazyload.storage.remote import RemoteStorage

MAX_REDIRECTS = 20
MAX_RENEWALS = 5
# What servers answer to a signature that has run out.
DENIALS = (400, 401, 403, 404, 410)
STALE_CREDENTIALS = ("ExpiredToken", "TokenRefreshRequired", "InvalidAccessKeyId", "InvalidTokenId")


class Link:
    def __init__(self, storage: RemoteStorage, name: str, sign: Callable[[], Route]) -> None:
        self._storage, self._name, self._sign = storage, name, sign
        self._lock, self._has_worked = threading.Lock(), False
        self.route = self._sign()

    def ask(self, nbytes: int, is_answer: Callable[[Reply], bool]) -> Reply:
        """For the file's first bytes, or with HEAD for none."""
        route = self.route
        earlier: list[int] = []
        while True:
            reply = Reply.unpack(native.request(self._storage.pool, route, nbytes, check_stopped))
            if is_answer(reply):
                self._has_worked = self._storage.was_reached = True
                return reply
            route, delay = self.advise(route, reply, earlier)
            earlier.append(reply.status)
            sleep(delay)

    def advise(self, failed: Route, reply: Reply, earlier: Sequence[int]) -> tuple[Route, float]:
        """The next route and the seconds to wait for it. `earlier` are the statuses just before."""
        storage = self._storage
        storage.was_reached |= bool(reply.status)
        if reply.is_passing:
            attempts = 1 + sum(status not in (*REDIRECTS, *DENIALS) for status in earlier)
            return failed, retry_delay(self._name, reply, attempts, storage.was_reached)
        with self._lock:
            route = self._mend(failed, reply, earlier)
            if route is None:
                raise storage.refusal(self._name, reply)
            self.route = route
        return route, 0

    def _mend(self, failed: Route, reply: Reply, earlier: Sequence[int]) -> Route | None:
        redirects = sum(status in REDIRECTS for status in earlier)
        denials = sum(status in DENIALS for status in earlier)
        if redirects >= MAX_REDIRECTS or denials >= MAX_RENEWALS:
            return None
        if self._storage.relocate(reply) and (fresh := self._sign()) != failed:
            return fresh
        if reply.status in REDIRECTS and "location" in reply.headers:
            return follow(self._name, failed, reply)
        may_be_stale = self._has_worked or reply.code in STALE_CREDENTIALS
        if reply.status not in DENIALS or not (may_be_stale or (redirects and reply.status != 404)):
            return None
        if not denials and self.route != failed:  # another request has mended it
            return self.route
        if not denials and (fresh := self._sign()) != failed:
            return fresh
        self._storage.forget_credentials()
        fresh = self._sign()
        return None if fresh == failed else fresh


def follow(name: str, route: Route, reply: Reply) -> Route:
    try:
        return route.redirected(reply.headers["location"])
    except ValueError:
        raise RemoteError(
            f"{name} is redirected ({reply.summary}) to an address that is not valid, or from "
            "https to one that is not encrypted. Ask its publisher for a direct link."
        ) from None
