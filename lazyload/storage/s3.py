"""s3://. botocore finds the credentials, signs and lists."""

from __future__ import annotations

import posixpath
import re
import threading
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Iterable, Iterator

from lazyload.core.collector import with_collector
from lazyload.errors import Denied, Missing, RemoteError, UsageError
from lazyload.storage import http
from lazyload.storage.http import Reply, Route, route_to, with_retries
from lazyload.storage.names import is_safe_name
from lazyload.storage.parallel import sleep
from lazyload.storage.remote import RemoteStorage, require_extra

SIGNATURE_SECONDS = 3600
AWS_ENDPOINT = r"https://s3(-fips)?(\.[a-z0-9-]+)?\.amazonaws\.com"
# By the pattern of the bucket's name. These need other signatures than a presigned URL's.
UNSUPPORTED_BUCKETS = {
    r".*--xa?-s3": (
        "A directory bucket (S3 Express One Zone) can't be read. Copy the files to a general "
        "purpose bucket, or to a disk."
    ),
    r"arn:[\w-]+:s3::\d+:accesspoint.*|.*\.mrap": (
        "A Multi-Region Access Point can't be read. Pass one of the buckets behind it."
    ),
    r"arn:.*:(accesspoint|outpost).*": (
        "An access point can't be read by its ARN. Pass its alias as the bucket, as in "
        "s3://name-...-s3alias/key. `aws s3control get-access-point` shows the alias."
    ),
}


