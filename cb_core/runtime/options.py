"""Read the options of `protect`, `get` and `adapter`, and those in a registry's settings."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple, TypeGuard

from cb_core.circuit import policy
from cb_core.circuit.outcomes import Matcher
from cb_core.config.priorities import NORMAL, Priority, read_priority
from cb_core.errors import (
    BulkheadFullError,
    CallTimeoutError,
    CircuitOpenError,
    ConfigError,
    LoadShedError,
    RejectedError,
)
from cb_core.guards.last_good import LastGood, last_good
from cb_core.parking.park import Park, is_replaying
from cb_core.util import values
from cb_core.util.text import clean_name, describe, quoted

Fallback = Callable[..., Any]
Answer = Fallback | LastGood

_MATCHERS = ("failures", "ignore")
CALL_SITE_OPTIONS = (*_MATCHERS, "is_failure", "probe", "fallback", "priority")

# These change how or how often the work runs, so they act only where the call site allows them.
TIMEOUT, RETRIES = "timeout", "retries"
NEED_LEAVE = {
    TIMEOUT: "A timeout moves a blocking function to another thread, out of its transaction",
    RETRIES: "A retry can run the work twice",
}


class Errors(NamedTuple):
    """The types that a call site raises."""

    open: type[CircuitOpenError] = CircuitOpenError
    full: type[BulkheadFullError] = BulkheadFullError
    timeout: type[CallTimeoutError] = CallTimeoutError
    shed: type[LoadShedError] = LoadShedError


_PLAIN_ERRORS = Errors()


@dataclass(frozen=True, slots=True)
class CallOptions:
    """What belongs to one call site, and not to the breaker that it shares with others."""

    failures: Matcher | None = None
    ignore: Matcher | None = None
    is_failure: Callable[[Any], object] | None = None
    probe: bool = True
    fallback: Answer | Mapping[type[BaseException], Answer] | None = None
    last_good: LastGood | None = None  # The one among the fallbacks.
    park: Park | None = None  # The same.
    priority: Priority | None = None
    named: frozenset[str] = frozenset()  # Of NEED_LEAVE, those that its code names,
    wanted: frozenset[str] = frozenset()  # and those that it also turns on.
    is_plain: bool = True  # It asks for nothing that a lane would leave out.
    # The requests adapter has its own errors, and keeps URLs out of descriptions.
    errors: Errors = _PLAIN_ERRORS
    describe: Callable[[BaseException], str] = describe

    @property
    def failure_is_evidence(self) -> bool:
        """Tell whether a failure may move the circuit. If not, it is only counted and reported.

        A replay's payload may be at fault, also in the calls that it makes through other breakers.
        """
        return not is_replaying.get()

    def fallback_for(self, error: BaseException, *, rejected: bool) -> Answer | None:
        if isinstance(self.fallback, Mapping):
            by_type = self.fallback
            return next((by_type[kind] for kind in type(error).__mro__ if kind in by_type), None)
        return self.fallback if rejected else self.last_good

    def check_fallbacks_are_sync(self) -> None:
        for fallback in _answers(self.fallback):
            if inspect.iscoroutinefunction(fallback) or inspect.isasyncgenfunction(fallback):
                raise ConfigError(
                    f"Invalid fallback={fallback.__name__}: it is async and the call is not."
                )

    def check_fits(self, what: str, *, can_time_out: bool = False) -> None:
        """Refuse the guards that need a whole function, for a block or a generator."""
        if TIMEOUT in self.wanted and not can_time_out:
            raise ConfigError(
                f"A timeout cannot apply to {what}, since nothing can interrupt it. "
                "Protect a function, use `async with`, or give the client a timeout of its own."
            )
        if RETRIES in self.wanted:
            raise ConfigError(
                f"Retries cannot apply to {what}, which cannot be run again. Protect a function."
            )
        if self.last_good:
            raise ConfigError(
                f"last_good cannot apply to {what}, which has no result to keep. "
                "Protect a function."
            )
        if self.park:
            raise ConfigError(f"park cannot apply to {what}, which cannot be replayed.")


class Declaration(NamedTuple):
    """What code says of a breaker."""

    fields: Mapping[str, tuple[Any, str]] = {}  # Each field's value, and the place that gave it.
    allows: frozenset[str] = frozenset()  # Of NEED_LEAVE, those that some call site can obey.

    def merged(self, other: "Declaration", name: str) -> "Declaration":
        for key in self.fields.keys() & other.fields.keys():
            if self.fields[key][0] != other.fields[key][0]:
                first, second = (
                    f"{key}={policy.show_field(key, value)} at {place}"
                    for value, place in (self.fields[key], other.fields[key])
                )
                raise ConfigError(f"Breaker {name!r} is given {first} and {second}.")
        if other.is_in(self):
            return self
        return Declaration({**other.fields, **self.fields}, self.allows | other.allows)

    def is_in(self, other: "Declaration") -> bool:
        """Tell whether the other says all that this one does, with the same values."""
        for key, (value, _) in self.fields.items():
            if key not in other.fields or other.fields[key][0] != value:
                return False
        return self.allows <= other.allows

    def allowing(self, *guards: str) -> "Declaration":
        return self._replace(allows=self.allows.union(guards))


@dataclass(frozen=True, slots=True)
class Layer:
    """`defaults`, or one breaker's entry in the settings."""

    policy: Mapping[str, Any] = field(default_factory=dict)
    matchers: Mapping[str, Matcher | None] = field(default_factory=dict)


