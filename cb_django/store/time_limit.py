"""Limit the wait for a database server, on a connection that belongs to the project.

Django has no hook for this, and a frozen server obeys no `statement_timeout`.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.errors import StoreError
from cb_core.util.process import uwsgi_will_fork
from cb_django.store.connection import Connection, shut_down_socket

CHECK_SECONDS = 3.0  # A server that is silent to a new connection for this long is down.


class TimeLimit:
    """Ends a wait for a server that is down, and never one for a lock or for a busy pool.

    Each time that `seconds` pass, it opens a separate connection. Only if that gets no answer
    either is a wait for a connection given up, or a connection in use cut.

    Cutting needs the driver's `fileno()`, which psycopg and mysqlclient have. PyMySQL has none, so
    it waits for a statement's answer until its own `read_timeout`.
    """

    def __init__(self, connection: BaseDatabaseWrapper, alias: str, seconds: float) -> None:
        self._alias = alias
        self._connection = connection
        self._seconds = seconds
        self._expired: Future[None] = Future()
        self._lock = threading.Lock()
        self._ended = threading.Event()

    @property
    def has_expired(self) -> bool:
        return self._expired.done()

    def error(self) -> StoreError:
        return StoreError(f"it gave no answer in {self._seconds + CHECK_SECONDS:g} s")

    @contextmanager
    def running(self) -> Iterator[None]:
        connection = self._connection
        watcher = threading.Thread(target=self._watch)
        if connection.vendor == "sqlite" or not _start(watcher):  # SQLite has its own limit.
            yield
            return
        # Django's connection object belongs to this thread, so no other thread sees the patch.
        own, name = vars(connection), "get_new_connection"
        patched = own.get(name)
        own[name] = partial(self._connect, connection.get_new_connection)
        try:
            yield
        finally:
            with self._lock:
                self._ended.set()
            del own[name]
            if patched:
                own[name] = patched
            # It may have been cut just after its last answer.
            if self.has_expired and connection.connection and connection.get_autocommit():
                with suppress(Error):
                    connection.close()

    def _watch(self) -> None:
        while not self._ended.wait(self._seconds):
            check = threading.Thread(target=_try_to_connect, args=[self._alias])
            if _start(check):
                check.join(CHECK_SECONDS)
                if check.is_alive():
                    self._expire()
                    return

    def _expire(self) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self._expired.set_result(None)
            with suppress(Exception):  # It is not connected, or the driver hides its socket.
                shut_down_socket(self._connection.connection.fileno())

    def _connect(self, connect: Callable[[Any], Any], parameters: Any) -> Any:
        """Connect on another thread, since there is no socket to cut yet."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(connect(parameters))
            except Exception as error:
                future.set_exception(error)

        if not _start(threading.Thread(target=run)):
            return connect(parameters)
        try:
            wait([future, self._expired], return_when="FIRST_COMPLETED")
            if self.has_expired:
                raise self.error()
        except BaseException:
            future.add_done_callback(partial(_discard, getattr(self._connection, "pool", None)))
            raise
        return future.result()


def _try_to_connect(alias: str) -> None:
    """Return once the server answers. A refusal, such as "too many clients", is an answer too.

    It sends no statement, which a busy PgBouncer would make wait.
    """
    with suppress(Exception):
        database = Connection(alias).database  # Not from the project's pool.
        database.get_new_connection(database.get_connection_params()).close()


def _discard(pool: Any, future: "Future[Any]") -> None:
    with suppress(Exception):
        if pool:
            pool.putconn(future.result())
        else:
            future.result().close()


def _start(thread: threading.Thread) -> bool:
    if uwsgi_will_fork():
        return False
    thread.name, thread.daemon = "breakerboard-park", True
    try:
        thread.start()
    except RuntimeError:  # The process is out of threads, or is shutting down.
        return False
    return True
