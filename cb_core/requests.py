"""The transport adapter for `requests`. Make one with `breakers.adapter()`."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import requests
import urllib3
from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter

from cb_core import permit as permits
from cb_core import policy, values
from cb_core.breaker import answer
from cb_core.cell import Cell
from cb_core.errors import CircuitOpenError, ConfigError
from cb_core.options import CALL_SITE_OPTIONS, read_options
from cb_core.permit import Permit, Stream
from cb_core.text import MAX_NAME, clean_name, quoted

if TYPE_CHECKING:
    from cb_core.home import Home

__all__ = ["BreakerAdapter", "RequestRejectedError"]

DEFAULT_TIMEOUT = (3.0, 15.0)  # To connect, and between reads.
_HTTP_ADAPTER_ARGUMENTS = ("pool_connections", "pool_maxsize", "max_retries", "pool_block")
_MAX_GROUP = 100


class RequestRejectedError(CircuitOpenError, requests.ConnectionError):
    """A rejection that code written for `requests` already handles. It holds no request."""


class BreakerAdapter(HTTPAdapter):
    def __init__(
        self,
        breakers: "Home",
        name: str | Callable[[PreparedRequest], str | None] | None = None,
        *,
        group: str | None = None,
        inner: BaseAdapter | None = None,
        **options: Any,
    ) -> None:
        if "timeout" in options:
            raise ConfigError("Unknown option timeout; did you mean default_timeout?")
        valid = [*policy.FIELDS, *CALL_SITE_OPTIONS, *_HTTP_ADAPTER_ARGUMENTS, "default_timeout"]
        options = values.known_keys(options, valid, "option")
        pooling = {key: options.pop(key) for key in _HTTP_ADAPTER_ARGUMENTS if key in options}
        if inner is not None and not isinstance(inner, BaseAdapter):
            raise ConfigError(f"Invalid inner={quoted(inner)}: expected a requests adapter.")
        if inner is not None and pooling:
            raise ConfigError(
                f"Give {', '.join(pooling)} to the inner adapter, which does the I/O."
            )
        self._default_timeout = values.read(
            "default_timeout", options.pop("default_timeout", DEFAULT_TIMEOUT), _timeout
        )
        given, self._declaration = read_options(options)
        given.check_fallbacks_are_sync()
        self._options = replace(
            given,
            failures=_is_not_the_callers_mistake if given.failures is None else given.failures,
            rejection=RequestRejectedError,
            describe=_describe,
        )
        self._breakers = breakers
        self._inner = inner
        self._prefix = "" if group is None else clean_name(group) + "/"
        if len(self._prefix) > _MAX_GROUP + 1:
            raise ConfigError(f"Invalid group: the limit is {_MAX_GROUP} characters.")
        self._name = name
        if not (name is None or callable(name)):
            self._name = clean_name(self._prefix + clean_name(name))
            breakers._breaker(self._name, self._options, self._declaration)
        super().__init__(**pooling)

    # What a pickle or a deep copy keeps.
    __attrs__ = [
        *HTTPAdapter.__attrs__,
        *("_breakers", "_name", "_prefix", "_inner", "_options", "_declaration"),
        "_default_timeout",
    ]

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        def transmit() -> Response:
            send = self._inner.send if self._inner else super(BreakerAdapter, self).send
            limit = self._default_timeout if timeout is None else timeout
            response = send(
                request, stream=stream, timeout=limit, verify=verify, cert=cert, proxies=proxies
            )
            response.connection = self  # Digest authentication sends its second request here.
            is_write = request.method not in ("GET", "HEAD", "OPTIONS")
            if is_write and response.is_redirect and not _redirects(request):
                request.register_hook("response", _Redirected(id(request)))
            return response

        with self._cell(request) as cell:
            if cell is None:
                return transmit()
            permit = None
            try:
                permit = permits.admit(cell, self._options)
                return _exchange(permit, transmit, stream)
            except BaseException as error:
                if not (isinstance(error, RequestRejectedError) and _follows_a_write(request)):
                    fallback = answer(cell, self._options, error, permit)
                    if fallback is None:
                        raise
                    return _completed(fallback(error, request), request)
            # Not a rejection, and not chained to one: that would say that nothing ran.
            raise requests.ConnectionError(
                f"The request was sent, but breaker {cell.name!r} refused its redirect."
            )

    def close(self) -> None:
        super().close()
        if self._inner:
            self._inner.close()

    @contextmanager
    def _cell(self, request: PreparedRequest) -> Iterator[Cell | None]:
        worker = self._breakers._worker()
        if isinstance(self._name, str):
            name = self._name
        else:
            chosen = self._name(request) if self._name else None
            name = _fitted(self._prefix, _host(request) if chosen is None else chosen)
        worker.sync.wait(worker.wants_lease(name, self._options.probe))
        if isinstance(self._name, str):
            yield worker.declare(name, self._declaration)
            return
        with worker.runtime_names.use(name, self._prefix[:-1], self._declaration) as cell:
            yield cell


@dataclass(frozen=True)
class _Redirected:
    """A hook that only marks a write. The copies that follow its redirects share its hooks."""

    request: int

    def __call__(self, response: Response, **kwargs: Any) -> None:
        return None


def _redirects(request: PreparedRequest) -> list[int]:
    return [hook.request for hook in request.hooks["response"] if isinstance(hook, _Redirected)]


def _follows_a_write(request: PreparedRequest) -> bool:
    return _redirects(request) not in ([], [id(request)])


def _exchange(permit: Permit, transmit: Callable[[], Response], stream: bool) -> Response:
    body = Stream(permit)
    with body:
        response = transmit()
        # A session forgives a redirect's broken body, so that is not ours to raise.
        read_later = stream or response.is_redirect
        if response.status_code in permit._cell.policy.failure_statuses:
            permit._fail(None, f"HTTP {response.status_code}", _retry_after(response))
            return response
        if not read_later:
            _ = response.content  # Otherwise a cut body would raise after we had counted a success.
        permit._returned(response)

    raw = response.raw
    if read_later and type(raw) is urllib3.HTTPResponse and not _has_ended(raw):
        # Not a proxy: callers hand `raw` to code that wants the real thing.
        raw.__class__ = _WatchedBody
        raw.__dict__["_breakerboard"] = _Watch(body, [])
    else:
        body.permit.success()
    return response


class _Watch(NamedTuple):
    stream: Stream
    reading: list[bool]  # Not empty during a read.


# What requests makes of urllib3's errors, so that `failures` and `ignore` can name its types.
_TRANSLATIONS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.ReadTimeoutError: requests.exceptions.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


class _WatchedBody(urllib3.HTTPResponse):
    """A streamed body that settles its call: a failure if it breaks, otherwise a success."""

    _breakerboard: _Watch

    def read(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read(*args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        with self._reading():
            return super().read1(*args, **kwargs)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Any:
        chunks = super().read_chunked(*args, **kwargs)
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        super().close()
        if not self._breakerboard.reading:
            self._breakerboard.stream.permit.success()

    def __del__(self) -> None:
        self._breakerboard.stream.permit._let_go()
        super().__del__()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        stream, reading = self._breakerboard
        reading.append(True)
        try:
            with stream:
                try:
                    yield
                except urllib3.exceptions.HTTPError as error:
                    for theirs, ours in _TRANSLATIONS.items():
                        if isinstance(error, theirs):
                            stream.permit._raised(ours(error))
                    raise
        finally:
            reading.pop()
        if self.isclosed():
            stream.permit.success()


def _has_ended(raw: urllib3.HTTPResponse) -> bool:
    return raw.isclosed() or raw.length_remaining == 0


def _completed(response: Any, request: PreparedRequest) -> Response:
    if not isinstance(response, Response):
        raise ConfigError(
            f"An adapter's fallback must return a requests.Response, not {type(response).__name__}."
        )
    response.request = response.request or request
    response.url = response.url or request.url or ""
    return response


def _host(request: PreparedRequest) -> str:
    url = urllib3.util.parse_url(request.url or "")
    host = (url.host or "").rstrip(".").lower()
    return f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"


def _fitted(prefix: str, chosen: object) -> str:
    """Make a valid name of anything: a URL from a customer must not fail for its name's sake."""
    with suppress(ConfigError):
        return clean_name(prefix + clean_name(str(chosen)))
    name = prefix + str(chosen).strip().casefold()
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = "".join(c if c.isascii() and c.isprintable() and c != "*" else "_" for c in name)
    return f"{readable[: MAX_NAME - len(digest) - 1]}~{digest}"


