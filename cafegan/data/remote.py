"""Single requests to HTTP and S3 servers."""

import os
import threading
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import urlsplit

from cafegan.config.data import without_query
from cafegan.errors import UserError

SECONDS_OF_SILENCE = 30
WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_strict_servers: set[tuple[str, str]] = set()


class MissingError(UserError):
    pass


class BusyError(Exception):
    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(f"status {status}")
        self.seconds = seconds
        """How long the server asked us to wait, or 0."""


class Answer(NamedTuple):
    body: BinaryIO
    partial: bool
    """False if the server ignored the range, and sends the file from its start."""
    size: int | None
    """Of the whole file."""
    revision: str


def request(url: str, start: int, stop: int | None) -> Answer:
    """Raises UserError where asking again would not help."""
    span = f"bytes={start}-{'' if stop is None else stop - 1}"
    status, headers, body = (_s3_get if _is_s3(url) else _http_get)(url, span)
    if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            _strict_servers.add(_server(url))
        raise _refusal(url, status, _seconds_to_wait(headers))
    size = headers.get("content-range", "").rpartition("/")[2] or headers.get("content-length", "")
    revision = headers.get("etag") or headers.get("last-modified", "")
    partial = status == HTTPStatus.PARTIAL_CONTENT
    return Answer(body, partial, int(size) if size.isdigit() else None, revision)


def list_objects(prefix: str) -> list[str]:
    """The URLs that begin with `prefix`."""
    if not _is_s3(prefix):
        raise UserError(
            "An HTTP server does not list its files. Give the folder that `cafegan prepare` wrote, "
            "or name the shards, as in '.../{00000..00099}.tar'."
        )
    client, (bucket, key) = _s3(os.getpid()), _bucket_and_key(prefix)
    try:
        pages = list(client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key))
    except client.exceptions.ClientError as error:
        raise _refusal(prefix, error.response["ResponseMetadata"]["HTTPStatusCode"]) from None
    return [f"s3://{bucket}/{item['Key']}" for page in pages for item in page.get("Contents", ())]


def counts_requests(url: str) -> bool:
    """Whether the server limits requests, so that one for each picture would soon be refused."""
    return _is_on_the_hub(url) or _server(url) in _strict_servers


def _server(url: str) -> tuple[str, str]:
    return urlsplit(url.lower())[:2]


def _is_on_the_hub(url: str) -> bool:
    from huggingface_hub import constants

    return _server(url) == _server(constants.ENDPOINT)


def _seconds_to_wait(headers: Any) -> float:
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    with suppress(InvalidHeader):
        return Retry().parse_retry_after(headers.get("retry-after", ""))
    return 0


def _refusal(url: str, status: int, seconds_to_wait: float = 0) -> Exception:
    url = without_query(url)
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in WORTH_RETRYING:
        return BusyError(status, seconds_to_wait)
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return MissingError(f"{url} does not exist. Check the URL, or upload it again.")
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return UserError(f"{url} is cut short. Upload it again.")
    login = "your AWS credentials" if _is_s3(url) else "your login in ~/.netrc"
    if _is_on_the_hub(url):
        login = "your HF_TOKEN"
    return UserError(f"The server refused {url} with status {status}. Check the URL and {login}.")


def _is_s3(url: str) -> bool:
    return url.lower().startswith("s3:")


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _http_get(url: str, span: str) -> tuple[int, Any, Any]:
    headers = {"Range": span, "Accept-Encoding": "identity"}
    if _is_on_the_hub(url):
        from huggingface_hub import get_token

        if token := get_token():  # requests drops it when redirected to another host.
            headers["Authorization"] = f"Bearer {token}"
    session = _session(os.getpid(), threading.get_ident())
    response = session.get(url, headers=headers, stream=True, timeout=SECONDS_OF_SILENCE)
    return response.status_code, response.headers, response.raw


def _s3_get(url: str, span: str) -> tuple[int, Any, Any]:
    client, (bucket, key) = _s3(os.getpid()), _bucket_and_key(url)
    try:
        response = client.get_object(Bucket=bucket, Key=key, Range=span)
    except client.exceptions.ClientError as error:
        response = error.response
    about = response["ResponseMetadata"]
    return about["HTTPStatusCode"], about["HTTPHeaders"], response.get("Body")


@lru_cache(maxsize=64)
def _session(process: int, thread: int) -> Any:
    """Connections are kept open, and a forked worker must not share its parent's."""
    import requests

    return requests.Session()


@lru_cache(maxsize=1)
def _s3(process: int) -> Any:
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise UserError("Reading s3:// needs boto3. Run: pip install boto3") from None
    try:
        session = boto3.Session()
        config = Config(
            signature_version=None if session.get_credentials() else UNSIGNED,
            connect_timeout=SECONDS_OF_SILENCE,
            read_timeout=SECONDS_OF_SILENCE,
            retries={"max_attempts": 1},
        )
        return session.client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise UserError(f"Cannot use S3: {error}. Check your AWS settings.") from None
