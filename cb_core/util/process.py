"""The process that we run in: what it is, and the state that a forked child must not inherit."""

import errno
import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from random import SystemRandom
from traceback import walk_stack
from typing import Any, Generic, TypeVar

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


_greenlets: set[Any] = set()  # Those that are running a function under `ends_at_fork`.


class _Forked(BaseException):
    """Not SystemExit, on which psycopg would have the server cancel the parent's query."""


def ends_at_fork(target: Callable[..., object]) -> Callable[..., None]:
    """Make a thread's target end in a forked child under gevent, as real threads do.

    There it is a greenlet, which would live on and read its parent's replies from their socket.
    """

    @wraps(target)
    def run(*args: Any) -> None:
        monkey = sys.modules.get("gevent.monkey")
        is_green = monkey and monkey.is_module_patched("threading")
        own = {sys.modules["gevent"].getcurrent()} if is_green else set()
        _greenlets.update(own)
        try:
            with suppress(_Forked):
                target(*args)
        finally:
            _greenlets.difference_update(own)

    return run


def _end_greenlets() -> None:
    for greenlet in list(_greenlets):
        if not greenlet.gr_frame:  # It is the one that forks, as in a listener.
            continue
        sys.modules["gevent"].kill(greenlet, _Forked)
        # If its reply has just come, gevent wakes it before it kills it.
        for frame, _ in walk_stack(greenlet.gr_frame):
            if isinstance(owner := frame.f_locals.get("self"), sys.modules["socket"].socket):
                disown_socket(owner.fileno)


def disown_socket(fileno: Callable[[], int]) -> None:
    """In a forked child, make a socket useless without touching the parent's connection."""
    # One that is closed has no descriptor, and each library has its own error for that.
    with suppress(Exception), Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_greenlets)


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


# The folder in which the processes of one user on one host keep the files that they share.


def private_path(key: str) -> Path:
    """Return the key's own path in that folder. Raise `OSError` if others could write there."""
    import hashlib  # These two are slow to import, and a store in memory needs neither.
    import tempfile

    if not hasattr(os, "getuid"):
        raise OSError(errno.ENOTSUP, "this system is not Unix")
    user = os.getuid()
    folder = Path(tempfile.gettempdir(), f"breakerboard-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != user or found.st_mode & 0o077:
        raise PermissionError(errno.EACCES, f"{folder} is not a private folder of this user")
    return folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
