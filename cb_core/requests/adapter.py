"""The adapter's options, and the choice of a breaker for each request."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol

import urllib3
from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter

from cb_core.calls.site import BreakerRef, CallSite
from cb_core.circuit import policy
from cb_core.config.declaration import CALL_SITE_OPTIONS, REQUIRES_OPT_IN, RETRIES, Declaration
from cb_core.errors import ConfigError
from cb_core.requests import elapsed, errors
from cb_core.requests.deadline import SocketDeadline
from cb_core.requests.exchange import Exchange
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.options import CallOptions, read_options
from cb_core.runtime.state import Path
from cb_core.runtime.worker import Worker
from cb_core.util import values
from cb_core.util.text import MAX_GROUP, MAX_NAME, clean_name, quoted

DEFAULT_TIMEOUT = (3.0, 15.0)  # To connect, and between reads.
_HTTP_ADAPTER_ARGUMENTS = ("pool_connections", "pool_maxsize", "max_retries", "pool_block")


class Breakers(Protocol):
    """What the adapter needs from a registry."""

    def _worker(self) -> Worker: ...

    def _site(self, name: str, options: CallOptions, declaration: Declaration) -> CallSite: ...


class _User:
    """Lives for as long as one request does, so that its host's breaker is kept."""


class BreakerAdapter(HTTPAdapter):
    def __init__(
        self,
        breakers: Breakers,
        name: str | Callable[[PreparedRequest], str | None] | None = None,
        *,
        group: str | None = None,
        inner: BaseAdapter | None = None,
        **options: Any,
    ) -> None:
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
        given, declaration = read_options(options, may_retry=True)
        self._declaration = declaration.allowing(*REQUIRES_OPT_IN)
        if RETRIES in given.wanted and pooling.get("max_retries"):
            raise ConfigError(
                "Give retries or max_retries, not both: their attempts would multiply."
            )
        given.check_fallbacks_are_sync()
        self._options = replace(
            given,
            errors=errors.ERRORS,
            describe=errors.describe,
            default_failures=errors.is_not_the_callers_mistake,
        )
        self._breakers = breakers
        self._inner = inner
        self._prefix = "" if group is None else clean_name(group) + "/"
        if len(self._prefix) > MAX_GROUP + 1:
            raise ConfigError(f"Invalid group: the limit is {MAX_GROUP} characters.")
        self._name = name
        if not (name is None or callable(name)):
            self._name = clean_name(self._prefix + clean_name(name))
            breakers._site(self._name, self._options, self._declaration)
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
        route = {"verify": verify, "cert": cert, "proxies": proxies}
        worker, name = self._breakers._worker(), self._name_for(request)
        state = worker.states.get(name)
        if state and not stream and self._options.fallback is None and self._options.is_plain:
            path = state.fast_path
            started = path.now()
            is_plain = started < path.until or path.admits_plainly(started)
            if is_plain and self._declaration.is_in(state.declaration):
                return self._send_fast(worker, path, started, request, timeout, route)

        transmit = partial(self._transmit, request, stream, timeout, route)
        site = self._site(worker, name)
        if site is None:  # Past `max_breakers`, only the time limits apply.
            fields = {**worker.context.defaults.policy, **self._declaration.values}
            seconds = min(filter(None, map(fields.get, ("timeout", "deadline"))), default=None)
            return transmit(SocketDeadline(seconds) if seconds else None)
        credentials = (self._inner, repr(cert), repr(proxies or None))
        return Exchange(site, transmit, request, stream, credentials, self._sends_once).send()

    def _send_fast(
        self,
        worker: Worker,
        path: Path,
        started: float,
        request: PreparedRequest,
        timeout: Any,
        route: dict[str, Any],
    ) -> Response:
        """Send a request that has no guard. Any answer but a 2xx is left to an `Exchange`."""
        state = path.state
        worker.runtime_names.hold(state, _user := _User())
        try:
            response = self._transmit(request, False, timeout, route, None)
            status = response.status_code
            if is_good := status < 300 and status not in state.policy.failure_statuses:
                elapsed.read_body(request, response)  # A cut one must raise before it is counted.
        except BaseException as error:
            Attempt(state, path.ticket, self._options, started).raised(error)
            raise
        if is_good:
            ended = path.now()
            path.succeed(ended - started, ended)
            return response
        site = CallSite(BreakerRef.to(worker, state.name), self._options)
        exchange = Exchange(site, lambda _: response, request, False, None)
        return exchange.run_attempt(Attempt(state, path.ticket, self._options, started))

    @property
    def _sends_once(self) -> bool:
        """Tell whether an error is from the only try, and not from the last of several."""
        sender = self._inner or self
        is_known = sender is self or type(sender).send is HTTPAdapter.send
        return is_known and isinstance(sender, HTTPAdapter) and sender.max_retries.total == 0

    def _transmit(
        self,
        request: PreparedRequest,
        stream: bool,
        timeout: Any,
        route: dict[str, Any],
        deadline: SocketDeadline | None,
    ) -> Response:
        send = self._inner.send if self._inner else super().send
        limit = self._default_timeout if timeout is None else timeout
        if deadline is None:
            response = send(request, stream=stream, timeout=limit, **route)
        else:
            if timeout is None and limit == DEFAULT_TIMEOUT:
                limit = (DEFAULT_TIMEOUT[0], None)  # Or it would cut a longer deadline short.
            with deadline.applied(self._inner or self, request, **route):
                response = send(request, stream=stream, timeout=deadline.clip(limit), **route)
        response.connection = self  # Digest authentication sends its second request here.
        return response

    def close(self) -> None:
        super().close()
        if self._inner:
            self._inner.close()

    def _name_for(self, request: PreparedRequest) -> str:
        if isinstance(self._name, str):
            return self._name
        if self._name and (chosen := self._name(request)) is not None:
            return _valid_name(self._prefix, chosen)
        url = request.url or ""
        origin = url[: url.find("/", url.find("://") + 3) + 1]
        # Keep passwords and queries out of the cache.
        if "://" not in origin or "@" in origin or "?" in origin:
            return _host_name(self._prefix, url)
        return _cached_host_name(self._prefix, origin)

    def _site(self, worker: Worker, name: str) -> CallSite | None:
        if isinstance(self._name, str):
            worker.table.declare(name, self._declaration)
        elif name not in worker.states:
            # A name that an operator has switched gets a breaker even past `max_breakers`.
            worker.sync.wait(worker.wants_lease(name, self._options.probe))
        group = self._prefix[:-1]
        return CallSite.at_run_time(worker, name, group, self._options, self._declaration)


def _host_name(prefix: str, text: str) -> str:
    url = urllib3.util.parse_url(text)
    host = (url.host or "").rstrip(".").lower()
    return _valid_name(prefix, f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}")


_cached_host_name = lru_cache(256)(_host_name)


def _valid_name(prefix: str, chosen: object) -> str:
    """Make a valid name of anything, so that no customer's URL fails because of its name."""
    with suppress(ConfigError):
        return clean_name(prefix + clean_name(str(chosen)))
    name = prefix + str(chosen).strip().casefold()
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = "".join(c if c.isascii() and c.isprintable() and c != "*" else "_" for c in name)
    return f"{readable[: MAX_NAME - len(digest) - 1]}~{digest}"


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
