"""Whether the running code may use the project's database.

A blocking function with a timeout runs on another thread, and so on another connection. A query
there would miss its caller's transaction and settings, such as a tenant's schema. So `cb_django`
and `cb_flask` call `check` before each use of a database on such a thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn

from cb_core.errors import ConfigError


class TimedQueryError(ConfigError):
    """A function with a timeout tried to use the database. It shows nothing of the dependency."""


@dataclass(slots=True)
class TimedCall:
    name: str  # Its breaker's.
    own_connection: bool
    error: TimedQueryError | None = None  # Kept for the caller, since the function may catch it.

    def refuse(self, why: str) -> NoReturn:
        self.error = TimedQueryError(
            f"The timeout of breaker {self.name!r} runs the function on another thread, {why}"
        )
        raise self.error


timed_call: ContextVar[TimedCall | None] = ContextVar("breakerboard_timed_call", default=None)


def check() -> None:
    """Raise inside a function with a timeout, unless its call site allows queries."""
    call = timed_call.get()
    if call and not call.own_connection:
        call.refuse(
            "where a query would miss its caller's transaction and connection settings. Move the "
            "database work out of the function, or add own_connection=True beside timeout= if it "
            "needs neither."
        )


@contextmanager
def allowed() -> Iterator[None]:
    """Allow the queries of code that is no part of the function, such as a listener."""
    token = timed_call.set(None)
    try:
        yield
    finally:
        timed_call.reset(token)
