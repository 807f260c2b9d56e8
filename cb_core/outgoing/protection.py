"""The options of one protected client or `OUTGOING` pattern, and each request's breaker."""

import hashlib
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any, Protocol

from cb_core.calls.admission import CallSite, admit_plainly
from cb_core.calls.last_good.answers import READS
from cb_core.calls.options import CallOptions, Client, Errors, read_options
from cb_core.calls.permit import CallPermit
from cb_core.circuit import policy
from cb_core.circuit.declaration import CALL_SITE_OPTIONS, REQUIRES_OPT_IN, TIMEOUT, Declaration
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.circuit.outcomes import Matcher
from cb_core.errors import ConfigError
from cb_core.outgoing import endpoints, errors
from cb_core.outgoing.body import TimeLimit
from cb_core.outgoing.exchange import (
    Exchange,
    judge_head,
    note_timeout,
    transmit,
    transmit_async,
    watch,
)
from cb_core.outgoing.patterns import Server
from cb_core.outgoing.request import Request, Write, expected_redirect, redirect_arrives
from cb_core.util import event_loops, values
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log_bug
from cb_core.util.process import new_id
from cb_core.util.text import MAX_GROUP, MAX_NAME, clean_name
from cb_core.worker.state import BreakerPath
from cb_core.worker.wiring import Worker

_MOST_ORIGINS = 1000
OPTIONS = (*policy.FIELDS, *CALL_SITE_OPTIONS)
Name = str | Callable[[Any], str | None] | None


class Breakers(Protocol):
    """What a client needs from a registry."""

    _origins: dict[object, BreakerPath]

    def _worker(self) -> Worker: ...

    def _is_fixed(self, worker: Worker) -> bool: ...

    def _site(self, name: str, options: CallOptions, declaration: Declaration) -> CallSite: ...


