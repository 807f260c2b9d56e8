"""Read the options of `protect`, `get` and `adapter`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

from cb_core.calls.last_good import LastGood, last_good
from cb_core.circuit import policy
from cb_core.circuit.declaration import (
    CALL_SITE_OPTIONS,
    NO_DECLARATION,
    REQUIRES_OPT_IN,
    RETRIES,
    TIMEOUT,
    Declaration,
    by_exception_type,
    calling_place,
    read_matcher,
    read_predicate,
)
from cb_core.circuit.outcomes import Matcher, members
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    ConfigError,
    LoadShedError,
    RateLimitedError,
    RejectedError,
)
from cb_core.util import values
from cb_core.worker.ambient import NORMAL, Priority, read_priority

Fallback = Callable[..., Any]
Answer = Fallback | LastGood
Receipt_co = TypeVar("Receipt_co", covariant=True)


class Parks(Generic[Receipt_co]):
    """The base of `park`, a fallback that the parking feature carries out, giving a receipt."""


class Errors(NamedTuple):
    """The types that a call site raises."""

    open: type[CircuitOpenError] = CircuitOpenError
    full: type[BulkheadFullError] = BulkheadFullError
    timeout: type[CallTimeoutError] = CallTimeoutError
    shed: type[LoadShedError] = LoadShedError
    rate: type[RateLimitedError] = RateLimitedError


_PLAIN_ERRORS = Errors()


class Client(Enum):
    """What makes a call site's calls."""

    FUNCTION = "function"  # The user's, or a block.
    HTTP = "http"
    DRIVER = "driver"  # Of Redis, a database or a mail server.
    BACKEND = "backend"  # Django's, for a cache, a replica or mail.


@dataclass(frozen=True, slots=True)
class CallOptions:
    """What belongs to one call site, and not to the breaker that it shares with others."""

    failures: Matcher | None = None
    ignore: Matcher | None = None
    retry_on: Matcher | None = None
    is_failure: Callable[[Any], object] | None = None
    probe: bool = True
    fallback: Answer | Mapping[type[BaseException], Answer] | None = None
    last_good: LastGood | None = None  # The one among the fallbacks.
    park: Parks[object] | None = None  # The same.
    priority: Priority | None = None
    only_watches: bool = False  # It is in shadow mode, even where its breaker is not.
    own_connection: bool = False  # It may query on a timeout's thread.
    is_evidence: bool = True  # Its outcomes may move the circuit.
    is_pattern: bool = False  # `OUTGOING` made it, so the code around it knows of no breaker.
    is_route: bool = False  # It stands before a view, and is no call of the view's.
    client: Client = Client.FUNCTION
    has_healthy_endpoint: bool = False  # Its request goes to one that has lately succeeded,
    has_recovered_endpoint: bool = False  # and that had been failing before.
    named: frozenset[str] = frozenset()  # Of REQUIRES_OPT_IN, those that its code names,
    wanted: frozenset[str] = frozenset()  # and those that it also turns on.
    is_plain: bool = True  # It asks for nothing that the fast path leaves out.
    errors: Errors = _PLAIN_ERRORS  # An HTTP client has its own.
    default_failures: Matcher | None = None  # Where neither code nor settings give `failures`.

    @property
    def refuses_plainly(self) -> bool:
        """Tell whether a refused call only raises the usual error."""
        return self.fallback is None and self.errors is _PLAIN_ERRORS

    @property
    def answers_errors(self) -> bool:
        """Tell whether it has a fallback for more than its own breaker's refusals."""
        return isinstance(self.fallback, dict) or self.last_good is not None

    def fallback_for(self, error: BaseException, *, rejected: bool) -> Answer | None:
        """Return the answer to an error. `rejected` means that this call itself never began."""
        if not isinstance(self.fallback, Mapping):
            return self.fallback if rejected else self.last_good
        by_type = {
            kind: answer
            for kind, answer in self.fallback.items()
            if rejected or not issubclass(kind, RejectedError)
        }

        def most_specific(each: BaseException) -> Answer | None:
            return next((by_type[kind] for kind in type(each).__mro__ if kind in by_type), None)

        if isinstance(error, BaseExceptionGroup) and type(error) not in by_type:
            first, *others = map(most_specific, members(error))
            if first is not None and all(other is first for other in others):
                return first
        return most_specific(error)

    def fallback_functions(self) -> list[Fallback]:
        """Return the fallbacks that are called with the error and the call's arguments."""
        return [a for a in _answers(self.fallback) if callable(a) and not isinstance(a, Parks)]

    def check_fallbacks_are_sync(self) -> None:
        for fallback in self.fallback_functions():
            if inspect.iscoroutinefunction(fallback) or inspect.isasyncgenfunction(fallback):
                raise ConfigError(
                    f"Invalid fallback={fallback.__name__}: it is async and the call is not. "
                    "Give a plain function."
                )

    def check_fits(self, what: str, *, can_time_out: bool = False) -> None:
        """Refuse the guards that need a whole function, for a block or a generator."""
        if TIMEOUT in self.wanted and not can_time_out:
            raise ConfigError(
                f"A timeout cannot apply to {what}, since nothing can interrupt it. "
                "Protect a function, use `async with`, or give the client a timeout of its own."
            )
        if RETRIES in self.wanted or self.retry_on is not None:
            raise ConfigError(
                f"Retries cannot apply to {what}, which cannot be run again. Protect a function."
            )
        if self.last_good:
            raise ConfigError(
                f"last_good cannot apply to {what}, which has no result to keep. "
                "Protect a function."
            )
        if self.park:
            raise ConfigError(
                f"park cannot apply to {what}, which cannot be replayed. Protect a function."
            )


