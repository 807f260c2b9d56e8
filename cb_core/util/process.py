"""Locks, threads and other state of this process, none of which a forked child may inherit."""

import errno
import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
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


def after_fork(forget: Callable[[], None]) -> Callable[[], None]:
    """Decorate a function that is to run in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)
    return forget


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


def private_path(key: str) -> Path:
    """Return a path for a file that this user's processes share, or raise `OSError`."""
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


_START_SECONDS = 1.0  # A thread that has not begun by then is replaced.
_greenlets: set[Any] = set()  # Our threads, where gevent has made greenlets of them.


class Latch:
    """A one-time signal that survives an exception from a signal handler.

    `threading.Event` takes its lock in Python code. A handler that raises there, as Celery's soft
    time limit does, leaves it held, and the next thread hangs for good.
    """

    __slots__ = ("_callbacks", "_is_set")

    def __init__(self) -> None:
        self._is_set = False
        self._callbacks: list[Callable[[Latch], object]] = []

    def done(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._call_back()

    def add_done_callback(self, callback: Callable[["Latch"], object]) -> None:
        """Have it called once, on the thread that sets the latch or, if it is set, on this one."""
        self._callbacks.append(callback)
        if self._is_set:
            self._call_back()

    def wait(self, seconds: float) -> bool:
        """Block that long at most, and tell whether it is set."""
        lock = threading.Lock()
        lock.acquire()
        self.add_done_callback(lambda _: lock.release())
        lock.acquire(timeout=max(seconds, 0))
        return self._is_set

    def _call_back(self) -> None:
        with suppress(IndexError):  # Popping is atomic, so racing threads share the work.
            while True:
                self._callbacks.pop(0)(self)


class Thread:
    """A daemon thread that can be started again once it has ended. At most one runs at a time."""

    def __init__(
        self, name: str, target: Callable[[], object], locked: Locked | None = None
    ) -> None:
        self.name, self._target = f"breakerboard-{name}", target
        self._locked = locked or per_process_lock()
        self._thread: threading.Thread | None = None
        self._starting_since = inf

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    @property
    def is_current(self) -> bool:
        return self._thread is not None and self._thread is threading.current_thread()

    def start(self) -> bool:
        """Tell whether it runs. It cannot if the process is out of threads, or is shutting down."""
        with self._locked():
            # A signal handler that raises can cut a start short.
            if self._thread and time.monotonic() - self._starting_since < _START_SECONDS:
                return True
            self._starting_since = time.monotonic()
            thread = self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            with self._locked():
                self._thread = None if self._thread is thread else self._thread
            return False
        return True

    def retire(self) -> None:
        """On the thread, as it runs out of work: let the next `start` begin another."""
        with self._locked():
            self._thread = None if self.is_current else self._thread

    def join(self, seconds: float | None = None) -> None:
        if thread := self._thread:
            with suppress(RuntimeError):  # It is this thread, or is only now being started.
                thread.join(seconds)

    def _run(self) -> None:
        with self._locked():
            if not self.is_current:
                return
            self._starting_since = inf
        monkey = sys.modules.get("gevent.monkey")
        is_green = monkey and monkey.is_module_patched("threading")
        own = {sys.modules["gevent"].getcurrent()} if is_green else set()
        _greenlets.update(own)
        try:
            with suppress(_Forked):
                self._target()
        finally:
            _greenlets.difference_update(own)
            self.retire()


class _Forked(BaseException):
    """Not SystemExit, on which psycopg would have the server cancel the parent's query."""


@after_fork
def _end_greenlets() -> None:
    """Real threads end in a child. A greenlet would live on, and read its parent's replies."""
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