class Protection:
    def __init__(
        self,
        breakers: Breakers,
        name: Name,
        group: str | None,
        options: Mapping[str, Any],
        *,
        is_pattern: bool = False,
        is_one_host: bool = False,
        suffix: str = "",
        can_time_out: bool = True,
    ) -> None:
        """A pattern catches code that never asked for a breaker.

        So it has retries only if `options` name them, and a timeout only from there, an operator or
        the breaker's own settings. Its `shadow` does not extend to the code that did ask. The
        breaker of a pattern for one host is never capped. `suffix` follows a host in a name.
        """
        given = dict(options)
        if group is not None and (name is None or callable(name)):
            given.setdefault("alert", False)  # One customer's dead host should wake nobody.
        self.breakers = breakers
        self._is_one_host = is_one_host
        self._suffix = suffix
        self.default_timeout = values.read(
            "default_timeout", given.pop("default_timeout", None), _timeout
        )
        read, declaration = read_options(given, may_retry=not is_pattern)
        allowed = {*read.named} if is_pattern else {*REQUIRES_OPT_IN}
        allowed.update([TIMEOUT] if "deadline" in declaration.fields else [])
        only_watches = is_pattern and declaration.policy.get("shadow") is True
        declaration = declaration.watching() if only_watches else declaration.enforcing()
        self.declaration = declaration.allowing(*allowed, *[TIMEOUT] * can_time_out)
        self.options = replace(
            read,
            named=frozenset(allowed),
            only_watches=only_watches,
            is_pattern=is_pattern,
            default_failures=errors.is_not_the_callers_mistake,
        )
        self._is_plain = read.is_plain and read.fallback is None and not callable(name)
        self._key = new_id()
        self._by_client: dict[Errors, CallOptions] = {}
        self.prefix = "" if group is None else clean_name(group) + "/"
        if len(self.prefix) > MAX_GROUP + 1:
            raise ConfigError(f"Invalid group: the limit is {MAX_GROUP} characters.")
        is_fixed = not (name is None or callable(name))
        self.name = clean_name(self.prefix + clean_name(name)) if is_fixed else name

    def declare(self, breakers: Breakers) -> None:
        """List its breaker before the first request, if it has just one."""
        if isinstance(self.name, str):
            breakers._site(self.name, self.options, self.declaration)

    def send(self, request: Request) -> Any:
        if (permit := self._admit_fast(request)) is None:
            worker, name = self.breakers._worker(), self._name_for(request)
            if exchange := finish(self._exchange(BLOCKING, request, worker, name)):
                return exchange.send()
            return transmit(request, self._limit_without_breaker(worker), None)
        try:
            response = transmit(request, None, permit)
        except BaseException as error:
            permit.raised(error)
            raise
        finally:
            if request.method not in READS:
                self._note_write(request, permit)
        return _follow(request, response, permit)

    async def send_async(self, request: Request) -> Any:
        if (permit := self._admit_fast(request)) is None:
            worker, name = self.breakers._worker(), self._name_for(request)
            if exchange := await self._exchange(AWAITING, request, worker, name):
                return await exchange.send_async()
            limit = self._limit_without_breaker(worker)
            async with event_loops.timeout(limit.seconds) if limit else nullcontext():
                return await transmit_async(request, limit, None)
        try:
            response = await transmit_async(request, None, permit)
        except BaseException as error:
            permit.raised(error)
            raise
        finally:
            if request.method not in READS:
                self._note_write(request, permit)
        return _follow(request, response, permit)

    def _admit_fast(self, request: Request) -> CallPermit | None:
        """Prepare the request, and admit it if it has no guard to pass."""
        request.default_timeout = self.default_timeout
        try:
            if expected_redirect():
                request.follows_a_write = redirect_arrives(request.url)
            if path := self.fast_path_to(request.origin):
                permit = admit_plainly(path, self.options_for(request.errors))
                if permit and permit.sighting:
                    note_timeout(request, permit.sighting)
                return permit
        except Exception as error:
            _survive("The request takes the general path: admitting it", error)
        return None

    def _name_for(self, request: Request) -> str:
        """No request's credential, path or query becomes part of a name."""
        if isinstance(self.name, str):
            return self.name
        if self.name and (chosen := self.name(request.native)) is not None:
            return _valid_name(self.prefix, str(chosen))
        host, port = request.address
        return _valid_name(self.prefix, f"{host}:{port}{self._suffix}")

    async def _exchange(
        self, waits: Waits, request: Request, worker: Worker, name: str
    ) -> Exchange | None:
        """Return a request's exchange, or None if it is to be sent without a breaker."""
        options = self.options_for(request.errors)
        if (site := await self._site(waits, worker, name, request.origin, options)) is None:
            return None
        try:
            if endpoints.has_succeeded_lately(request, site.state()):
                has_recovered = endpoints.has_failed_lately(request, site.state())
                site.options = replace(
                    options, has_healthy_endpoint=True, has_recovered_endpoint=has_recovered
                )
            write = None
            if request.method not in READS:
                write = Write(request, self._key, worker.context.now())
                request.follows_a_write = request.follows_a_write or write.is_retry
            return Exchange(site, request, write)
        except Exception as error:
            _survive("The request goes unprotected: preparing it", error)
            return None

    async def site_of_server(
        self, waits: Waits, server: Server, options: CallOptions
    ) -> CallSite | None:
        name = self.name if isinstance(self.name, str) else _valid_name(self.prefix, str(server))
        return await self._site(waits, self.breakers._worker(), name, server, options)

    async def _site(
        self, waits: Waits, worker: Worker, name: str, origin: object, options: CallOptions
    ) -> CallSite | None:
        """Return None if there is no room for the breaker."""
        if name not in worker.states:
            # A name that an operator has switched gets a breaker even past `max_breakers`.
            await worker.sync.refresh(waits, worker.wants_lease(name, self.options.probe))
        try:
            if (isinstance(self.name, str) or self._is_one_host) and name not in worker.states:
                worker.table.declare(name)
            site = CallSite.at_run_time(worker, name, self.prefix[:-1], options, self.declaration)
            if site and self._is_plain:
                self._note_fast_path(origin, worker, site.ref.fast_path)
            return site
        except Exception as error:
            _survive("The request goes unprotected: finding its breaker", error)
            return None

    def _note_write(self, request: Request, permit: CallPermit) -> None:
        now = permit.state.context.now()
        try:
            Write(request, self._key, now).note_sent(now)
        except Exception as error:
            _survive("A retry of the request will look like a new call: noting it", error)

    def options_for(self, errors: Errors, is_outage: Matcher | None = None) -> CallOptions:
        """Return the options for one client. A driver's `is_outage` wins over the defaults."""
        if (options := self._by_client.get(errors)) is None:
            failures = is_outage if self.options.failures is None else self.options.failures
            client = Client.DRIVER if is_outage else Client.HTTP
            options = replace(self.options, errors=errors, failures=failures, client=client)
            self._by_client[errors] = options
        return options

    def fast_path_to(self, origin: object) -> BreakerPath | None:
        return self.breakers._origins.get((self._key, origin))

    def _note_fast_path(self, origin: object, worker: Worker, path: BreakerPath) -> None:
        key, origins = (self._key, origin), self.breakers._origins
        if self.breakers._is_fixed(worker):
            remember(origins, origin, key, path)
            if not self.breakers._is_fixed(worker):  # That changed between those two lines.
                origins.pop(key, None)

    def _limit_without_breaker(self, worker: Worker) -> TimeLimit | None:
        """Past `max_breakers`, only the time limits apply."""
        fields = {**worker.context.defaults.policy, **self.declaration.policy}
        seconds = min(filter(None, map(fields.get, ("timeout", "deadline"))), default=None)
        return TimeLimit(seconds) if seconds and TIMEOUT in self.options.named else None


