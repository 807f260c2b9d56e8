"""`requests`: the transport adapter, `OUTGOING` and `wrap`."""

import io
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from inspect import unwrap
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import requests
import urllib3
from requests import PreparedRequest, Response, Session
from requests.adapters import BaseAdapter, HTTPAdapter
from requests.structures import CaseInsensitiveDict

from cb_core.calls.options import Errors
from cb_core.circuit.declaration import RETRIES
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    ConfigError,
    LoadShedError,
    RateLimitedError,
)
from cb_core.outgoing import Function
from cb_core.outgoing.body import Body, TimeLimit, watch_reads
from cb_core.outgoing.hooks import Hook, hook_library, in_force, install, note_fault, protecting
from cb_core.outgoing.protection import OPTIONS, Breakers, Name, Protection, as_pair
from cb_core.outgoing.request import Contents, Reply, Request, origin_of, sending
from cb_core.outgoing.urllib3 import failed_to_connect, obey_limits
from cb_core.util import values
from cb_core.util.text import quoted


class RequestRejectedError(CircuitOpenError, requests.ConnectionError):
    """A rejection that code written for `requests` already handles. It holds no request."""


class RequestBulkheadFullError(BulkheadFullError, requests.ConnectionError):
    """The same, for a request that found no slot."""


class RequestShedError(LoadShedError, requests.ConnectionError):
    """The same, for a request that a rule shed."""


class RequestRateLimitedError(RateLimitedError, requests.ConnectionError):
    """The same, for a request over the quota."""


class RequestTimeoutError(CallTimeoutError, requests.ReadTimeout):
    """The request passed its deadline. It may have been sent."""


DEFAULT_TIMEOUT = (3.0, 15.0)  # The adapter's: to connect, and between reads.
_POSITIONAL = ("stream", "timeout", "verify", "cert", "proxies")  # Of `send`, after the request.
# What requests makes of urllib3's errors in a body.
_TRANSLATIONS = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.DecodeError: requests.exceptions.ContentDecodingError,
    urllib3.exceptions.ReadTimeoutError: requests.exceptions.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


class RequestsRequest(Request):
    """A request on its way to a transport adapter."""

    errors = Errors(
        RequestRejectedError,
        RequestBulkheadFullError,
        RequestTimeoutError,
        RequestShedError,
        RequestRateLimitedError,
    )
    broken = requests.ConnectionError
    response_type = Response
    status_field = "status_code"

    def __init__(
        self,
        send: Callable[..., Response],
        sender: BaseAdapter,
        request: PreparedRequest,
        *more: Any,
        **named: Any,
    ) -> None:
        """`send` is the sender's own, and the rest are its arguments."""
        self._named = dict(zip(_POSITIONAL, more, strict=False), **named) if more else named
        self.native, self.method = request, request.method or ""
        self.origin = origin_of(request.url or "")
        self.is_streamed = bool(self._named.get("stream"))
        self._send, self.sender, self._timeout = send, sender, self._named.get("timeout")

    def send(self, limit: TimeLimit | None) -> Response:
        timeout = self.default_timeout if self._timeout is None else self._timeout
        if limit is None:
            named = self._named if timeout is self._timeout else {**self._named, "timeout": timeout}
            return self._send(self.native, **named)
        if self._timeout is None and timeout == DEFAULT_TIMEOUT:
            timeout = (DEFAULT_TIMEOUT[0], None)  # Or it would cut a longer limit short.
        obey_limits()
        # An adapter that does not use `http.client` has only its timeout to stop it.
        return self._send(self.native, **{**self._named, "timeout": _clip(timeout, limit)})

    def watch(self, response: Response, body: Body) -> None:
        body.translate = _translated
        watch_reads(response.raw, urllib3.HTTPResponse, body)

    def read(self, response: Response, limit: TimeLimit | None) -> Response:
        """Leave the response unread, as its hooks expect, and return a copy that is read."""
        raw, whole = response.raw, response
        if isinstance(raw, urllib3.HTTPResponse) and not raw.isclosed():
            try:
                content = raw.read(decode_content=False)
            except urllib3.exceptions.HTTPError as error:
                raise _translated(error) from error
            whole = Response()
            vars(whole).update(vars(response), raw=self._refilled(raw, content))
            response.raw = self._refilled(raw, content)
        _ = whole.content
        return whole

    def _refilled(self, raw: urllib3.HTTPResponse, content: bytes) -> urllib3.HTTPResponse:
        return urllib3.HTTPResponse(
            io.BytesIO(content),
            raw.headers,
            raw.status,
            version=raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=raw.decode_content,
            original_response=raw._original_response,  # `requests` takes the cookies from it.
            retries=raw.retries,
            enforce_content_length=False,
            request_url=raw.url,
        )

    def read_timeout(self) -> float | None:
        seconds = as_pair(self.default_timeout if self._timeout is None else self._timeout)[-1]
        return seconds if isinstance(seconds, int | float) else None

    def can_resend(self) -> bool:
        body = self.native.body
        if hasattr(body, "seek") and hasattr(body, "__iter__"):
            with suppress(OSError, AttributeError):
                return int(body.tell()) >= 0  # Then `requests` can rewind it.
        return isinstance(body, bytes | str | None)

    def rewind(self) -> None:
        if not isinstance(self.native.body, bytes | str | None):
            requests.utils.rewind_body(self.native)

    def never_left(self, error: BaseException) -> bool:
        # Only if it is from the only try, and not from the last of several.
        sender, send = self.sender, getattr(self._send, "__func__", self._send)
        is_plain = unwrap(send) is unwrap(vars(HTTPAdapter)["send"])
        if not (is_plain and isinstance(sender, HTTPAdapter) and sender.max_retries.total == 0):
            return False
        is_connection_error = isinstance(error, requests.ConnectionError) and bool(error.args)
        return is_connection_error and failed_to_connect(error.args[0])

    def contents(self) -> Contents:
        route = self._named
        # An adapter of the user's own class may add credentials.
        is_plain = type(self.sender).__module__.startswith(("requests.", "cb_core."))
        sender = None if is_plain else self.sender
        pool = getattr(getattr(self.sender, "poolmanager", None), "connection_pool_kw", {})
        certificates = (repr(route.get("cert")), pool.get("ssl_context"), pool.get("cert_file"))
        credentials = (certificates, repr(route.get("proxies") or None))
        return Contents(self.native.headers.items(), self.native.body, credentials, sender)

    def keep(self, whole: Response) -> Reply:
        return Reply(whole.status_code, whole.reason, whole.headers, whole.encoding, whole.content)

    def restore(self, reply: Reply) -> Response:
        response = Response()
        response.status_code, response.reason, headers, response.encoding, content = reply
        response.headers, response.raw = CaseInsensitiveDict(headers), io.BytesIO(content)
        return response

    def adopt(self, response: Response) -> Response:
        response.request = response.request or self.native
        response.url = response.url or self.url
        return response


