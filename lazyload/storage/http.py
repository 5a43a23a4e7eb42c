"""Routes and replies, and which of HTTP's faults are worth a retry."""

from __future__ import annotations

import re
import string
import time
from base64 import b64encode
from http import HTTPStatus
from itertools import count
from random import SystemRandom
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from lazyload.core.collector import with_collector
from lazyload.core.text import log
from lazyload.errors import RemoteError
from lazyload.storage.parallel import sleep

MAX_ATTEMPTS = 8  # in a row, without a byte of progress
MAX_FIRST_ATTEMPTS = 3  # for a server that has never answered
FIRST_DELAY_SECONDS = 0.25
MAX_RETRY_AFTER_SECONDS = 300
STALL_SECONDS = 15.0

REDIRECTS = (301, 302, 303, 307, 308)
# libcurl's errors.
NO_CONNECTION, TIMED_OUT, BAD_CERTIFICATE = 7, 28, 60
UNREACHED = (5, 6, NO_CONNECTION, TIMED_OUT, 35)
UNTRUSTED = (51, BAD_CERTIFICATE, 77)
UNUSABLE = (1, 3, 4)  # the protocol, the URL, or this build of libcurl
# S3 and its relatives send these with status 400 or 403, although a later attempt may succeed.
RETRYABLE_CODE = (
    r".*(Throttl|TooManyRequests|LimitExceeded|ThroughputExceeded).*|SlowDown"
    r"|RequestTimeout(Exception)?|PriorRequestNotComplete"
)
T = TypeVar("T")


class Unavailable(RemoteError):
    """The server can't be reached, or is still failing after every retry."""


