"""The arguments of `supervise`, checked: how to start and stop a component, and when."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

from cb_core.circuit import policy
from cb_core.circuit.declaration import by_exception_type, calling_place
from cb_core.circuit.policy import Policy
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import quoted


class Directive(StrEnum):
    RESUME = "resume"
    RESTART = "restart"
    STOP = "stop"
    ESCALATE = "escalate"


RESUME, RESTART, STOP, ESCALATE = Directive

_COOL_DOWN = {"reset_timeout": 3.0, "backoff": 2.0, "max_reset_timeout": 30.0, "jitter": 0.1}
_OPTIONS: dict[str, Callable[[object], Any]] = {
    "healthy_after": values.duration,
    "max_restarts": lambda given: None if values.is_off(given) else values.count(given, least=0),
    "max_wait": policy.FIELDS["max_wait"].read,
    "start_timeout": values.duration,
}


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    name: str
    place: str  # Of its declaration.
    start: Callable[..., Any]
    stop: Callable[[Any], object] | None
    on: Mapping[type[BaseException], Directive]
    parent: "Plan | None"
    takes_parent: bool  # Then `start` is given the parent's instance.
    cool_down: Policy
    healthy_after: float = 15.0
    max_restarts: int | None = None
    max_wait: float = 0.0
    start_timeout: float = 30.0

    def members(self, error: BaseException) -> list[BaseException]:
        """Flatten an exception group, unless `on` names its kind."""
        if not isinstance(error, BaseExceptionGroup) or any(
            issubclass(kind, BaseExceptionGroup) and isinstance(error, kind) for kind in self.on
        ):
            return [error]
        return [each for member in error.exceptions for each in self.members(member)]

    def directive(self, error: BaseException) -> Directive | None:
        return next((self.on[kind] for kind in type(error).__mro__ if kind in self.on), None)


def read_plan(
    name: str, start: Any, stop: Any, on: object, parent: Plan | None, options: Mapping[str, Any]
) -> Plan:
    named = values.known_keys(options, [*_COOL_DOWN, *_OPTIONS], "option")
    own = {key: values.read(key, named.pop(key), _OPTIONS[key]) for key in _OPTIONS if key in named}
    takes_parent = parent is not None and not _accepts(start)
    if not _accepts(start, *[None] * takes_parent):
        raise ConfigError(
            f"Invalid start={quoted(start)}: expected a function that builds the resource, and "
            "takes no argument but the parent's instance."
        )
    if stop is not None and not _accepts(stop, None):
        raise ConfigError(f"Invalid stop={quoted(stop)}: expected a function of the resource.")
    directives = values.read("on", on, _directives)
    cool_down = Policy(**policy.read_fields(_COOL_DOWN | named))
    place = calling_place()
    return Plan(name, place, start, stop, directives, parent, takes_parent, cool_down, **own)


def _accepts(fn: Any, *args: object) -> bool:
    try:
        inspect.signature(fn).bind(*args)
    except TypeError:
        return False
    except ValueError:  # A built-in that does not tell its signature.
        pass
    return True


def _directives(given: object) -> dict[type[BaseException], Directive]:
    by_type = by_exception_type(given)
    if by_type is None:
        raise ValueError("expected a dict such as {ConnectionError: RESTART}")
    read = partial(values.choice, among=list(Directive))
    return {kind: read(str(word).strip().casefold()) for kind, word in by_type.items()}
