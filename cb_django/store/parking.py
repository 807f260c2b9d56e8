"""Parked calls in the project's database, on the caller's own connection."""

import threading
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import DatabaseError, Error, IntegrityError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models import Count, Max, Min, QuerySet

from cb_core.errors import StoreError
from cb_core.stores.base import describe_store_error
from cb_core.stores.parking import NO_ID, REPLAYABLE, ParkStore, QueueStats, Row, UnknownResultError
from cb_core.stores.sqlite import using_sqlite
from cb_core.util import event_loops, queries
from cb_django.store.connection import CLOCKS, Connection, Database, hashed, lacks_table, unmigrated
from cb_django.store.time_limit import TimeLimit

T = TypeVar("T")

CALLER_SECONDS = 3.0  # A caller's wait, for a call of the usual size, before the server is checked.
_BYTES_A_SECOND = 1_000_000  # A larger call gets more time.
_LARGE = 400_000  # Even if escaping doubles it, a smaller call fits a MySQL packet of 1 MB.
# In the order of a row's fields. MySQL keeps the word "call" for itself.
_COLUMNS = tuple({"id": "key", "call": "payload"}.get(field, field) for field in Row._fields)

_REPLACED = ("state", "place", "notes", "version", "order_key")


class _ConnectionLostError(StoreError):
    """It broke outside a transaction, so what was sent on it may have taken effect."""


class OrmParking(ParkStore):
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

    def _table(self) -> "QuerySet[Any]":
        return QuerySet(apps.get_model("cb_django", "ParkedCall"), using=self._database.alias)

    def _run(
        self,
        work: Callable[[BaseDatabaseWrapper], T],
        *,
        seconds: float | None = None,
        several_writes: bool = False,
    ) -> T:
        """Do work that may be repeated. Only using a connection shows that its server restarted."""
        self._check_access(self._database.alias)
        connection = connections[self._database.alias]
        limit = TimeLimit(connection, self._database.alias, seconds) if seconds else None
        # Each connection in a pool may be as old as this one.
        spare = 1 + getattr(getattr(connection, "pool", None), "max_size", 0)
        try:
            with queries.allowed(), limit.running() if limit else nullcontext():
                while True:
                    try:
                        return _once(work, connection, several_writes=several_writes)
                    except _ConnectionLostError:
                        if not spare or (limit and limit.has_expired):
                            raise
                        spare -= 1
        except (Error, StoreError) as error:
            if limit and limit.has_expired:
                raise limit.error() from error
            raise

    def add(self, row: Row) -> None:
        may_be_stored = False

        def insert(connection: BaseDatabaseWrapper) -> None:
            nonlocal may_be_stored
            # Not through the ORM, which takes longer to build a statement than a server to run it.
            with connection.cursor() as cursor:
                if connection.in_atomic_block:
                    self._uncommitted.setdefault(connection, set()).add(row.name)
                statement, values = _insert_statement(connection, cursor, row)
                before, may_be_stored = may_be_stored, not _is_in_transaction(connection)
                try:
                    cursor.execute(statement, values)
                except IntegrityError:
                    if not before:  # Or else the attempt whose answer was lost has stored it.
                        may_be_stored = False
                        raise
                except Error as error:
                    if may_be_stored and not before:
                        may_be_stored = _has_broken(connection, error)
                    raise

        try:
            self._run(insert, seconds=CALLER_SECONDS + len(row.call) // _BYTES_A_SECOND)
        except (Error, StoreError) as error:
            if may_be_stored:
                raise UnknownResultError(describe_store_error(error)) from None
            raise

    def count(self, name: str) -> int:
        def count(connection: BaseDatabaseWrapper) -> int:
            _lock_before_reading(connection)
            return self._table().filter(name_key=hashed(name)).count()

        return self._run(count, seconds=CALLER_SECONDS)

    def stats(self) -> Sequence[QueueStats]:
        figures = (Min("name"), Count("*"), Min("parked_at"), Max("place"))
        groups = self._table().values_list("name_key", "state")
        found = groups.annotate(**{f"figure{n}": each for n, each in enumerate(figures)})
        rows = self._run(lambda _: list(found.all()))
        return [QueueStats(name, state, *rest) for _, state, name, *rest in rows]

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        queue = self._table().filter(name_key=hashed(name), state=state, place__gt=after)
        page = queue.order_by("place").values_list(*_COLUMNS)[:limit]
        return self._run(lambda _: list(map(Row._make, page.all())))

    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        def line(connection: BaseDatabaseWrapper) -> list[Row]:
            _lock_before_reading(connection)
            found = self._table().filter(order_key=order_key).order_by("turn")
            return list(map(Row._make, found.values_list(*_COLUMNS)[:limit]))

        return self._run(line, seconds=CALLER_SECONDS)

    def has_backlog(self, name: str) -> bool:
        for reference in self._uncommitted.keyrefs():
            if (caller := reference()) and caller.in_atomic_block:
                if name in self._uncommitted.get(caller, ()):
                    return True
            elif caller:
                self._uncommitted.pop(caller, None)
        if not apps.models_ready:
            raise StoreError("Django has not finished starting")
        alias = self._database.alias
        self._check_access(alias)
        if "connection" not in vars(self._own):
            self._own.connection = Connection(alias)  # Not from the project's pool.
        return _has_backlog(self._own.connection, alias, name)

    def end_thread(self) -> None:
        connections.close_all()
        if own := vars(self._own).pop("connection", None):
            own.close()

    def get(self, id: str) -> Row | None:
        found = self._table().filter(key=id).values_list(*_COLUMNS)
        return self._run(lambda _: next(map(Row._make, found.all()), None))

    def replace(self, rows: Sequence[Row]) -> int:
        def replace(_: BaseDatabaseWrapper) -> int:
            return sum(
                self._table()
                .filter(key=row.id, version=row.version - 1)
                .update(**{field: getattr(row, field) for field in _REPLACED})
                for row in rows
            )

        return self._run(replace, several_writes=len(rows) > 1)

    def delete(self, ids: Sequence[str]) -> int:
        return self._run(lambda connection: _delete(connection, ids))

    def now(self) -> float:
        def now(connection: BaseDatabaseWrapper) -> float:
            with connection.cursor() as cursor:
                cursor.execute(f"SELECT {CLOCKS[connection.vendor]}")
                return float(cursor.fetchone()[0])

        return self._run(now)

    def ping(self) -> None:
        alias = self._database.alias
        self._check_access(alias)
        # A lock on SQLite may be the next caller's own, and is no reason to turn it away.
        if connections[alias].vendor != "sqlite":
            own = Connection(alias)  # Not from the project's pool.
            with closing(own), TimeLimit(own.database, alias, CALLER_SECONDS).running():
                _delete(own.open(), [NO_ID])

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
    work: Callable[[BaseDatabaseWrapper], T],
    connection: BaseDatabaseWrapper,
    *,
    several_writes: bool,
) -> T:
    in_transaction, needed_rollback = _is_in_transaction(connection), connection.needs_rollback
    try:
        connection.validate_no_broken_transaction()
        # In the caller's transaction, a savepoint keeps a failure here from breaking it.
        is_atomic = several_writes or in_transaction
        with transaction.atomic(connection.alias) if is_atomic else nullcontext():
            return work(connection)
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
        if isinstance(error, DatabaseError) and lacks_table(connection, "ParkedCall"):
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


