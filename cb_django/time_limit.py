"""Limit the wait for a database server, on a connection that belongs to the project.

Django has no hook for this, and a frozen server obeys no `statement_timeout`.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.errors import StoreError
from cb_core.process import uwsgi_will_fork


class TimeLimit:
    """When the time is up, a wait for a connection is given up, and a connection in use is cut.

    Cutting needs the driver's `fileno()`, which psycopg and mysqlclient have. PyMySQL has none, so
    it waits for a statement's answer until its own `read_timeout`.
    """

    def __init__(self, connection: BaseDatabaseWrapper, seconds: float) -> None:
        self._connection = connection
        self._seconds = seconds
        self._expired: Future[None] = Future()
        self._lock = threading.Lock()
        self._has_ended = False

    @property
    def has_expired(self) -> bool:
        return self._expired.done()

    def error(self) -> StoreError:
        return StoreError(f"it gave no answer in {self._seconds:g} s")

    @contextmanager
    def running(self) -> Iterator[None]:
        connection = self._connection
        timer = threading.Timer(self._seconds, self._expire)
        if connection.vendor == "sqlite" or not _start(timer):  # SQLite has its own limit.
            yield
            return
        # The wrapper is this thread's own, so no other thread meets the stand-in.
        own, name = vars(connection), "get_new_connection"
        patched = own.get(name)
        own[name] = partial(self._connect, connection.get_new_connection)
        try:
            yield
        finally:
            with self._lock:
                self._has_ended = True
            timer.cancel()
            del own[name]
            if patched:
                own[name] = patched
            # It may have been cut just after its last answer.
            if self.has_expired and connection.connection and connection.get_autocommit():
                with suppress(Error):
                    connection.close()

    def _expire(self) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._expired.set_result(None)
            with suppress(Exception):  # It is not connected, or the driver hides its socket.
                descriptor = os.dup(self._connection.connection.fileno())
                with socket.socket(fileno=descriptor) as copy:
                    copy.shutdown(socket.SHUT_RDWR)

    def _connect(self, connect: Callable[[Any], Any], parameters: Any) -> Any:
        """Connect on another thread, since there is no socket to cut yet."""
        made: Future[Any] = Future()

        def run() -> None:
            try:
                made.set_result(connect(parameters))
            except Exception as error:
                made.set_exception(error)

        if not _start(threading.Thread(target=run)):
            return connect(parameters)
        try:
            wait([made, self._expired], return_when="FIRST_COMPLETED")
            if self.has_expired:
                raise self.error()
        except BaseException:
            made.add_done_callback(partial(_give_back, getattr(self._connection, "pool", None)))
            raise
        return made.result()


def _give_back(pool: Any, made: "Future[Any]") -> None:
    with suppress(Exception):
        if pool:
            pool.putconn(made.result())
        else:
            made.result().close()


def _start(thread: threading.Thread) -> bool:
    if uwsgi_will_fork():
        return False
    thread.name, thread.daemon = "breakerboard-park", True
    try:
        thread.start()
    except RuntimeError:  # The process is out of threads, or is shutting down.
        return False
    return True