NO_OPTIONS = CallOptions()


def read_options(
    given: Mapping[str, Any], *, may_park: bool = False, may_retry: bool = False
) -> tuple[CallOptions, Declaration]:
    """Split keyword arguments into what stays at the call site and what the breaker shares."""
    if not given:
        return NO_OPTIONS, NO_DECLARATION
    if "key" in given:
        raise ConfigError(
            "key goes on protect, which sees the call's arguments. Where the keys are few, put "
            'the key in the name: get(f"shards/{shard}"). An adapter takes a function as its name.'
        )
    named = values.known_keys(given, [*policy.FIELDS, *CALL_SITE_OPTIONS], "option")
    own = {key: named.pop(key) for key in CALL_SITE_OPTIONS if key in named}
    fields = policy.read_fields(named)
    fallback = values.read("fallback", own.get("fallback"), _fallback)
    options = CallOptions(
        failures=read_matcher("failures", own.get("failures")),
        ignore=read_matcher("ignore", own.get("ignore")),
        retry_on=read_matcher("retry_on", own.get("retry_on")),
        is_failure=values.read("is_failure", own.get("is_failure"), read_predicate),
        probe=values.read("probe", own.get("probe", True), values.flag),
        fallback=fallback,
        last_good=next((a for a in _answers(fallback) if isinstance(a, LastGood)), None),
        park=next((a for a in _answers(fallback) if isinstance(a, Parks)), None),
        priority=None if own.get("priority") is None else read_priority(own["priority"]),
        own_connection=values.read("own_connection", own.get("own_connection", False), values.flag),
        named=frozenset(REQUIRES_OPT_IN.keys() & fields.keys()),
        wanted=frozenset(filter(fields.get, REQUIRES_OPT_IN)),
    )
    if (
        options.is_failure
        or options.last_good
        or options.wanted
        or options.priority not in (None, NORMAL)
    ):
        options = replace(options, is_plain=False)
    if options.retry_on is not None and not (may_retry or RETRIES in options.named):
        raise ConfigError(
            "retry_on does nothing without retries. Add retries=2, or retries=0 to leave the "
            "number to the settings."
        )
    if options.own_connection and not (may_retry or TIMEOUT in options.named):
        raise ConfigError(
            'own_connection does nothing without a timeout. Add timeout="2s", or timeout=None to '
            "leave it to the settings."
        )
    if options.park and not may_park:
        raise ConfigError(
            "park needs a function that a replayer can find by its name, so it goes on protect."
        )
    allows = options.named | {options.priority} if options.priority else options.named
    return options, Declaration(fields, dict.fromkeys(fields, calling_place()), allows=allows)


def _answers(fallback: Answer | Mapping[Any, Answer] | None) -> list[Any]:
    return list(fallback.values()) if isinstance(fallback, Mapping) else [fallback]


def _is_answer(given: object) -> TypeGuard[Answer]:
    if given is last_good:
        raise ValueError('call it, as in last_good(max_age="5m")')
    return callable(given) or isinstance(given, LastGood)


def _fallback(given: object) -> Answer | dict[type[BaseException], Answer] | None:
    if given is None or _is_answer(given):
        return given
    by_type = by_exception_type(given)
    if by_type is not None and all(map(_is_answer, by_type.values())):
        for word, kind in (("last_good", LastGood), ("park", Parks)):
            if len({a for a in by_type.values() if isinstance(a, kind)}) > 1:
                raise ValueError(f"a call site keeps one {word}; give it a tuple of types")
        return by_type
    raise ValueError(
        f"expected a function, or a dict such as {{{RejectedError.__name__}: function}}"
    )


_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Kind(Enum):
    FUNCTION = auto()
    COROUTINE = auto()
    GENERATOR = auto()
    ASYNC_GENERATOR = auto()


def kind_of(fn: Any) -> Kind:
    while isinstance(fn, partial | staticmethod | classmethod) and not _is_async(fn):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    tests: dict[Kind, Callable[[Any], bool]] = {
        Kind.COROUTINE: _is_async,
        Kind.ASYNC_GENERATOR: inspect.isasyncgenfunction,
        Kind.GENERATOR: inspect.isgeneratorfunction,
    }
    found = (kind for kind, test in tests.items() if test(fn) or test(type(fn).__call__))
    return next(found, Kind.FUNCTION)


def yields(fn: Any) -> bool:
    """Tell whether it is a generator function, sync or async. It is quick for the usual kinds."""
    if type(fn) in (FunctionType, MethodType) and (code := getattr(fn, "__code__", None)):
        return bool(code.co_flags & _YIELDS)
    return not inspect.isbuiltin(fn) and kind_of(fn) in (Kind.GENERATOR, Kind.ASYNC_GENERATOR)


def _is_async(fn: Any) -> bool:
    # Before Python 3.12, only asyncio knows the mark on Django's async views and sync_to_async.
    module = inspect if sys.version_info >= (3, 12) else sys.modules.get("asyncio", inspect)
    return bool(getattr(module, "iscoroutinefunction", inspect.iscoroutinefunction)(fn))