def _clip(timeout: Any, limit: TimeLimit) -> Any:
    """Shorten a request's own `timeout`. One that is malformed stays so, to be refused."""
    if isinstance(timeout, urllib3.Timeout):
        clipped = timeout.clone()
        clipped.total = _clip(timeout.total, limit)
        return clipped
    if isinstance(timeout, tuple):
        return tuple(_clip(part, limit) for part in timeout)
    if timeout is None or (isinstance(timeout, int | float) and timeout > limit.seconds):
        return limit.seconds
    return timeout


def _translated(error: BaseException) -> BaseException:
    found = (new(error) for old, new in _TRANSLATIONS.items() if isinstance(error, old))
    return next(found, error)


_POOLING = ("pool_connections", "pool_maxsize", "max_retries", "pool_block")


def _check_options(protection: Protection, *, has_own_retries: bool) -> None:
    protection.options.check_fallbacks_are_sync()
    if has_own_retries and RETRIES in protection.options.wanted:
        raise ConfigError("Give retries or max_retries, not both: their attempts would multiply.")


class BreakerAdapter(HTTPAdapter):
    # What a pickle or a deep copy keeps.
    __attrs__ = [*HTTPAdapter.__attrs__, "_protection", "_inner"]

    def __init__(
        self,
        breakers: Breakers,
        name: Name = None,
        *,
        group: str | None = None,
        inner: BaseAdapter | None = None,
        **options: Any,
    ) -> None:
        options = values.known_keys(options, [*OPTIONS, *_POOLING, "default_timeout"], "option")
        pooling = {key: options.pop(key) for key in _POOLING if key in options}
        if inner is not None and not isinstance(inner, BaseAdapter):
            raise ConfigError(f"Invalid inner={quoted(inner)}: expected a requests adapter.")
        if inner is not None and pooling:
            raise ConfigError(
                f"Give {', '.join(pooling)} to the inner adapter, which does the I/O."
            )
        options.setdefault("default_timeout", DEFAULT_TIMEOUT)
        self._protection = protection = Protection(breakers, name, group, options)
        _check_options(protection, has_own_retries=bool(pooling.get("max_retries")))
        protection.declare(breakers)
        self._inner = inner
        super().__init__(**pooling)

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        send, sender = self._inner.send if self._inner else super().send, self._inner or self
        response: Response = self._protection.send(
            RequestsRequest(
                send, sender, request, stream, timeout, verify=verify, cert=cert, proxies=proxies
            )
        )
        response.connection = self  # Digest authentication sends its second request here.
        return response

    def close(self) -> None:
        super().close()
        if self._inner:
            self._inner.close()


