"""S3, and servers like it. s3fs configures the client, so that users' settings for it apply.

The requests go straight to that client: s3fs's own calls would cache listings, retry by their own
rules and hide an answer's ETag.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from samerun._errors import import_extra
from samerun._storage.remote import event_loop, retries
from samerun._storage.remote.retries import ChangedError, RequestError, TransientError
from samerun._storage.remote.store import Page, RemoteFile, Store, Url, start_and_size

_Answer = dict[str, Any]

# Some gateways give every object an ETag of zeros.
_HASH_OF_CONTENT = re.compile(r'"?(?!0{32})[0-9a-f]{32}(-\d+)?"?')
_SETTINGS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_CONFIG_FILE": "config"}
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_ROLE_TIMEOUT_S = 5
_HOW_TO_SIGN_IN = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
# These errors' messages name a profile, a variable or a file. Other messages may quote a secret.
_SAFE_TO_QUOTE = (
    "ConfigParseError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "UnauthorizedSSOTokenError",
)


class _S3Client(NamedTuple):
    api: Any
    common: dict[str, str]
    """Arguments of every request."""
    endpoint: str
    is_signed: bool


class S3Store(Store):
    def __init__(self, urls: list[Url]) -> None:
        for url in urls:
            if url.user or url.query:
                raise ValueError(
                    f"The URL of {url.location} has credentials or a query, which S3 URLs do not "
                    f"take. Set {_HOW_TO_SIGN_IN}. A presigned URL starts with https://."
                )
        self._bucket, self._root = urls[0].host, f"{urls[0].server}/"
        # S3 Express lists only whole folders, and in no order.
        self.lists_by_prefix = not self._bucket.endswith(_DIRECTORY_BUCKETS)
        self.server, self._is_signed = f"the AWS sign-in for {urls[0].location}", False
        opening = functools.partial(self._client, _settings())
        client = self.retry(lambda: event_loop.run(opening(), self._failure), urls[0].location)
        self.server, self._is_signed = client.endpoint, client.is_signed

    def key_suffix(self, file: RemoteFile) -> str:
        # If the ETag is a content hash, hosts with different endpoints can share indexes.
        return "" if _HASH_OF_CONTENT.fullmatch(file.version) else self.server

    def stat(self, location: str) -> RemoteFile | None:
        try:
            head = self._call("head_object", Key=self._key(location))
        except (TransientError, ChangedError):
            raise
        except RequestError:
            return None  # A refused HEAD gives no reason. The listing that follows will.
        return RemoteFile(location, head["ContentLength"], _version(head), store=self)

    def pages(self, prefix: str, *, deep: bool, after: str = "") -> Iterator[Page]:
        if not self.lists_by_prefix:
            prefix, after = prefix[: prefix.rindex("/") + 1], ""
        arguments = {"Prefix": self._key(prefix)}
        if not deep:
            arguments["Delimiter"] = "/"
        if after > prefix:
            arguments["StartAfter"] = self._key(after)
        while True:
            page = self.retry(lambda: self._call("list_objects_v2", None, **arguments), prefix)
            files = [
                RemoteFile(self._root + entry["Key"], entry["Size"], _version(entry), store=self)
                for entry in page.get("Contents", ())
            ]
            yield files, [self._root + entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        def check(answer: _Answer) -> None:
            whole = 0, answer.get("ContentLength", file.size)
            first, size = start_and_size(answer.get("ContentRange")) or whole
            if _version(answer) != file.version or size != file.size:  # Some ignore If-Match.
                raise ChangedError
            if first != start or answer.get("ContentLength", 0) > stop - start:
                raise RequestError("the server ignores ranges. Copy the files to a local disk.")

        arguments = {"Key": self._key(file.location), "Range": f"bytes={start}-{stop - 1}"}
        if not file.version.startswith("@"):
            arguments["IfMatch"] = file.version
        return bytes(self._call("get_object", check, **arguments)["Body"])

    def get(self, location: str) -> bytes:
        return bytes(self._call("get_object", Key=self._key(location))["Body"])

    def put(self, location: str, data: bytes) -> None:
        self._call("put_object", Key=self._key(location), Body=data)

    def delete(self, location: str) -> None:
        self._call("delete_object", Key=self._key(location))

    def _key(self, location: str) -> str:
        return location[len(self._root) :]

    def _call(
        self, method: str, check: Callable[[_Answer], None] | None = None, **arguments: object
    ) -> _Answer:
        """Call a method of the client, and download the answer's `Body` once `check` has passed."""

        async def request(client: _S3Client) -> _Answer:
            call = getattr(client.api, method)
            answer: _Answer = await call(Bucket=self._bucket, **arguments, **client.common)
            if (body := answer.get("Body")) is not None:
                async with body:
                    if check is not None:
                        check(answer)
                    answer["Body"] = await body.read()
            return answer

        async def attempt(settings: Hashable) -> _Answer:
            # The first look-up of an IAM role has a short timeout, for public data, and may fail.
            quick = await self._client(settings)
            if quick.is_signed:
                return await request(quick)
            if not self._is_signed:
                try:
                    return await request(quick)
                except Exception as error:
                    if not isinstance(self._failure(error), retries.DeniedError):
                        raise
                    if not (await self._client(settings, is_patient=True)).is_signed:
                        raise
            patient = await self._client(settings, is_patient=True)
            self._is_signed = patient.is_signed
            return await request(patient)

        return event_loop.run(attempt(_settings()), self._failure)

    async def _client(self, settings: Hashable, *, is_patient: bool = False) -> _S3Client:
        key = settings, is_patient
        return await event_loop.client(key, lambda: _open(self._is_signed, is_patient))

    def _failure(self, error: Exception) -> RequestError:
        # By name, since botocore and aiohttp are optional.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(answer := getattr(error, "response", None), dict):
            http = answer.get("ResponseMetadata", {})
            status = http.get("HTTPStatusCode", 0)
            code = answer.get("Error", {}).get("Code") or str(status)
            return self._refusal(status, code, http.get("HTTPHeaders"))
        if kinds & {"IncompleteReadError", "ResponseParserError", "ClientPayloadError"}:
            return TransientError("the server's answer was cut off")
        if type(getattr(error, "kwargs", {}).get("error")) is ValueError:
            return RequestError(
                f"the request cannot be sent. Look for a line break in {_HOW_TO_SIGN_IN}."
            )
        if kinds & {"ConnectionError", "HTTPClientError", "ClientError", "TimeoutError"}:
            return retries.connection_failure(error)
        if "ParamValidationError" in kinds:
            return RequestError("that is no name of a bucket and a key. Write s3://bucket/key.")
        cause = str(error).rstrip(".") if kinds & {*_SAFE_TO_QUOTE} else type(error).__name__
        return RequestError(
            f"the AWS settings do not work ({cause}). Check AWS_ENDPOINT_URL, {_HOW_TO_SIGN_IN}."
        )

    def _refusal(self, status: int, code: str, headers: dict[str, str] | None) -> RequestError:
        if status in (412, 416):
            return ChangedError()
        if retries.is_transient(status) or code in ("RequestTimeout", "SlowDown"):
            return TransientError(f"the server answered {code}", headers)
        if code == "NoSuchBucket":
            return retries.MissingError(
                f"{self.server} has no bucket {self._bucket!r}. Check the name, and "
                "AWS_ENDPOINT_URL."
            )
        if status == 404:
            return retries.MissingError()
        if code == "InvalidObjectState":
            return RequestError("it is archived. Restore it to a storage class that can be read.")
        if status in (401, 403) and not self._is_signed:
            return retries.DeniedError(
                f"access is denied ({code}), and no credentials were found. Set {_HOW_TO_SIGN_IN}."
            )
        if status in (401, 403) or "Token" in code:
            return retries.DeniedError(
                f"{self.server} denied access to these credentials ({code}). Check "
                f"{_HOW_TO_SIGN_IN}, and their permissions."
            )
        return RequestError(
            f"{self.server} answered {code}. Check the URL, AWS_DEFAULT_REGION and "
            "AWS_ENDPOINT_URL."
        )


