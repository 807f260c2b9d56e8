"""The `park` fallback and its options, the receipt that it returns, and `idempotency_key`."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, NoReturn

from cb_core.calls.options import Parks
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import clean_note

current_id: ContextVar[str] = ContextVar("breakerboard_call_id")
current_key: ContextVar[str] = ContextVar("breakerboard_order_key", default="")  # In a replay.
_LARGEST = 8 * 1024 * 1024  # Half of the packet that MariaDB takes by default.


class Default(Enum):
    FIRST_ARGUMENT = "the first argument"


def _order_by(given: object) -> object:
    if values.is_off(given):
        return None
    if not callable(given) or inspect.iscoroutinefunction(given):
        raise ValueError(
            "expected a plain function of the call's arguments, such as "
            "lambda text, customer: customer, or None for no order"
        )
    return given


_READERS: dict[str, Callable[[object], Any]] = {
    "max_attempts": values.count,
    "max_backlog": values.count,
    "max_bytes": partial(values.count, most=_LARGEST),
    "lease": values.duration,
    "max_age": values.duration_or_off,
    "order_by": _order_by,
}


@dataclass(frozen=True, slots=True)
class Park(Parks):
    """The fallback that stores a call for later. Call it to change its options."""

    name: str = ""  # The function's, in the store. By default, its module and qualified name.
    max_attempts: int = 10
    max_backlog: int = 100_000
    max_bytes: int = 256 * 1024
    lease: float = 60.0
    max_age: float | None = 7 * 86400.0
    order_by: Callable[..., object] | Default | None = Default.FIRST_ARGUMENT

    def __call__(self, *misplaced: object, **options: Any) -> "Park":
        if misplaced:
            raise ConfigError(
                "park takes options by name, as in fallback=park(max_attempts=3). "
                "It cannot be called from another fallback, or be a decorator."
            )
        named = values.known_keys(options, ["name", *_READERS], "option")
        name = clean_note("name", named.pop("name", self.name))
        read: dict[str, Any] = {k: values.read(k, v, _READERS[k]) for k, v in named.items()}
        return replace(self, name=name, **read)


park = Park()


@dataclass(frozen=True, slots=True)
class Parked:
    """The receipt for a stored call."""

    id: str
    name: str  # The breaker's.

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "The call was parked, so it has neither succeeded nor failed yet. "
            "Test for that first, with isinstance(result, Parked)."
        )


def idempotency_key() -> str:
    """Return the running call's id, which is the same in its first attempt and in every replay."""
    try:
        return current_id.get()
    except LookupError:
        raise ConfigError(
            "idempotency_key() works only inside a function that is protected with park."
        ) from None