def _survive(what: str, error: Exception) -> None:
    """A bug of ours must not fail a request. A wrong setting must, and so must a task's limit."""
    if isinstance(error, ConfigError) or is_abort(error):
        raise error
    log_bug(what, error)


def remember(cache: dict[object, Any], origin: object, key: object, value: object) -> None:
    """Keep what was found for an origin, within a limit, unless it has a password or a query."""
    if len(cache) >= _MOST_ORIGINS:
        cache.clear()
    if not any(mark in str(origin) for mark in "@?"):
        cache[key] = value


def _follow(request: Request, response: Any, permit: CallPermit) -> Any:
    if request.is_streamed is not False:  # A stream's duration is the time to its headers.
        permit.first_item_took = permit.duration()
    judge_head(request, response, permit)
    watch(request, response, permit, None)
    return response


def _timeout(value: object) -> Any:
    def seconds(part: object) -> float | None:
        part = part.strip().casefold() if isinstance(part, str) else part
        return None if values.is_off(part) else values.duration(part)

    if "urllib3.util.timeout.Timeout" in lineage(value):
        return value
    if isinstance(value, tuple | list):
        if len(value) != 2:
            raise ValueError("expected one duration, or one to connect and one to read")
        return tuple(map(seconds, value))
    return seconds(value)


def as_pair(timeout: Any) -> tuple[float | None, float | None]:
    """Return a client's timeout as the seconds to connect, and between reads."""
    if hasattr(timeout, "connect_timeout"):
        timeout = timeout.clone()
        timeout.start_connect()  # Or urllib3 refuses to say what a total leaves for reading.
        return timeout.connect_timeout, timeout.read_timeout
    return timeout if isinstance(timeout, tuple) else (timeout, timeout)


@lru_cache(256)
def _valid_name(prefix: str, chosen: str) -> str:
    """Make a valid name of anything, so that no customer's URL fails because of its name."""
    with suppress(ConfigError):
        return clean_name(prefix + clean_name(chosen))
    name = prefix + chosen.strip().casefold()
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = "".join(c if c.isascii() and c.isprintable() and c != "*" else "_" for c in name)
    return f"{readable[: MAX_NAME - len(digest) - 1]}~{digest}"


# Each library and class, and our module that has `WrappedMethod` for it.
_WRAPPED = {
    ("httpx", "Client"): "httpx",
    ("httpx", "AsyncClient"): "httpx",
    ("httpx2", "Client"): "httpx",
    ("httpx2", "AsyncClient"): "httpx",
    ("requests", "Session"): "requests",
    ("aiohttp", "ClientSession"): "aiohttp",
}
_CLIENTS_OWN = {
    *("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "mounts", "transport"),
    *("uds", "local_address", "socket_options", "inner"),
}


def wrap(
    breakers: Breakers, client: Any, name: Name, group: str | None, options: Mapping[str, Any]
) -> None:
    """Give one client a breaker, at the point where it has chosen how to send a request.

    Nothing that it was configured with is replaced, so its certificates, proxies, mounts and pools
    all hold, and none of them leads around the breaker.
    """
    kind = import_module(f"{__package__}.{_module_for(client)}").WrappedMethod
    if isinstance(vars(client).get(kind.name), kind):
        raise ConfigError("This client is already wrapped. Give all the options in one call.")
    if misplaced := sorted(_CLIENTS_OWN & options.keys()):
        raise ConfigError(f"Give {', '.join(misplaced)} to the client or its transport, not wrap.")
    given = values.known_keys(options, [*OPTIONS, *kind.defaults], "option")
    protection = Protection(breakers, name, group, {**kind.defaults, **given})
    method = kind(client, protection)
    protection.declare(breakers)
    vars(client)[kind.name] = method


def _module_for(client: object) -> str:
    for (library, name), module in _WRAPPED.items():
        if isinstance(client, getattr(sys.modules.get(library), name, ())):
            return module
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise ConfigError(
        "wrap takes a client of httpx or httpx2, or a session of requests or aiohttp, not "
        f"{given}. For an SDK, wrap the HTTP client that you give it, or name its host in OUTGOING."
    )
