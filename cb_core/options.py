"""Read the options of `protect`, `get` and `adapter`, and those in a registry's settings."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from cb_core import policy, values
from cb_core.errors import CircuitOpenError, ConfigError, RejectedError
from cb_core.outcomes import Matcher
from cb_core.text import clean_name, describe, quoted

Fallback = Callable[..., Any]

_MATCHERS = ("failures", "ignore")
CALL_SITE_OPTIONS = (*_MATCHERS, "is_failure", "probe", "fallback")


@dataclass(frozen=True, slots=True)
class CallOptions:
    """What belongs to one call site, and not to the breaker that it shares with others."""

    failures: Matcher | None = None
    ignore: Matcher | None = None
    is_failure: Callable[[Any], object] | None = None
    probe: bool = True
    fallback: Fallback | Mapping[type[BaseException], Fallback] | None = None
    # The requests adapter has its own rejection, and keeps URLs out of descriptions.
    rejection: type[CircuitOpenError] = CircuitOpenError
    describe: Callable[[BaseException], str] = describe

    def fallback_for(self, error: BaseException, *, rejected: bool) -> Fallback | None:
        if isinstance(self.fallback, Mapping):
            by_type = self.fallback
            return next((by_type[kind] for kind in type(error).__mro__ if kind in by_type), None)
        return self.fallback if rejected else None

    def check_fallbacks_are_sync(self) -> None:
        given = self.fallback.values() if isinstance(self.fallback, Mapping) else [self.fallback]
        for fallback in given:
            if inspect.iscoroutinefunction(fallback) or inspect.isasyncgenfunction(fallback):
                raise ConfigError(
                    f"Invalid fallback={fallback.__name__}: it is async and the call is not."
                )


class Declaration(NamedTuple):
    """The policy that code gave a breaker: each field's value, and the place that gave it."""

    fields: Mapping[str, tuple[Any, str]] = {}

    def merged(self, other: "Declaration", name: str) -> "Declaration":
        for key in self.fields.keys() & other.fields.keys():
            if self.fields[key][0] != other.fields[key][0]:
                first, second = (
                    f"{key}={policy.show_field(key, value)} at {place}"
                    for value, place in (self.fields[key], other.fields[key])
                )
                raise ConfigError(f"Breaker {name!r} is given {first} and {second}.")
        if other.fields.keys() <= self.fields.keys():
            return self
        return Declaration({**other.fields, **self.fields})


@dataclass(frozen=True, slots=True)
class Layer:
    """`defaults`, or one breaker's entry in the settings."""

    policy: Mapping[str, Any] = field(default_factory=dict)
    matchers: Mapping[str, Matcher | None] = field(default_factory=dict)


NO_OPTIONS = CallOptions()
NO_DECLARATION = Declaration()
NO_LAYER = Layer()


def read_options(given: Mapping[str, Any]) -> tuple[CallOptions, Declaration]:
    """Split keyword arguments into what stays at the call site and what the breaker shares."""
    if not given:
        return NO_OPTIONS, NO_DECLARATION
    named = values.known_keys(given, [*policy.FIELDS, *CALL_SITE_OPTIONS], "option")
    options = CallOptions(
        failures=_matcher("failures", named.pop("failures", None)),
        ignore=_matcher("ignore", named.pop("ignore", None)),
        is_failure=values.read("is_failure", named.pop("is_failure", None), _predicate),
        probe=values.read("probe", named.pop("probe", True), values.flag),
        fallback=values.read("fallback", named.pop("fallback", None), _fallback),
    )
    place = _calling_place()
    return options, Declaration({k: (v, place) for k, v in policy.read_fields(named).items()})


def read_layer(given: object, where: str) -> Layer:
    if given is None:
        return NO_LAYER
    if not isinstance(given, Mapping):
        raise ConfigError(f"{where} must be a dict of options, not {quoted(given)}.")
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


def _fallback(given: object) -> Fallback | dict[type[BaseException], Fallback] | None:
    if given is None or callable(given):
        return given
    if isinstance(given, Mapping):
        by_type = {
            kind: fallback
            for kinds, fallback in given.items()
            for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        }
        if all(map(_is_exception_type, by_type)) and all(map(callable, by_type.values())):
            return by_type
    raise ValueError(
        f"expected a function, or a dict such as {{{RejectedError.__name__}: function}}"
    )


def _calling_place() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("cb_core."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
