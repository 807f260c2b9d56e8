"""One request of any HTTP client, as the core sees it, and the writes that it may follow."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit
from weakref import WeakKeyDictionary

from cb_core.calls.last_good.answers import READS
from cb_core.calls.options import Errors
from cb_core.outgoing.body import Body, TimeLimit
from cb_core.outgoing.errors import broke_in_source
from cb_core.util.process import new_id

REDIRECTS = (301, 302, 303, 307, 308)
IDEMPOTENT = (*READS, "PUT", "DELETE", "TRACE")
# The request that this thread or task is sending, once a breaker has admitted it. A hook on a
# client that lies below the first one then leaves it alone. True stands for every request.
sending: ContextVar["Request | bool"] = ContextVar("breakerboard_sending", default=False)

_PATH = re.compile(r"//[^/?#]*([^?#]*)")
_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def clean_host(host: str) -> str:
    """Return the one spelling of a host that all clients agree on."""
    host = host.rstrip(".").lower()
    if not host.isascii():
        with suppress(UnicodeError):
            return host.encode("idna").decode()
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def default_port(scheme: str) -> int:
    return 443 if scheme in ("https", "wss") else 80


def origin_of(url: str) -> str:
    """Return a URL up to its path, or all of it if it has none."""
    return url[: url.find("/", url.find("://") + 3) + 1] or url


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(origin_of(url))
    return clean_host(parts.hostname or ""), parts.port or default_port(parts.scheme)


class Reply(NamedTuple):
    """A whole response without its request, which holds credentials."""

    status: int
    reason: str
    headers: Mapping[str, str]
    encoding: str | None
    content: bytes


class Contents(NamedTuple):
    """What tells one read from another."""

    headers: Iterable[tuple[str, str | bytes]]
    body: object
    credentials: object  # Those outside the request, such as a client certificate.
    # The user's own adapter or transport, if that sends it. It may add credentials unseen.
    sender: object = None


class Request(ABC):
    """Each client has a subclass. A `response` here is always the client's own."""

    errors: Errors
    response_type: type  # That a fallback must return.
    broken: Callable[[str], Exception]  # Its error for a request that was sent and got no answer.
    native: Any  # What the user's functions are given.
    method: str
    origin: Hashable  # Quick to get, and equal only for requests with the same `address`.
    status_field = "status"  # Of a response.
    is_async = False
    is_streamed: bool | None = None  # None: the client does not say what its caller will do.
    needs_thread = False  # It blocks, but not in `http.client`, so only that holds it to a timeout.
    default_timeout: Any = None  # For a request that has none.
    follows_a_write = False  # It is the redirect of one, or an SDK's retry.

    @property
    def url(self) -> str:
        return str(self.native.url)

    @property
    def path(self) -> str:
        """As it is sent, without the query."""
        found = _PATH.search(self.url)
        return (found and found[1]) or "/"

    @property
    def headers(self) -> Mapping[str, Any]:
        headers: Mapping[str, Any] = self.native.headers
        return headers

    @property
    def address(self) -> tuple[str, int]:
        """Its host, as `clean_host` spells it, and its port."""
        return address_of(self.url)

    @abstractmethod
    def send(self, limit: TimeLimit | None) -> Any:
        """Return the response, or if `is_async` an awaitable, as soon as the headers are in."""

    def status(self, response: Any) -> int:
        return getattr(response, self.status_field) or 0  # A mock may have none.

    def note_redirect(self, response: Any) -> None:
        """If it is or follows a write, and is redirected, expect the request that comes next."""
        is_write = self.method not in READS or self.follows_a_write
        if is_write and self.status(response) in REDIRECTS and "location" in response.headers:
            with suppress(ValueError):  # The client will not follow it either.
                _target.set(_place(urljoin(self.url, response.headers["location"])))

    @abstractmethod
    def watch(self, response: Any, body: Body) -> None:
        """Have the reading of the response tell `body` how it ends."""

    @abstractmethod
    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        """Fetch the body, leave it readable, and return a response for `is_failure` and `keep`."""

    def close(self, response: Any) -> Any:
        """Drop a response that no caller will get. If `is_async`, it may return an awaitable."""
        return response.close()

    def read_timeout(self) -> float | None:
        """Return how long the client would wait for the response, if that is known."""
        return None

    def has_timeout(self) -> bool | None:
        """Tell whether the client would ever stop waiting for it, if that is known."""
        return self.read_timeout() is not None

    def has_timed_out(self, error: BaseException) -> bool:
        """Tell whether the client's own timeout is what has cancelled it."""
        return False

    def is_excused(self, error: BaseException) -> bool:
        """Tell whether the host is not to blame, as when an upload's source raises. Ask once."""
        return broke_in_source(error)

    # For retries.

    @abstractmethod
    def can_resend(self) -> bool:
        """Tell whether the body can be sent again."""

    def rewind(self) -> None:  # noqa: B027
        """Make the body ready to be sent again."""

    @abstractmethod
    def never_left(self, error: BaseException) -> bool:
        """Tell whether the error proves that nothing was sent."""

    # For fallbacks.

    @abstractmethod
    def contents(self) -> Contents | None:
        """It is asked only if it `can_resend`. None means that the body cannot be compared."""

    @abstractmethod
    def keep(self, whole: Any) -> Reply: ...

    @abstractmethod
    def restore(self, reply: Reply) -> Any: ...

    def adopt(self, response: Any) -> Any:
        """Make a fallback's response fit to be this request's."""
        return response

    def certificate_of(self, sender: object) -> str | None:
        """Stand in for the client certificate that a pool may hold and does not show."""
        return _tokens.setdefault(sender, new_id()) if self.url.startswith("https") else None


