"""The options of one protected client or `OUTGOING` pattern, and each request's breaker."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from cb_core.calls.admission import CallSite, admit_plainly
from cb_core.calls.options import CallOptions, Errors, read_options
from cb_core.calls.permit import CallPermit
from cb_core.circuit import policy
from cb_core.circuit.declaration import CALL_SITE_OPTIONS, REQUIRES_OPT_IN, TIMEOUT, Declaration
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.errors import ConfigError, RejectedError
from cb_core.outgoing import errors, writes
from cb_core.outgoing.body import Body
from cb_core.outgoing.exchange import Exchange, judge_head, transmit, transmit_async, watch
from cb_core.outgoing.request import READS, Request, host_name, valid_name
from cb_core.outgoing.time_limit import TimeLimit
from cb_core.util import event_loops, values
from cb_core.util.event_loops import AWAITING
from cb_core.util.logs import log_bug
from cb_core.util.process import new_id
from cb_core.util.text import MAX_GROUP, clean_name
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
    ) -> None:
        """A pattern catches code that never asked for a breaker.

        So a timeout or a retry applies to it only if `options` name it, and its `shadow` does not
        extend to the code that did ask. The breaker of a pattern for one host is never capped.
        """
        given = dict(options)
        if group is not None and (name is None or callable(name)):
            given.setdefault("alert", False)  # One customer's dead host should wake nobody.
        self.breakers = breakers
        self._is_one_host = is_one_host
        self.default_timeout = values.read(
            "default_timeout", given.pop("default_timeout", None), _timeout
        )
        read, declaration = read_options(given, may_retry=not is_pattern)
        allowed = {*read.named} if is_pattern else {*REQUIRES_OPT_IN}
        allowed.update([TIMEOUT] if "deadline" in declaration.fields else [])
        only_watches = is_pattern and declaration.policy.get("shadow") is True
        declaration = declaration.watching() if only_watches else declaration.enforcing()
        self.declaration = declaration.allowing(*allowed)
        self.options = replace(
            read,
            named=frozenset(allowed),
            only_watches=only_watches,
            default_failures=errors.is_not_the_callers_mistake,
        )
        self._is_plain = read.is_plain and read.fallback is None and not callable(name)
        self._key = new_id()
        self._by_client: dict[Errors, CallOptions] = {}
        self._prefix = "" if group is None else clean_name(group) + "/"
        if len(self._prefix) > MAX_GROUP + 1:
            raise ConfigError(f"Invalid group: the limit is {MAX_GROUP} characters.")
        is_fixed = not (name is None or callable(name))
        self.name = clean_name(self._prefix + clean_name(name)) if is_fixed else name

    def declare(self, breakers: Breakers) -> None:
        """List its breaker before the first request, if it has just one."""
        if isinstance(self.name, str):
            breakers._site(self.name, self.options, self.declaration)

    def name_for(self, request: Request) -> str:
        if isinstance(self.name, str):
            return self.name
        if self.name and (chosen := self.name(request.native)) is not None:
            return valid_name(self._prefix, chosen)
        return host_name(self._prefix, *request.address)

    def send(self, request: Request, worker: Worker | None = None) -> Any:
        permit = self._admit_fast(request)
        if permit is None:
            worker, name = worker or self.breakers._worker(), self.name_for(request)
            if name not in worker.states:
                # A name that an operator has switched gets a breaker even past `max_breakers`.
                worker.sync.wait(worker.wants_lease(name, self.options.probe))
            with self._exchange(request, worker, name) as exchange:
                if exchange:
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

    async def send_async(self, request: Request, worker: Worker | None = None) -> Any:
        permit = self._admit_fast(request)
        if permit is None:
            worker, name = worker or self.breakers._worker(), self.name_for(request)
            if name not in worker.states:
                await worker.sync.refresh(AWAITING, worker.wants_lease(name, self.options.probe))
            with self._exchange(request, worker, name) as exchange:
                if exchange:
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
            if writes.expected_redirect():
                request.follows_a_write = writes.redirect_arrives(request.url)
            if path := self.breakers._origins.get((self._key, request.origin)):
                return admit_plainly(path, self._options_for(request))
        except Exception as error:
            _survive("The request takes the general path: admitting it", error)
        return None

    @contextmanager
    def _exchange(self, request: Request, worker: Worker, name: str) -> Iterator[Exchange | None]:
        """Give a request's exchange, or None if it is to be sent without a breaker."""
        exchange = write = None
        try:
            if site := self._site(request, worker, name):
                if request.method not in READS:
                    write = writes.begin_write(request, self._key, worker.context.now())
                    request.follows_a_write = request.follows_a_write or write.is_retry
                exchange = Exchange(site, request)
        except Exception as error:
            _survive("The request goes unprotected: finding its breaker", error)
        try:
            yield exchange
        except RejectedError as rejection:
            if write:  # A refusal must not hide that an earlier try was sent.
                rejection._may_be_a_retry = write.may_be_a_retry
            raise
        finally:
            if write and exchange and exchange.permit:
                write.note_sent(worker.context.now())
        if exchange and self._is_plain:
            self._note_fast_path(request, worker, exchange.site)

    def _note_write(self, request: Request, permit: CallPermit) -> None:
        now = permit.state.context.now()
        try:
            writes.begin_write(request, self._key, now).note_sent(now)
        except Exception as error:
            _survive("A retry of the request will look like a new call: noting it", error)

    def _options_for(self, request: Request) -> CallOptions:
        if (options := self._by_client.get(request.errors)) is None:
            options = self._by_client[request.errors] = replace(self.options, errors=request.errors)
        return options

    def _site(self, request: Request, worker: Worker, name: str) -> CallSite | None:
        """Return the request's call site, unless there is no room for its breaker."""
        if (isinstance(self.name, str) or self._is_one_host) and name not in worker.states:
            worker.table.declare(name)
        options, group = self._options_for(request), self._prefix[:-1]
        return CallSite.at_run_time(worker, name, group, options, self.declaration)

    def _note_fast_path(self, request: Request, worker: Worker, site: CallSite) -> None:
        key, origins = (self._key, request.origin), self.breakers._origins
        try:
            remember(origins, request, key, site.state().fast_path)
        except Exception as error:
            _survive("The next request takes the general path: noting its breaker", error)
        if not self.breakers._is_fixed(worker):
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


def remember(cache: dict[object, Any], request: Request, key: object, value: object) -> None:
    """Keep what was found for an origin, within a limit, unless it has a password or a query."""
    if len(cache) >= _MOST_ORIGINS:
        cache.clear()
    if not any(mark in str(request.origin) for mark in "@?"):
        cache[key] = value


def _follow(request: Request, response: Any, permit: CallPermit) -> Any:
    if request.is_streamed is not False:  # A stream's duration is the time to its headers.
        permit.first_item_took = permit.duration()
    judge_head(request, response, permit)
    return watch(request, response, Body(permit, None))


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
    """Return a `default_timeout` as the seconds to connect, and between reads."""
    if hasattr(timeout, "connect_timeout"):
        return timeout.connect_timeout, timeout.read_timeout
    return timeout if isinstance(timeout, tuple) else (timeout, timeout)