def _is_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"]
    return not connection.get_autocommit() or connection.in_atomic_block


def _lock_before_reading(connection: BaseDatabaseWrapper) -> None:
    """A write may follow, and SQLite waits for a lock only if nothing has been read yet."""
    if connection.vendor == "sqlite" and connection.in_atomic_block:
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM cb_django_parkedcall WHERE 0")


def _has_backlog(own: Connection, alias: str, name: str) -> bool:
    query = "SELECT 1 FROM cb_django_parkedcall WHERE name_key = %s AND state IN (%s, %s) LIMIT 1"
    is_sqlite, is_kept = own.database.vendor == "sqlite", False
    with using_sqlite() if is_sqlite else TimeLimit(own.database, alias, CALLER_SECONDS).running():
        try:
            with own.open().cursor() as cursor:
                cursor.execute(query, [hashed(name), *REPLAYABLE])
                is_kept = not is_sqlite  # A forked child must not inherit an open file.
                return cursor.fetchone() is not None
        finally:
            own.database.queries_log.clear()
            if not is_kept:
                own.close()


def _turn(connection: BaseDatabaseWrapper, row: Row) -> tuple[str, list[Any]]:
    """Return the SQL for a turn after any other in the row's line, and its parameters."""
    if not row.order_key:
        return "0", []
    if connection.vendor == "mysql":  # It may lock the rows that an insert reads.
        return "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", []
    later = "SELECT MAX(turn) + 1 FROM cb_django_parkedcall WHERE order_key = %s AND turn >= %s"
    return f"COALESCE(({later}), %s)", [row.order_key, row.turn, row.turn]


def _insert_statement(
    connection: BaseDatabaseWrapper, cursor: CursorWrapper, row: Row
) -> tuple[str, list[Any]]:
    mark, call = "%s", row.call
    if connection.vendor == "mysql" and len(call) > _LARGE:
        # Escaping can double a text, and the server hangs up on a statement that is too large.
        mark, call = "FROM_BASE64(%s)", b64encode(call.encode()).decode()
        cursor.execute("SELECT @@max_allowed_packet")
        (most,), size = cursor.fetchone(), len(call) + 2 * len(row.notes) + 4096
        if size > most:
            raise StoreError(
                f"the call needs a packet of {size:,} bytes, and the server's "
                f"max_allowed_packet is {most:,}"
            )
    columns = ", ".join(map(connection.ops.quote_name, ("name_key", *_COLUMNS)))
    turn, turn_values = _turn(connection, row)
    marks = ", ".join({"payload": mark, "turn": turn}.get(c, "%s") for c in ("name_key", *_COLUMNS))
    values = [hashed(row.name), *row._replace(call=call)[:-1], *turn_values]
    return f"INSERT INTO cb_django_parkedcall ({columns}) VALUES ({marks})", values


def _delete(connection: BaseDatabaseWrapper, ids: Sequence[str]) -> int:
    # Not through the ORM: with a listener for any model's deletion it reads first, and SQLite
    # refuses a transaction that writes after reading while another writes.
    with connection.cursor() as cursor:
        key, marks = connection.ops.quote_name("key"), ", ".join(["%s"] * len(ids))
        cursor.execute(f"DELETE FROM cb_django_parkedcall WHERE {key} IN ({marks})", ids)
        return int(cursor.rowcount)


@contextmanager
def closing_broken_connections() -> Iterator[None]:
    """Drop broken connections as the end of a request does, since a replayer has none."""
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            if connection.errors_occurred and not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()
