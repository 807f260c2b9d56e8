"""Parked calls in the project's database, on the caller's own connection."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import Error, IntegrityError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core.errors import StoreError
from cb_core.stores.base import describe_store_error
from cb_core.stores.parking import NO_ID, Row, UnknownResultError
from cb_core.stores.sql import (
    Access,
    SqlParking,
    Tables,
    any_replayable,
    delete_parked,
    insert_parked,
)
from cb_core.stores.sql_connection import lacks_table
from cb_core.util import event_loops, queries
from cb_core.util.process import Latch
from cb_core.util.unwatched import unwatched
from cb_django.store.connection import (
    Connection,
    Database,
    clock_of,
    cut_if_down,
    unmigrated,
)

T = TypeVar("T")


class _ConnectionLostError(StoreError):
    """It broke outside a transaction, so what was sent on it may have taken effect."""


class OrmParking(SqlParking):
    joins_transactions = True

    def __init__(self, database: Database, check_access: Callable[[str], None]) -> None:
        self._database = database
        self._check_access = check_access
        self._own = threading.local()  # Its `connection` is for a thread that reads backlogs.
        # The breakers that each caller has parked under, in a transaction that may still be open.
        self._uncommitted: WeakKeyDictionary[BaseDatabaseWrapper, set[str]] = WeakKeyDictionary()

    def __str__(self) -> str:
        return str(self._database)

    def check_caller(self) -> None:
        self._database.check_caller()

    def _callers_connection(self) -> BaseDatabaseWrapper:
        self._check_access(self._database.alias)
        return connections[self._database.alias]

    def _run(self, work: Callable[[Tables], T], *, writes: int = 0, for_caller: bool = False) -> T:
        connection = self._callers_connection()
        once = partial(_once, work, connection, writes=writes, for_caller=for_caller)
        # Only using a connection shows that its server restarted. Each in a pool may be as old.
        # This also makes the pool, before `cut_if_down` could give it our options.
        spare = 1 + getattr(getattr(connection, "pool", None), "max_size", 0)
        # A transaction is never cut short: it could not commit without the server anyway.
        may_cut = for_caller and not _is_in_transaction(connection)
        limit = cut_if_down(connection, connection.alias) if may_cut else nullcontext(Latch())
        with queries.allowed(), unwatched(), limit as was_cut:
            for _ in range(spare):
                with suppress(_ConnectionLostError):
                    return once()
                if was_cut.done():
                    raise StoreError("it gave no answer, nor did it to a new connection")
            return once()

    def add(self, row: Row) -> None:
        connection, may_be_stored = self._callers_connection(), False
        commits = not _is_in_transaction(connection)
        if connection.in_atomic_block:
            self._uncommitted.setdefault(connection, set()).add(row.name)

        def insert(tables: Tables) -> None:
            nonlocal may_be_stored
            try:
                insert_parked(tables, row)
            except IntegrityError:
                if not may_be_stored:  # Or else the attempt whose answer was lost has stored it.
                    raise
            except Error as error:
                may_be_stored = may_be_stored or (commits and _has_broken(connection, error))
                raise

        try:
            self._run(insert, writes=1, for_caller=True)
        except (Error, StoreError) as error:
            if may_be_stored:
                raise UnknownResultError(describe_store_error(error)) from None
            raise

    def has_backlog(self, name: str) -> bool:
        for reference in self._uncommitted.keyrefs():
            if (caller := reference()) and caller.in_atomic_block:
                if name in self._uncommitted.get(caller, ()):
                    return True
            elif caller:
                self._uncommitted.pop(caller, None)
        if not apps.models_ready:
            raise StoreError("Django has not finished starting")
        alias = self._callers_connection().alias
        if "connection" not in vars(self._own):
            self._own.connection = Connection(alias)
        own: Connection = self._own.connection
        with cut_if_down(own.database, alias), own.tables(Access.READ) as tables:
            return any_replayable(tables, name)

    def ping(self) -> None:
        caller = self._callers_connection()
        # A lock on SQLite may be the next caller's own, and is no reason to turn it away.
        if caller.vendor != "sqlite":
            with closing(Connection(caller.alias)) as own, own.tables(Access.WRITE) as tables:
                delete_parked(tables, [NO_ID])

    def end_thread(self) -> None:
        connections.close_all()
        if own := vars(self._own).pop("connection", None):
            own.close()

    def is_in_transaction(self) -> bool:
        connection = connections[self._database.alias]
        if not connection.in_atomic_block:
            return _is_in_transaction(connection)
        try:  # Django allows a durable block inside no other block but a TestCase's own.
            with transaction.atomic(connection.alias, savepoint=False, durable=True):
                return False
        except RuntimeError:
            return True

    def run_in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        if event_loops.running() == "asyncio":
            return sync_to_async(work)()  # On the thread that has the request's connection.

        def work_and_close() -> T:
            try:
                return work()
            finally:
                connections.close_all()  # No request ends on that thread to close them.

        return event_loops.AWAITING.work(work_and_close if event_loops.running() else work)


def _once(
    work: Callable[[Tables], T], connection: BaseDatabaseWrapper, *, writes: int, for_caller: bool
) -> T:
    in_transaction, needed_rollback = _is_in_transaction(connection), connection.needs_rollback
    try:
        connection.validate_no_broken_transaction()
        # In the caller's transaction, a savepoint keeps a failure here from breaking it.
        with (
            transaction.atomic(connection.alias) if in_transaction or writes > 1 else nullcontext(),
            connection.cursor() as cursor,
        ):
            tables = Tables(cursor, connection.vendor, clock_of(connection.vendor))
            if connection.vendor == "sqlite" and connection.in_atomic_block and for_caller:
                # A write may follow, and SQLite waits for a lock only if nothing has been read yet.
                tables.execute("DELETE FROM $parked WHERE 0")
            return work(tables)
    except Error as error:
        if not in_transaction and _has_broken(connection, error):
            with suppress(Error):
                connection.close()
            raise _ConnectionLostError(describe_store_error(error)) from None
        if in_transaction and connection.needs_rollback and not needed_rollback:
            _make_the_commit_fail(connection)
            raise StoreError(
                f"{describe_store_error(error)}; the open transaction is lost"
            ) from None
        if lacks_table(error):
            raise unmigrated(connection.alias) from None
        raise


def _make_the_commit_fail(connection: BaseDatabaseWrapper) -> None:
    """The savepoint did not save the caller's transaction, and the caller may catch our error.

    Django would then leave `atomic()` by a silent rollback. With the driver's connection closed
    and no rollback pending, each later statement raises, and so does the commit.
    """
    with suppress(Exception):  # It may have ended already.
        if connection.vendor == "mysql":  # PyMySQL would raise when Django closes it again.
            connection.connection.cursor().execute("KILL CONNECTION_ID()")
        else:
            connection.connection.close()
    if connection.in_atomic_block:
        connection.set_rollback(False)


def _has_broken(connection: BaseDatabaseWrapper, error: Error) -> bool:
    if connection.connection is None:
        return False
    # MySQL's codes come first, since some versions of PyMySQL reconnect when asked if it works.
    return error.args[:1] in ((2006,), (2013,)) or not connection.is_usable()


@queries.allowed()  # Django takes the question for a use of the database.
def _is_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]
    return not connection.get_autocommit() or connection.in_atomic_block


@contextmanager
def closing_broken_connections() -> Iterator[None]:
    """Drop broken connections as the end of a request does, since a replayer has none."""
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            if connection.errors_occurred and not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()
