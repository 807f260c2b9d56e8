"""A connection to the database that a URL names. A process's first one makes any missing tables."""

import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any, TypeVar

from cb_core.errors import StoreError
from cb_core.stores.base import StoreBusyError
from cb_core.stores.connecting import connecting
from cb_core.stores.database import drivers, schema
from cb_core.stores.database.url import Url
from cb_core.stores.sql import Access, Tables
from cb_core.stores.sql_connection import CLOCKS, OwnConnection, has_code
from cb_core.util.text import type_and_text

T = TypeVar("T")

_BEGIN = {"postgresql": "BEGIN ISOLATION LEVEL READ COMMITTED", "mysql": "BEGIN"}
# The user lacks a right, or has no schema to create in.
_NOT_ALLOWED = ("42501", "3F000", 1044, 1142)
# MySQL's server is stopping or has ended the connection, or its client has lost it.
_MYSQL_LOST = (1053, 1927, 4031, 2006, 2013, 2055)

_NO_RIGHT = (
    "its tables are missing or out of date, and this user may not change that. Run `breakerboard "
    "--store URL list` once as a user who may, or Django's `migrate`. Then grant this user SELECT, "
    "INSERT, UPDATE and DELETE on the tables whose names start with cb_django_"
)
_HALF_MIGRATED = (
    "an earlier release's Django made its tables, and some are missing. Upgrade breakerboard in "
    "that project, and run `python manage.py migrate` there"
)


class Database:
    """What all of a store's connections share."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self.drivers = drivers.installed_drivers(url)
        self.is_checked = False  # Its tables have been looked for,
        self.why_incomplete: str | None = None  # and what is missing cannot be made.


class _ConnectionLostError(StoreError):
    """It broke, so what was sent on it may have taken effect."""


class Connection(OwnConnection):
    def __init__(self, database: Database, answer_seconds: float) -> None:
        super().__init__(database.url.vendor)
        self._database, self._answer_seconds = database, answer_seconds
        self._raw: Any = None  # The driver's connection,
        self._raw_cursor: Any = None  # and its one cursor.
        self.in_use_since = inf  # By the real clock. Connecting has a limit of its own.

    @property
    def is_open(self) -> bool:
        return self._raw is not None

    def fileno(self) -> int:
        return drivers.fileno(self._raw)

    def run(self, work: Callable[[Tables], T], access: Access) -> T:
        """Do work that may be repeated. Only using a connection shows that its host restarted."""
        began = time.monotonic()
        try:
            with self.tables(access) as tables:
                return work(tables)
        except _ConnectionLostError:
            if time.monotonic() - began >= self._answer_seconds:
                raise
        with self.tables(access) as tables:
            return work(tables)

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        if self.is_open and self._has_hung_up():
            self.close()
        if not self.is_open:
            url = self._database.url
            with connecting():
                self._raw = drivers.connect(url, self._database.drivers, self._answer_seconds)
            self._raw_cursor = self._raw.cursor()
        try:
            self.in_use_since = time.monotonic()
            if not self._database.is_checked:
                self._database.why_incomplete = self._make_tables()
                self._database.is_checked = True
            yield self._raw_cursor
        except BaseException as error:  # After gevent's Timeout too, an answer may be on its way.
            is_lost = self._is_lost(error)
            self.close()
            if is_lost:
                raise _ConnectionLostError(self._why_lost(error)) from None
            raise
        finally:
            self.in_use_since = inf

    def _has_hung_up(self) -> bool:
        """A server says nothing between statements, unless it is ending the connection."""
        try:
            descriptor = self.fileno()
        except Exception:  # Some versions of mysqlclient do not tell, and the statement will.
            return False
        return drivers.is_ready(descriptor, selectors.EVENT_READ, 0)

    def is_refusal(self, error: Exception) -> bool:
        """Tell whether a statement that has just raised this is sure to have had no effect."""
        is_known = isinstance(error, (self._raw.Error, StoreError, UnicodeError))
        return is_known and not self._is_lost(error)

    def _is_lost(self, error: BaseException) -> bool:
        if not isinstance(error, self._raw.Error):
            return False
        if self.vendor == "mysql":
            return has_code(error, *_MYSQL_LOST) or not self._raw.open
        return bool(self._raw.closed)

    def _why_lost(self, error: BaseException) -> str:
        if time.monotonic() - self.in_use_since >= self._answer_seconds:
            return f"it gave no answer in {self._answer_seconds:g} s"
        return f"the connection was lost ({type_and_text(error).rstrip('.')})"

    @contextmanager
    def _transaction(self, tables: Tables) -> Iterator[None]:
        tables.execute(_BEGIN[self.vendor])
        yield  # An error closes the connection, which rolls back.
        tables.execute("COMMIT")

    def _disconnect(self) -> None:
        raw, self._raw, self._raw_cursor = self._raw, None, None
        if raw is not None:
            with suppress(Exception):  # It has ended already.
                raw.close()

    def _make_tables(self) -> str | None:
        """Return why that cannot be done, if so. The tables that exist can still be used."""
        tables = Tables(self._raw_cursor, self.vendor, CLOCKS[self.vendor])
        if not (steps := schema.missing_steps(tables)):
            return None
        try:
            if any(step.is_table for step in steps) and schema.is_half_migrated(tables):
                return _HALF_MIGRATED
            with self._with_access(tables, Access.LOCK):
                if self.vendor == "mysql":  # Others queue behind a change that waits for a table.
                    tables.execute("SET SESSION lock_wait_timeout = 3")
                schema.take_steps(tables, steps)
        except Exception as error:
            if schema.already_exists(error):
                raise StoreBusyError("another process is making its tables") from None
            if not has_code(error, *_NOT_ALLOWED):
                raise
            tables.execute("ROLLBACK")
            if self.vendor == "mysql":
                tables.execute("SET SESSION wait_timeout = DEFAULT")
            return _NO_RIGHT
        return None

    def _without_tables(self) -> StoreError:
        self._database.is_checked = False  # They may have been dropped, or may be made later.
        if why := self._database.why_incomplete:
            return StoreError(why)
        return StoreBusyError("a table or a column of it is missing")