# `OUTGOING` and `wrap` for `requests`: the chosen adapter sends through a breaker.
# An adapter may be of any class, so its class's `send` is hooked when a session first chooses it.

_MOCKS = ("responses", "requests_mock", "unittest")
_by_pattern = protecting(RequestsRequest)


class Wrapped(NamedTuple):
    """What a wrapped session is sending. Authentication sends again through the same adapter."""

    protection: Protection
    request: object
    adapter: object


wrapped: ContextVar[Wrapped | None] = ContextVar("breakerboard_session", default=None)


def _hook_adapter(adapter: object) -> None:
    if isinstance(adapter, BreakerAdapter):
        return
    for kind in type(adapter).__mro__:
        if send := vars(kind).get("send"):
            if not _is_mock(send):
                install(Hook(kind, "send", _send_protected))
            return


def _send_protected(send: Function, adapter: Any, args: Any, kwargs: Any) -> Any:
    request, outer = args[0] if args else kwargs.get("request"), sending.get()
    # One adapter's `send` may call another, its base class's for instance.
    if isinstance(outer, RequestsRequest) and (outer.sender is adapter or outer.native is request):
        return send(*args, **kwargs)
    if isinstance(adapter, HTTPAdapter) and _is_mock(vars(HTTPAdapter)["send"]):
        return send(*args, **kwargs)
    if (own := wrapped.get()) and (own.request is request or own.adapter is adapter):
        return own.protection.send(RequestsRequest(send, adapter, *args, **kwargs))
    return _by_pattern(send, adapter, args, kwargs)


def _is_mock(send: object) -> bool:
    """A mocked request reaches no dependency, so it passes no breaker."""
    return str(getattr(send, "__module__", "")).partition(".")[0] in _MOCKS


def _get_adapter(get: Function, session: object, args: Any, kwargs: Any) -> Any:
    adapter = get(*args, **kwargs)
    try:
        if in_force:
            _hook_adapter(adapter)
    except Exception as error:
        note_fault(error)
    return adapter


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(requests.Session, "get_adapter", _get_adapter)]


class WrappedMethod:
    name = "send"
    defaults: ClassVar[dict[str, Any]] = {"default_timeout": DEFAULT_TIMEOUT}

    def __init__(self, session: Session, protection: Protection) -> None:
        adapters = session.adapters.values()
        if any(isinstance(adapter, BreakerAdapter) for adapter in adapters):
            raise ConfigError("This session has a breaker's adapter. Use that or wrap, not both.")
        totals = {getattr(getattr(each, "max_retries", None), "total", 0) for each in adapters}
        _check_options(protection, has_own_retries=bool(totals - {0}))
        self.__self__ = session  # As a bound method has, or requests-mock would bind it again.
        self._protection = protection
        self._own_send = vars(session).get(self.name)  # If the program has replaced the method.
        vars(session)["__reduce_ex__"] = self._reduce

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle of the session is wrapped too."""
        session = self.__self__
        return _wrapped_copy, (type(session), session.__getstate__(), self._protection)

    def __call__(self, request: PreparedRequest, **options: Any) -> Any:
        session, adapter = self.__self__, None
        with suppress(Exception):  # What is wrong with the request is for the session to raise.
            adapter = session.get_adapter(request.url or "")
        if adapter is not None:
            _hook_adapter(adapter)
            _hook_replaced_send(adapter)
        send = self._own_send or partial(type(session).send, session)
        token = wrapped.set(Wrapped(self._protection, request, adapter))
        try:
            return send(request, **options)
        finally:
            wrapped.reset(token)


def _wrapped_copy(kind: Any, state: object, protection: Protection) -> Any:
    session = kind.__new__(kind)
    session.__setstate__(state)
    session.send = WrappedMethod(session, protection)
    return session


def _hook_replaced_send(adapter: object) -> None:
    """One that the program has put on the adapter itself would lead around its class's hook."""
    send = vars(adapter).get("send")
    if send and not _is_mock(send) and getattr(send, "func", None) is not _send_replaced:
        vars(adapter)["send"] = partial(_send_replaced, send, adapter)


def _send_replaced(send: Function, adapter: object, /, *args: Any, **kwargs: Any) -> Any:
    return _send_protected(send, adapter, args, kwargs)


hook_library(requests)