def _version(entry: _Answer) -> str:
    """Return the ETag in quotes, or else `@` and the time of the last change."""
    if etag := entry.get("ETag", "").strip('"'):
        return f'"{etag}"'
    return f"@{int(entry['LastModified'].timestamp())}"


def _settings() -> Hashable:
    """Return the key of a client's settings, so that new credentials take effect at once."""
    import_extra("s3fs", "s3", "Reading from S3")
    settings: list[object] = [(n, os.environ[n]) for n in os.environ if n.startswith("AWS_")]
    for variable, name in _SETTINGS_FILES.items():
        path = os.path.expanduser(os.environ.get(variable, f"~/.aws/{name}"))
        with contextlib.suppress(OSError):
            settings.append((path, os.stat(path).st_mtime_ns))
    return "s3", repr(import_extra("fsspec.config", "s3", "S3").conf.get("s3")), *settings


async def _open(must_sign: bool, is_patient: bool) -> _S3Client:
    """Open a client, which is anonymous if two look-ups find no credentials."""
    system = import_extra("s3fs", "s3", "S3").S3FileSystem(
        asynchronous=True, skip_instance_cache=True
    )
    session = import_extra("aiobotocore.session", "s3", "S3").AioSession(**system.kwargs)
    system.session = session
    # botocore's retry pauses use the global `random`, as does aiohttp's queue for a full pool. This
    # setting also covers the clients that fetch credentials.
    session.set_config_variable("max_attempts", 1)
    system.config_kwargs = {
        "connect_timeout": retries.CONNECT_TIMEOUT_S,
        "read_timeout": retries.READ_TIMEOUT_S,
        **system.config_kwargs,
        "retries": {"total_max_attempts": 1, "mode": "standard"},
        "max_pool_connections": 1 << 16,
    }
    has_keys = system.key or "aws_access_key_id" in system.client_kwargs
    if not (system.anon or has_keys):
        if must_sign or is_patient:  # botocore gives a role one second, and then finds none.
            name = "metadata_service_timeout"
            timeout_s = max(session.get_config_variable(name), _ROLE_TIMEOUT_S)
            session.set_config_variable(name, timeout_s)
        system.anon = not (await session.get_credentials() or await session.get_credentials())
        # An instance's metadata service rejects some requests when many workers start.
        if system.anon and must_sign:
            raise TransientError("the credentials with which it was listed were not found again")
    api = await system.set_session()
    return _S3Client(api, system.req_kw, Url.parse(api.meta.endpoint_url).location, not system.anon)
