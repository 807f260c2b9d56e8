"""One request of any HTTP client, as the core sees it. Each client has a subclass."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from http.client import HTTPConnection
from traceback import walk_tb
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from cb_core.calls.options import Errors
from cb_core.circuit.libraries import wrapped_errors
from cb_core.errors import ConfigError
from cb_core.outgoing.body import Body
from cb_core.outgoing.time_limit import TimeLimit
from cb_core.util.process import new_id
from cb_core.util.text import MAX_NAME, clean_name

# Tell an error of an upload's source, such as a file or another download, from its host's.
# Both may be of any type, so the traceback decides. The source itself is never wrapped.

# The methods of a connection that read the source, in urllib3 and in `http.client`. To reach the
# socket, they call another of its methods.
_READERS = ("request", "_send_output", "_read_readable")


class Step(NamedTuple):
    """A method that an error passed through."""

    name: str
    owner: object  # Its `self`.


def routes(error: BaseException) -> Iterator[list[Step]]:
    """Give the steps of the error and of each that it wraps, outermost first."""
    for each in wrapped_errors(error):
        # Our caller is no method, and must be left out: its locals would tie the error in a cycle.
        frames = [frame for frame, _ in walk_tb(each.__traceback__)]
        methods = [frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
        yield [Step(frame.f_code.co_name, frame.f_locals.get("self")) for frame in methods]


def passed_through(route: list[Step], owner: object) -> bool:
    return any(step.owner is owner for step in route)


def broke_in_source(error: BaseException) -> bool:
    """Judge the error of a client that sends through `http.client`."""
    for route in routes(error):
        steps = [step for step in route if isinstance(step.owner, HTTPConnection)]
        names = [step.name for step in steps if step.owner is steps[0].owner]
        if names and names[-1] in _READERS:
            return True
    return False


# Name a request's breaker. No credential, path or query becomes part of a name.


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


@lru_cache(256)
def host_name(prefix: str, host: str, port: int) -> str:
    return valid_name(prefix, f"{host}:{port}")


def valid_name(prefix: str, chosen: object) -> str:
    """Make a valid name of anything, so that no customer's URL fails because of its name."""
    with suppress(ConfigError):
        return clean_name(prefix + clean_name(str(chosen)))
    name = prefix + str(chosen).strip().casefold()
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = "".join(c if c.isascii() and c.isprintable() and c != "*" else "_" for c in name)
    return f"{readable[: MAX_NAME - len(digest) - 1]}~{digest}"


# One request of any HTTP client, as the core sees it. Each client has a subclass.

READS = ("GET", "HEAD", "OPTIONS")
REDIRECTS = (301, 302, 303, 307, 308)
IDEMPOTENT = (*READS, "PUT", "DELETE", "TRACE")
# The request that this thread or task is sending, once a breaker has admitted it. A hook on a
# client that lies below the first one then leaves it alone. True stands for every request.
sending: ContextVar["Request | bool"] = ContextVar("breakerboard_sending", default=False)

_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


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
    """A `response` here is always the client's own."""

    errors: Errors
    response_type: type  # That a fallback must return.
    native: Any  # What the user's functions are given.
    method: str
    origin: Hashable  # Quick to get, and equal only for requests with the same `address`.
    status_field = "status"  # Of a response.
    is_async = False
    is_streamed: bool | None = None  # None: the client does not say what its caller will do.
    needs_thread = False  # Nothing else can hold it to a timeout.
    default_timeout: Any = None  # For a request that has none.
    follows_a_write = False  # It is the redirect of one, or an SDK's retry.

    @property
    @abstractmethod
    def url(self) -> str: ...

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

    @abstractmethod
    def watch(self, response: Any, body: Body) -> Any:
        """Return the response, whose reading now tells `body` how it ends."""

    @abstractmethod
    def read(self, response: Any, limit: TimeLimit | None) -> Any:
        """Fetch the body, leave it readable, and return a response for `is_failure` and `keep`."""

    def close(self, response: Any) -> Any:
        """Drop a response that no caller will get. If `is_async`, it may return an awaitable."""
        return response.close()

    def read_timeout(self) -> float | None:
        """Return how long the client would wait for the response, if that is known."""
        return None

    def has_timed_out(self) -> bool:
        """Tell whether the client's own timeout is what has cancelled it."""
        return False

    def is_own_doing(self, error: BaseException) -> bool:
        """Tell whether this program broke it off, as when its upload's source raises."""
        return broke_in_source(error)

    def will_be_repeated(self, error: BaseException) -> bool:
        """Tell whether the client will hide this error and send the request again. Ask once."""
        return False

    @abstractmethod
    def broken(self, message: str) -> Exception:
        """Return the client's error for a request that was sent and got no answer."""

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
        """Return None if the body is not in memory."""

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
