"""Requests for one remote file: retries, redirects, and the renewal of signatures."""

from __future__ import annotations

import threading
from typing import Callable, Sequence

from lazyload.core.collector import with_collector
from lazyload.core.extension import native
from lazyload.errors import RemoteError
from lazyload.storage.http import REDIRECTS, Reply, Route, retry_delay
from lazyload.storage.parallel import check_cancelled, sleep
from lazyload.storage.service import Service

MAX_REDIRECTS = 20
MAX_RENEWALS = 5
# What servers answer to a signature that has run out.
DENIALS = (400, 401, 403, 404, 410)
STALE_CREDENTIALS = ("ExpiredToken", "TokenRefreshRequired", "InvalidAccessKeyId", "InvalidTokenId")


class FileClient:
    def __init__(self, service: Service, name: str, sign: Callable[[], Route]) -> None:
        self._service, self._name, self._sign = service, name, sign
        self._lock, self._has_worked = threading.Lock(), False
        self.route = self._sign()

    @with_collector
    def request_start(self, nbytes: int, is_answer: Callable[[Reply], bool]) -> Reply:
        """Gets the file's first bytes, or sends HEAD if `nbytes` is 0."""
        route = self.route
        earlier: list[int] = []
        while True:
            reply = Reply.unpack(native.request(self._service.pool, route, nbytes, check_cancelled))
            if is_answer(reply):
                self._has_worked = self._service.was_reached = True
                return reply
            route, delay = self.on_failure(route, reply, earlier)
            earlier.append(reply.status)
            sleep(delay)

    def on_failure(
        self, failed: Route, reply: Reply, earlier: Sequence[int]
    ) -> tuple[Route, float]:
        """The next route and the seconds to wait for it. `earlier` are the statuses just before."""
        service = self._service
        service.was_reached |= bool(reply.status)
        if reply.is_retryable:
            # Redirects and denials have their own limits, but throttling may share their status.
            others = {*REDIRECTS, *DENIALS} - {reply.status}
            attempts = 1 + sum(status not in others for status in earlier)
            return failed, retry_delay(self._name, reply, attempts, service.was_reached)
        with self._lock:
            route = self._reroute(failed, reply, earlier)
            if route is None:
                raise service.error_for(self._name, reply)
            self.route = route
        return route, 0

    def _reroute(self, failed: Route, reply: Reply, earlier: Sequence[int]) -> Route | None:
        redirects = sum(status in REDIRECTS for status in earlier)
        denials = sum(status in DENIALS for status in earlier)
        if redirects >= MAX_REDIRECTS or denials >= MAX_RENEWALS:
            return None
        if self._service.relocate(reply) and (fresh := self._sign()) != failed:
            return fresh
        if reply.status in REDIRECTS and "location" in reply.headers:
            return follow(self._name, failed, reply)
        may_be_stale = self._has_worked or reply.code in STALE_CREDENTIALS
        if reply.status not in DENIALS or not (may_be_stale or (redirects and reply.status != 404)):
            return None
        if not denials and self.route != failed:  # another request has renewed it
            return self.route
        if not denials and (fresh := self._sign()) != failed:
            return fresh
        self._service.forget_credentials()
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