NO_OPTIONS = CallOptions()
NO_DECLARATION = Declaration()
NO_LAYER = Layer()


def read_options(
    given: Mapping[str, Any], *, may_park: bool = False
) -> tuple[CallOptions, Declaration]:
    """Split keyword arguments into what stays at the call site and what the breaker shares."""
    if not given:
        return NO_OPTIONS, NO_DECLARATION
    named = values.known_keys(given, [*policy.FIELDS, *CALL_SITE_OPTIONS], "option")
    own = {key: named.pop(key) for key in CALL_SITE_OPTIONS if key in named}
    fields = policy.read_fields(named)
    fallback = values.read("fallback", own.get("fallback"), _fallback)
    options = CallOptions(
        failures=_matcher("failures", own.get("failures")),
        ignore=_matcher("ignore", own.get("ignore")),
        is_failure=values.read("is_failure", own.get("is_failure"), _predicate),
        probe=values.read("probe", own.get("probe", True), values.flag),
        fallback=fallback,
        last_good=next((a for a in _answers(fallback) if isinstance(a, LastGood)), None),
        park=next((a for a in _answers(fallback) if isinstance(a, Park)), None),
        priority=None if own.get("priority") is None else read_priority(own["priority"]),
        named=frozenset(NEED_LEAVE.keys() & fields.keys()),
        wanted=frozenset(filter(fields.get, NEED_LEAVE)),
    )
    if (
        options.is_failure
        or options.last_good
        or options.wanted
        or options.priority not in (None, NORMAL)
    ):
        options = replace(options, is_plain=False)
    if options.park and not may_park:
        raise ConfigError(
            "park needs a function that a replayer can find by its name, so it goes on protect."
        )
    place = calling_place()
    return options, Declaration({k: (v, place) for k, v in fields.items()}, options.named)


def read_layer(given: object, where: str) -> Layer:
    if given is None:
        return NO_LAYER
    if not isinstance(given, Mapping):
        raise ConfigError(f"{where} must be a dict of options, not {quoted(given)}.")
    for option in {*CALL_SITE_OPTIONS} & given.keys() - {*_MATCHERS}:
        raise ConfigError(f"The option {option} belongs in code, at the call site (in {where}).")
    try:
        named = values.known_keys(given, [*policy.FIELDS, *_MATCHERS], "option")
        matchers = {key: _matcher(key, named.pop(key)) for key in _MATCHERS if key in named}
        return Layer(policy.read_fields(named), matchers)
    except ConfigError as error:
        raise ConfigError(f"{error} (in {where})") from None


def read_layers(given: object) -> dict[str, Layer]:
    """Read the settings of each named breaker."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"breakers must be a dict of names and options, not {quoted(given)}.")
    layers = {}
    for raw, options in given.items():
        name = clean_name(raw)
        if name in layers:
            raise ConfigError(f"The settings of breaker {name!r} are given twice.")
        layers[name] = read_layer(options, f"the settings of breaker {name!r}")
    return layers


def _matcher(option: str, given: object) -> Matcher | None:
    # The value is bound here, because `read` would fold the case of a dotted path.
    return None if given is None else values.read(option, given, lambda _: _match(given))


def _match(given: object) -> Matcher:
    if isinstance(given, str):
        given = given.split(",")
    several = isinstance(given, Iterable) and not isinstance(given, type)
    items = [_imported(item) for item in (given if several else [given])]  # type: ignore[attr-defined]
    if all(_is_exception_type(item) for item in items):
        return tuple(items)
    if len(items) == 1 and items[0] is not None and not isinstance(items[0], type):
        return _predicate(items[0])  # type: ignore[return-value]
    raise ValueError("expected exception types, their dotted paths, or one function")


def _imported(item: object) -> Any:
    if not isinstance(item, str):
        return item
    path = item.strip()
    try:
        return pkgutil.resolve_name(path if "." in path else f"builtins.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {quoted(path)} ({describe(error)})") from None


def _is_exception_type(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, BaseException)


def _predicate(given: object) -> Callable[[Any], object] | None:
    if given is None or (callable(given) and not inspect.iscoroutinefunction(given)):
        return given
    raise ValueError("expected a plain function that returns true or false")


def _answers(fallback: Answer | Mapping[Any, Answer] | None) -> list[Answer | None]:
    return list(fallback.values()) if isinstance(fallback, Mapping) else [fallback]


def _is_answer(given: object) -> TypeGuard[Answer]:
    if given is last_good:
        raise ValueError('call it, as in last_good(max_age="5m")')
    return callable(given) or isinstance(given, LastGood)


def by_exception_type(given: object) -> dict[type[BaseException], Any] | None:
    """Read a dict whose keys are exception types or tuples of them."""
    if not isinstance(given, Mapping):
        return None
    by_type = {
        kind: value
        for kinds, value in given.items()
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    }
    return by_type if all(map(_is_exception_type, by_type)) else None


def _fallback(given: object) -> Answer | dict[type[BaseException], Answer] | None:
    if given is None or _is_answer(given):
        return given
    by_type = by_exception_type(given)
    if by_type is not None and all(map(_is_answer, by_type.values())):
        for word, kind in (("last_good", LastGood), ("park", Park)):
            if len({a for a in by_type.values() if isinstance(a, kind)}) > 1:
                raise ValueError(f"a call site keeps one {word}; give it a tuple of types")
        return by_type
    raise ValueError(
        f"expected a function, or a dict such as {{{RejectedError.__name__}: function}}"
    )


def calling_place() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("cb_core."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