# A rejection says that nothing was sent, so a request that follows a write must not get one.
#
# Most clients do not link a redirect to its write. But it is the next request that their thread or
# task sends, and it goes where the response said.

_target: ContextVar[object] = ContextVar("breakerboard_redirect", default=None)
expected_redirect = _target.get


def is_expected_redirect(url: str) -> bool:
    target = _target.get()
    return target is not None and _place(url) == target


def redirect_arrives(url: str) -> bool:
    """Tell whether this is the expected request. None is expected after it."""
    try:
        return is_expected_redirect(url)
    finally:
        _target.set(None)


def _place(url: str) -> object:
    parts = urlsplit(url)
    return parts.hostname, unquote(parts.path) or "/"


# An SDK retries above the HTTP client, and raises only its last try's error. So each thread or task
# remembers the writes that it has lately sent. The headers below tell a retry from a new call.
# Without them, any write to the same host may be a retry.

# The tries of one call have the same value. Stripe sends the first, and boto3 the second.
_CALL_IDS = ("idempotency-key", "amz-sdk-invocation-id")
_TRIES_BEFORE = "x-stainless-retry-count"  # Of openai and anthropic.
_REMEMBERED_SECONDS = 900.0  # Longer than those SDKs wait for a reply and then pause.
_MOST_REMEMBERED = 32

# When each call last sent. Tasks inherit the dict, so it is replaced and never changed.
_sent: ContextVar[dict[int, float]] = ContextVar("breakerboard_writes")


class Write:
    """A write, compared with the earlier ones that went through the same `sender`."""

    def __init__(self, request: Request, sender: str, now: float) -> None:
        headers = {name.lower(): value for name, value in request.headers.items()}
        call_id = next((headers[name] for name in _CALL_IDS if name in headers), None)
        self._call = hash((sender, request.origin, call_id))  # An origin may hold a password.
        if call_id is None and headers.get(_TRIES_BEFORE) == "0":
            _sent.set(dict(self._others()))
        self.may_be_a_retry = now - _sent.get({}).get(self._call, -inf) < _REMEMBERED_SECONDS
        self.is_retry = self.may_be_a_retry and (call_id is not None or _TRIES_BEFORE in headers)

    def note_sent(self, now: float) -> None:
        _sent.set(dict([*self._others(), (self._call, now)][-_MOST_REMEMBERED:]))

    def _others(self) -> list[tuple[int, float]]:
        return [(call, at) for call, at in _sent.get({}).items() if call != self._call]
