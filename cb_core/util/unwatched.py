"""Mark the code whose use of Redis, a database or a mail server `OUTGOING` must leave alone.

That is our own store, and whatever has a breaker of its own already.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_unwatched = ContextVar("breakerboard_unwatched", default=False)


@contextmanager
def unwatched() -> Iterator[None]:
    token = is_unwatched.set(True)
    try:
        yield
    finally:
        is_unwatched.reset(token)