def _is_not_the_callers_mistake(error: Exception) -> bool:
    # A malformed URL, header, body or timeout is one of these, and says nothing about the host.
    return not isinstance(error, ValueError | TypeError)


def _describe(error: BaseException) -> str:
    """Name an error and its root cause. Their messages have the URL's path and query in them."""
    root, seen = error, {id(error)}
    while True:
        wrapped = [root.__cause__, getattr(root, "reason", None), *root.args]
        inner = next(
            (e for e in wrapped if isinstance(e, BaseException) and id(e) not in seen), None
        )
        if inner is None:
            break
        root = inner
        seen.add(id(root))
    return type(error).__name__ + ("" if root is error else f" ({type(root).__name__})")


def _retry_after(response: Response) -> float:
    header = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        return max(0.0, values.number(header))
    with suppress(ValueError, TypeError, OverflowError):
        # Against the server's own date, so that this host's clock decides nothing.
        sent = response.headers.get("Date")
        now = parsedate_to_datetime(sent) if sent else datetime.now(UTC)
        return max(0.0, (parsedate_to_datetime(header) - now).total_seconds())
    return 0.0


def _timeout(value: object) -> Any:
    def seconds(part: object) -> float | None:
        part = part.strip().casefold() if isinstance(part, str) else part
        return None if values.is_off(part) else values.duration(part)

    if isinstance(value, urllib3.Timeout):
        return value
    if isinstance(value, tuple | list):
        if len(value) != 2:
            raise ValueError("expected one duration, or one to connect and one to read")
        return tuple(map(seconds, value))
    return seconds(value)