class Route(NamedTuple):
    """How to ask for a file now. Both parts may hold secrets."""

    url: str
    headers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "Route(...)"

    @property
    def origin(self) -> tuple[str, str | None, int]:
        parts = urlsplit(self.url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    def redirected(self, location: str) -> Route:
        """Headers stay with their server. Raises ValueError for a place that is not to be asked."""
        route = route_to(urljoin(self.url, quote(location, string.punctuation, "latin-1")))
        if route.origin[0] not in ("https", self.origin[0]):
            raise ValueError
        return Route(route.url, self.headers) if route.origin == self.origin else route


def route_to(url: str) -> Route:
    """Raises ValueError, whose text may quote a secret, for a URL that is not valid."""
    parts = urlsplit(url)
    user, has_user, host = parts.netloc.rpartition("@")
    if not parts.hostname or parts.port == 0:
        raise ValueError
    path, query = (quote(text, string.punctuation) for text in (parts.path, parts.query))
    login = unquote_to_bytes(user if ":" in user else f"{user}:")
    return Route(
        f"{parts.scheme}://{host}{path}{'?' if query else ''}{query}",
        (f"Authorization: Basic {b64encode(login).decode()}",) if has_user else (),
    )


class Reply(NamedTuple):
    error: int = 0  # libcurl's
    error_text: str = ""
    status: int = 0
    headers: Mapping[str, str] = {}  # by names in lower case
    body: bytes = b""

    def __repr__(self) -> str:
        return f"Reply({self.summary})"

    @staticmethod
    def unpack(packed: Sequence[Any]) -> Reply:
        error, error_text, status, headers, body = packed
        return Reply(error, error_text, status, dict(headers), body)

    @staticmethod
    def of_exception(error: BaseException) -> Reply:
        """For a library's request that got no answer. Its text may quote a secret."""
        from ssl import SSLCertVerificationError

        cause: BaseException | None = error
        while cause:
            if isinstance(cause, SSLCertVerificationError):
                return Reply(
                    BAD_CERTIFICATE, getattr(cause, "verify_message", "it fails to verify")
                )
            cause = cause.__cause__ or cause.__context__
        return Reply(NO_CONNECTION, type(error).__name__)

    @property
    def is_success(self) -> bool:
        return self.status in (200, 206)

    @property
    def is_encoded(self) -> bool:
        """Whether the body is compressed. The engine drops the header where it changes nothing."""
        return self.is_success and "content-encoding" in self.headers

    @property
    def is_retryable(self) -> bool:
        if self.status >= 400 and re.fullmatch(RETRYABLE_CODE, self.code):
            return True
        if self.status >= 300:
            return self.status in (408, 429) or (self.status >= 500 and self.status != 501)
        return self.error not in (*UNTRUSTED, *UNUSABLE)

    @property
    def file_bytes(self) -> int | None:
        if self.status == 200:
            found = re.fullmatch(r"([0-9]{1,18})", self.headers.get("content-length", ""))
        else:
            found = re.fullmatch(r"bytes \S+/([0-9]{1,18})", self.headers.get("content-range", ""))
        return int(found[1]) if found else None

    @property
    def code(self) -> str:
        """S3's or the hub's word for the fault. The rest of a body may echo a secret."""
        word = self.headers.get("x-error-code") or self.element("Code")
        return word if re.fullmatch(r"[A-Za-z][A-Za-z0-9.]{0,47}", word) else ""

    def element(self, name: str) -> str:
        found = re.search(f"<{name}>([^<]*)<", self.body.decode("latin-1"))
        return found[1] if found else ""

    @property
    def summary(self) -> str:
        if self.status < 300 and self.error:
            return "timed out, or stalled" if self.error == TIMED_OUT else self.error_text
        if self.is_success:
            return f"HTTP {self.status}, but not with the bytes that were asked for"
        phrases = (status.phrase for status in HTTPStatus if status == self.status)
        words = f"HTTP {self.status} {next(phrases, '')}".strip()
        return f"{words}, {self.code}" if self.code else words


def retry_delay(name: str, reply: Reply, attempts: int, was_reached: bool) -> float:
    """The seconds to wait before the next attempt. Raises after too many."""
    if not was_reached and reply.error in UNREACHED and attempts >= MAX_FIRST_ATTEMPTS:
        raise Unavailable(
            f"{name} can't be reached ({reply.summary}). Check the address, the network and the "
            "proxy variables."
        )
    asked = _asked_wait(reply)
    if attempts >= MAX_ATTEMPTS or asked > MAX_RETRY_AFTER_SECONDS:
        extent = f"asks for a wait of {asked:,.0f} s" if attempts < MAX_ATTEMPTS else ""
        raise Unavailable(
            f"{name} can't be read: the server {extent or f'failed {attempts} times in a row'} "
            f"({reply.summary}). Try again later."
        )
    backoff = FIRST_DELAY_SECONDS * 2.0 ** (attempts - 1) * SystemRandom().uniform(0.5, 1)
    delay = max(asked, 0 if attempts == 1 and reply.is_success else backoff)
    log.info("%s: %s; trying again in %.1f s", name, reply.summary, delay)
    return delay


def _asked_wait(reply: Reply) -> float:
    from email.utils import mktime_tz, parsedate_tz

    # The hub tells only when its limit resets.
    reset = re.search(r"\br=0\b.*?\bt=([0-9]+)", reply.headers.get("ratelimit", ""))
    value = reply.headers.get("retry-after") or (reset[1] if reset else "")
    if re.fullmatch(r"[0-9]{1,18}", value):
        return int(value)
    try:
        date = parsedate_tz(value)
        return mktime_tz(date) - time.time() if date else 0
    except (ValueError, OverflowError, IndexError):
        return 0


@with_collector
def with_retries(
    name: str,
    call: Callable[[], T],
    reply_of: Callable[[Exception], Reply],
    error_for: Callable[[str, Reply], RemoteError],
) -> T:
    """For a request that a library makes."""
    for attempts in count(1):
        try:
            return call()
        except Exception as error:
            reply = reply_of(error)
        if not reply.is_retryable:
            break
        sleep(retry_delay(name, reply, attempts, was_reached=False))
    raise error_for(name, reply)
