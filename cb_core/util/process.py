"""The process that we run in: what it is, and the state that a forked child must not inherit."""

import os
import sys
import threading
from collections.abc import Callable
from random import SystemRandom
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value made on first use in each process.

    It goes by the process id, because uWSGI forks without running Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        try:
            return self._values[pid]
        except KeyError:
            # Of two threads that race here, setdefault gives both the same value.
            value = self._values.setdefault(pid, self._make())
            for ancestor in self._values.keys() - {pid}:
                self._values.pop(ancestor, None)
            return value

    def peek(self) -> T | None:
        """Return this process's value, if it has been made."""
        return self._values.get(os.getpid())


def uwsgi_will_fork() -> bool:
    """Tell whether this is the process in which uWSGI loads the app before it forks.

    It forks without holding the GIL. If a thread holds it just then, the child hangs for good.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


def under_pytest() -> bool:
    if getattr(sys.modules.get("cb_pytest"), "_is_loaded", False):
        return True
    # Our plugin may be off. A server that a test starts inherits the variable, but not the module.
    return "_pytest.config" in sys.modules and "PYTEST_VERSION" in os.environ


Locked = Callable[[], "threading.RLock"]


def per_process_lock() -> Locked:
    """Return a function that gives a lock, and a new one after a fork: `with locked():`.

    It is reentrant, because the garbage collector may close a protected generator on a thread that
    holds it. `RLock` is looked up late, so that a worker that gevent patches gets gevent's.
    """
    return PerProcess(lambda: threading.RLock()).get


def new_id() -> str:
    """Return 32 random hex digits."""
    return os.urandom(16).hex()


# Not the random module's own generator, which a child inherits and the user may have seeded.
chance = SystemRandom()
