"""Have a fork wait for the connections that other threads are opening.

A driver that is being imported, or is setting up TLS, holds Python's or OpenSSL's locks. A child
that is forked just then finds them held for ever, and hangs in its own first connection.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cb_core.util.process import Latch, PerProcess, per_process_lock

MOST_SECONDS = 2.0  # An attempt that is older is waiting for its server, and holds no such lock.

_attempts: PerProcess[dict[Latch, float]] = PerProcess(dict)  # With the time when each began.
_may_begin = per_process_lock()  # A fork holds it.


@contextmanager
def connecting() -> Iterator[None]:
    ended, attempts = Latch(), _attempts.get()
    try:
        with _may_begin():
            attempts[ended] = time.monotonic()
        yield
    finally:
        attempts.pop(ended, None)
        ended.set()


def _before_fork() -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        return  # No other greenlet can be in the middle of a call into C.
    _may_begin().acquire(timeout=MOST_SECONDS)
    for ended, began in _attempts.get().copy().items():
        ended.wait(began + MOST_SECONDS - time.monotonic())


def _after_fork() -> None:
    with suppress(RuntimeError):  # It was not taken.
        _may_begin().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