class S3Storage(RemoteStorage):
    """A key is taken as it is written, as the AWS command line takes it."""

    ca_variable = "AWS_CA_BUNDLE"

    def __init__(self, url: str) -> None:
        self._bucket, _, key = url.partition("://")[2].partition("/")
        for pattern, message in UNSUPPORTED_BUCKETS.items():
            if re.fullmatch(pattern, self._bucket):
                raise UsageError(message)
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII):
            raise UsageError(
                "An S3 URL should look like s3://bucket/key. Credentials go in AWS's own variables "
                "or files."
            )
        root = f"s3://{self._bucket}"
        path = f"{root}/{key}".rstrip("/")
        require_extra("s3", path)
        self._lock = threading.Lock()
        self._client: Any = None
        self._region: str | None = None
        self._is_anonymous = False
        self._listings: dict[str, dict[str, bool]] = {}  # whether each name is a folder
        with _settings(path):
            self._session = _new_session()
            ca_file = self._session.get_config_variable("ca_bundle")
        super().__init__(url, path, root, ca_file)

    @with_collector
    def route(self, path: str) -> Route:
        wanted = {"Bucket": self._bucket, "Key": self.inner(path)}

        def sign() -> Route:
            with _settings(path):
                client = self._connect()
                return route_to(
                    client.generate_presigned_url("get_object", wanted, SIGNATURE_SECONDS)
                )

        # Credentials that have worked are lost only for a moment, as when their service is busy.
        for attempt in range(http.MAX_ATTEMPTS - 1 if self.was_reached else 0):
            with suppress(RemoteError):
                return sign()
            sleep(http.FIRST_DELAY_SECONDS * 2**attempt)
            self.forget_credentials()
        return sign()

    def relocate(self, reply: Reply) -> bool:
        region = reply.headers.get("x-amz-bucket-region") or reply.element("Region")
        if not region and reply.code in ("PermanentRedirect", "IllegalLocationConstraintException"):
            region = self._ask_region()
        if reply.status not in (301, 307, 400) or not re.fullmatch(r"[a-z0-9-]{1,48}", region):
            return False
        with self._lock:
            if region != self._region:
                self._region, self._client = region, None
        return True

    def forget_credentials(self) -> None:
        with self._lock:
            self._session, self._client = _new_session(), None

    def error_for(self, name: str, reply: Reply) -> RemoteError:
        if reply.code == "NoSuchBucket":
            return RemoteError(
                f"{name} does not exist: there is no such bucket ({reply.summary}). Check its "
                "name, and AWS_ENDPOINT_URL."
            )
        if reply.code == "InvalidObjectState":
            return RemoteError(
                f"{name} is archived ({reply.summary}). Restore it with `aws s3api restore-object`."
            )
        self.access_advice = (
            "No AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
            if self._is_anonymous
            else "Check the key, that the AWS credentials are current, and that they allow "
            "s3:GetObject and, for a folder, s3:ListBucket."
        )
        if reply.code == "AccessDenied":  # S3 gives no other sign of such a bucket
            self.access_advice += (
                " A requester-pays bucket is always denied, since lazyload accepts no charges: "
                "download from it with `aws s3 cp --request-payer requester`."
            )
        return super().error_for(name, reply)

    def list(self, path: str) -> Iterable[str]:
        return self._listing(path)

    def is_folder(self, path: str) -> bool:
        """An object is asked for first, so that reading one takes no right to list."""
        if path == self._root:
            return True
        around = self._listings.get(self.parent(path))
        if around is not None:
            return around.get(posixpath.basename(path), False)
        if path not in self._listings and self.has_file(path) and self.file(path).nbytes:
            return False
        with suppress(Missing, Denied):
            return bool(self._listing(path))
        return False

    def exists(self, path: str) -> bool:
        """Beside a lone file, only files are looked for. Its folder may hold millions of keys."""
        around = self._listings.get(self.parent(path))
        if around is not None and path != self._root:
            return posixpath.basename(path) in around
        return path == self._root or bool(self._listings.get(path)) or self.has_file(path)

    def _ask_region(self) -> str:
        """AWS tells it even to a user whom it refuses."""
        try:
            headers = self._connect().head_bucket(Bucket=self._bucket)["ResponseMetadata"][
                "HTTPHeaders"
            ]
        except Exception as error:
            headers = _reply_of(error).headers
        return str(headers.get("x-amz-bucket-region", ""))

    def _listing(self, path: str) -> dict[str, bool]:
        name = str(path)
        if name not in self._listings:
            prefix = posixpath.join(self.inner(name), "")
            self._listings[name] = with_retries(
                name, lambda: self._list_keys(name, prefix), _reply_of, self.error_for
            )
        return self._listings[name]

    def _list_keys(self, path: str, prefix: str) -> dict[str, bool]:
        with _settings(path):
            paginator = self._connect().get_paginator("list_objects_v2")
        found: dict[str, bool] = {}
        for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
            for entry in page.get("Contents", ()):
                found.setdefault(entry["Key"], False)
            found.update((entry["Prefix"][:-1], True) for entry in page.get("CommonPrefixes", ()))
        names = {key[len(prefix) :]: kind for key, kind in found.items() if key.startswith(prefix)}
        return {name: kind for name, kind in names.items() if is_safe_name(name, listed=True)}

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                is_anonymous = self._session.get_credentials() is None
                if is_anonymous and self.was_reached and not self._is_anonymous:
                    raise RuntimeError("the credentials are gone")
                self._is_anonymous = is_anonymous
                client = self._create_client({})
                # Otherwise botocore signs for AWS's global address, which newer regions refuse.
                is_aws = re.fullmatch(AWS_ENDPOINT, client.meta.endpoint_url)
                if (
                    is_aws
                    and (client.meta.config.s3 or {}).get("addressing_style", "auto") == "auto"
                ):
                    client = self._create_client({"s3": {"addressing_style": "virtual"}})
                self._client = client
            return self._client

    def _create_client(self, options: dict[str, Any]) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        config = Config(
            signature_version=UNSIGNED if self._is_anonymous else "s3v4",
            connect_timeout=http.STALL_SECONDS,
            read_timeout=http.STALL_SECONDS,
            retries={"total_max_attempts": 1},
            **options,
        )
        return self._session.create_client("s3", self._region, verify=self.ca_file, config=config)


def _new_session() -> Any:
    """It reads the settings afresh, but not the description of S3, which takes 0.1 s."""
    import botocore.session

    session = botocore.session.get_session()
    session.register_component("data_loader", _descriptions())
    return session


@lru_cache(maxsize=None)
def _descriptions() -> Any:
    import botocore.session

    return botocore.session.get_session().get_component("data_loader")


def _reply_of(error: Exception) -> Reply:
    from botocore.exceptions import ClientError

    if isinstance(error, RemoteError):
        raise error
    if not isinstance(error, ClientError):
        return Reply.of_exception(error)
    about, code = error.response["ResponseMetadata"], error.response["Error"].get("Code", "")
    return Reply(0, "", about["HTTPStatusCode"], {**about["HTTPHeaders"], "x-error-code": code})


@contextmanager
def _settings(path: str) -> Iterator[None]:
    """botocore's text may quote a credential program's output, or a URL, so only its type shows."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError, ValueError, RuntimeError, OSError) as error:
        raise RemoteError(
            f"{path} can't be signed for: the AWS settings or credentials are at fault "
            f"({type(error).__name__}). `aws configure list` shows them; a login may need renewing."
        ) from None
