"""An operator's order to rehearse a fault, as settings keep it, and the mark on its errors."""

import builtins
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit import libraries
from cb_core.circuit.policy import Policy
from cb_core.errors import ConfigError
from cb_core.stores import json_fields
from cb_core.util import values

ALLOWED = "injection"  # Among what a worker's report allows, if it has `allow_injection`.
HEADER = "Breakerboard-Injected"  # On a response that a rehearsal made up.
_FIELD = "breakerboard_injected"  # On an exception that a rehearsal caused.
LONGEST = 86400.0
# Stored text only chooses among these, so it never causes an import.
ERRORS = (
    *("TimeoutError", "ConnectionError", "ConnectionRefusedError", "ConnectionResetError"),
    *("OSError", "RuntimeError"),
)


class Fault(NamedTuple):
    error: str | int | None  # One of `ERRORS`, or an HTTP status.
    latency: float | None
    share: float

    @classmethod
    def read(cls, error: object, latency: object, share: object) -> "Fault":
        fault = cls(
            values.read("error", error, _error),
            values.read("latency", latency, _latency),
            values.read("share", share, values.share),
        )
        if fault.error is None and fault.latency is None:
            raise ConfigError("There is nothing to inject: give an error, a latency or both.")
        return fault

    @property
    def error_type(self) -> type[Exception] | None:
        return getattr(builtins, self.error) if isinstance(self.error, str) else None

    def is_excused(self, policy: Policy) -> bool:
        """Tell whether it is a status that the policy counts as no failure."""
        return isinstance(self.error, int) and self.error not in policy.failure_statuses

    def __str__(self) -> str:
        delay = f"a delay of {values.show_duration(self.latency)}" if self.latency else None
        error = f"HTTP {self.error}" if isinstance(self.error, int) else self.error
        what = " and then ".join(filter(None, (delay, error)))
        return f"{what} in {values.show_share(self.share)} of calls"


class Injection(NamedTuple):
    fault: Fault
    until: float = inf  # On this process's clock.
    actor: str = ""
    reason: str = ""
    is_a_tests: bool = False  # It is in no store, and needs no `allow_injection`.

    @classmethod
    def read(cls, settings: Mapping[str, Any], offset: float) -> "Injection | None":
        """One that is damaged, or has no end, injects nothing."""
        try:
            fields = json_fields.get(settings, "inject", dict, {})
            return cls(
                Fault.read(*map(fields.get, Fault._fields)),
                json_fields.number(fields, "until", -inf) - offset,
                json_fields.text(fields, "actor"),
                json_fields.text(fields, "reason"),
            )
        except ValueError:
            return None


def mark(error: BaseException) -> None:
    """Tell the outer breakers that this exception reaches that a rehearsal caused it."""
    with suppress(AttributeError):  # It may be frozen.
        setattr(error, _FIELD, True)


def is_marked(error: BaseException) -> bool:
    return any(libraries.peek(each, _FIELD) is True for each in libraries.wrapped_errors(error))


def is_made_up(response: object) -> bool:
    with suppress(Exception):  # It may be any object.
        return HEADER in response.headers  # type: ignore[attr-defined]
    return False


def _error(given: object) -> str | int | None:
    if values.is_off(given) or given == "":
        return None
    names = {name.casefold(): name for name in ERRORS}
    if isinstance(given, type) and given.__module__ == "builtins":
        given = given.__name__.casefold()
    if isinstance(given, str) and given in names:
        return names[given]
    try:
        status = given.removeprefix("http").strip() if isinstance(given, str) else given
        return values.count(status, least=400, most=599)
    except ValueError:
        raise ValueError(
            f"expected an HTTP status from 400 to 599, or one of {', '.join(ERRORS)}"
        ) from None


def _latency(given: object) -> float | None:
    return None if values.is_off(given) or given == "" else values.duration(given, most=600)
