"""The `park` fallback and its options, the receipt that it returns, and `idempotency_key`."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import clean_note

current_id: ContextVar[str] = ContextVar("breakerboard_call_id")
is_replaying: ContextVar[bool] = ContextVar("breakerboard_replaying", default=False)

_LARGEST = 8 * 1024 * 1024  # Half of the packet that MariaDB takes by default.
_LIMITS: dict[str, Callable[[object], Any]] = {
    "max_attempts": values.count,
    "max_backlog": values.count,
    "max_bytes": partial(values.count, most=_LARGEST),
    "lease": values.duration,
}


@dataclass(frozen=True, slots=True)
class Park:
    """The fallback that stores a call for later. Call it to change its options."""

    name: str = ""  # The function's, in the store. By default, its module and qualified name.
    max_attempts: int = 10
    max_backlog: int = 100_000
    max_bytes: int = 256 * 1024
    lease: float = 60.0

    def __call__(self, *misplaced: object, **options: Any) -> "Park":
        if misplaced:
            raise ConfigError(
                "park takes options by name, as in fallback=park(max_attempts=3). "
                "It cannot be called from another fallback, or be a decorator."
            )
        named = values.known_keys(options, ["name", *_LIMITS], "option")
        name = clean_note("name", named.pop("name", self.name))
        limits: dict[str, Any] = {k: values.read(k, v, _LIMITS[k]) for k, v in named.items()}
        return replace(self, name=name, **limits)


park = Park()


@dataclass(frozen=True, slots=True)
class Parked:
    """The receipt for a stored call."""

    id: str
    name: str  # The breaker's.


def idempotency_key() -> str:
    """Return the running call's id, which is the same in its first attempt and in every replay."""
    try:
        return current_id.get()
    except LookupError:
        raise ConfigError(
            "idempotency_key() works only inside a function that is protected with park."
        ) from None
