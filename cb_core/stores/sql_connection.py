"""What a store's own connection needs on PostgreSQL and MySQL, whether or not Django opens it.

It has the limits that keep it from hanging or harming others, and the meanings of their errors.
"""

import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from weakref import WeakSet

from cb_core.errors import StoreError
from cb_core.stores.base import RecordRefusedError, StoreBusyError
from cb_core.stores.sql import Access, Tables
from cb_core.util.process import after_fork, disown_socket, per_process_lock
from cb_core.util.text import type_and_text

# Seconds since 1970. On MySQL, NOW() would follow the connection's time zone.
CLOCKS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "EXTRACT(EPOCH FROM clock_timestamp())",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
}
DEFAULT_PORTS = {"postgresql": "5432", "mysql": "3306"}

CONNECT_SECONDS = 5
MYSQL_ANSWER_SECONDS = 10  # PostgreSQL's drivers have no such limit, and need `interrupt`.

# Otherwise MySQL stores "?" for a character that a column cannot hold, which makes another name.
MYSQL_STRICT = "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES')"

# A worker that is frozen while it holds the write lock must not block the operator, so the
# server ends its session. PostgreSQL's settings last for the transaction, which suits PgBouncer.
_LIMITS = {
    "postgresql": "SELECT set_config('idle_in_transaction_session_timeout', '2s', true), "
    "set_config('lock_timeout', '3s', true)",
    "mysql": "SET SESSION wait_timeout = 2, innodb_lock_wait_timeout = 3",
}


def database_identity(vendor: str, host: object, port: object, name: object) -> str:
    """Return text that is equal for the usual spellings of one database, in a URL or settings."""
    host = str(host or "").strip("[]")
    host = host if host.startswith("/") else host.lower()
    host = "localhost" if host in ("", "127.0.0.1", "::1") else host
    return repr([host, str(port or DEFAULT_PORTS[vendor]), str(name)])


def database_address(identity: str, user: object, options: dict[str, Any]) -> str:
    # On PostgreSQL these may choose the server, or a schema.
    return repr([identity, user, [options.get(key) for key in ("service", "options")]])


class OwnConnection(ABC):
    """One thread uses it at a time. It opens when it is used, and any error closes it."""

    def __init__(self, vendor: str) -> None:
        self.vendor = vendor
        self._locked = per_process_lock()  # So that `interrupt` does not meet `close`.
        _all.add(self)

    @abstractmethod
    def _cursor(self) -> AbstractContextManager[Any]:
        """Connect first, if need be."""

    @abstractmethod
    def fileno(self) -> int:
        """Return its socket's descriptor. It raises if it is closed, or the driver hides that."""

    @abstractmethod
    def _transaction(self, tables: Tables) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _disconnect(self) -> None:
        """It must not raise."""

    @abstractmethod
    def _without_tables(self) -> StoreError:
        """Return the error for a statement that found a table or a column missing."""

    @contextmanager
    def tables(self, access: Access) -> Iterator[Tables]:
        pid = os.getpid()
        try:
            with self._cursor() as cursor:
                tables = Tables(cursor, self.vendor, CLOCKS[self.vendor])
                with self._with_access(tables, access):
                    yield tables
        except Exception as error:
            self.close()
            if os.getpid() != pid:
                # A forked child woke this greenlet before killing it. Let that happen, so that
                # the socket which the child has disowned is not logged as a fault of the store.
                time.sleep(0.001)
            if lacks_table(error):
                raise self._without_tables() from None
            if lost_a_race(error):
                raise StoreBusyError("another transaction was in the way") from error
            if has_code(error, "22P05", 1366):  # The character set lacks a character.
                raise RecordRefusedError(type_and_text(error)) from error
            raise

    @contextmanager
    def _with_access(self, tables: Tables, access: Access) -> Iterator[None]:
        if access is Access.READ:
            yield
            return
        with self._transaction(tables):
            if access is Access.LOCK and self.vendor in _LIMITS:
                tables.execute(_LIMITS[self.vendor])
            yield
        if access is Access.LOCK and self.vendor == "mysql":
            tables.execute("SET SESSION wait_timeout = DEFAULT")

    def interrupt(self) -> None:
        """Shut the socket from another thread, so that a statement which hangs raises."""
        with self._locked(), suppress(Exception):
            shut_down_socket(self.fileno())

    def close(self) -> None:
        with self._locked():
            self._disconnect()


_all: WeakSet[OwnConnection] = WeakSet()


@after_fork
def _disown_the_parents_sockets() -> None:
    """A greenlet that ends in a forked child would roll back its parent's work, or hang up."""
    for each in _all:
        disown_socket(each.fileno)


def shut_down_socket(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def has_code(error: BaseException, *codes: str | int) -> bool:
    """Tell whether it has one of these of PostgreSQL's states or MySQL's numbers."""
    return (
        any(
            found in codes
            for each in (error, error.__cause__)  # Django wraps the driver's errors.
            for found in (getattr(each, "sqlstate", None), getattr(each, "pgcode", None))
        )
        or any(number in codes for number in error.args[:1])
    )


def lost_a_race(error: Exception) -> bool:
    """Tell whether the server gave up on the transaction, and asks for it to be tried again."""
    # Each one's deadlock, serialization failure and lock timeout.
    return has_code(error, "40P01", "40001", "55P03", 1213, 1020, 1205)


def lacks_table(error: Exception) -> bool:
    """Tell whether a table is missing, or a column that a later release added to it."""
    in_sqlite = str(error).startswith("no such table")
    return in_sqlite or has_code(error, "42P01", "42703", 1146, 1054)
