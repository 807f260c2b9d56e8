"""Parked calls in the project's database, on the caller's own connection."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import DatabaseError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Count, Max, Min, QuerySet

from cb_core.stores.parking import ParkStore, Pile, Row
from cb_django.connection import CLOCKS
from cb_django.tables import hashed, lacks_table, unmigrated

T = TypeVar("T")

_COLUMNS = ("key", *Row._fields[1:-1], "payload")  # MySQL keeps the word "call" for itself.


class OrmParking(ParkStore):
    joins_transactions = True

    def __init__(self, alias: str, check_access: Callable[[str], None]) -> None:
        self._alias = alias
        self._check_access = check_access
        self._insert = ""

    def __str__(self) -> str:
        return f"the database {self._alias!r}"

    def _table(self) -> "QuerySet[Any]":
        return QuerySet(apps.get_model("cb_django", "ParkedCall"), using=self._alias)

    @contextmanager
    def _using(self, *, several_writes: bool = False) -> Iterator[BaseDatabaseWrapper]:
        self._check_access(self._alias)
        connection = connections[self._alias]
        # In the caller's transaction, a savepoint keeps a failure here from breaking it.
        is_atomic = several_writes or connection.in_atomic_block
        try:
            connection.validate_no_broken_transaction()
            with transaction.atomic(self._alias) if is_atomic else nullcontext():
                yield connection
        except Exception as error:
            if isinstance(error, DatabaseError) and lacks_table(connection, "ParkedCall"):
                raise unmigrated(self._alias) from None
            _drop_if_broken(connection)
            raise

    def add(self, row: Row) -> None:
        # Not through the ORM, which takes longer to build the statement than the server to run it.
        with self._using() as connection, connection.cursor() as cursor:
            if not self._insert:
                columns = ", ".join(map(connection.ops.quote_name, ("name_key", *_COLUMNS)))
                marks = "%s" + ", %s" * len(row)
                self._insert = f"INSERT INTO cb_django_parkedcall ({columns}) VALUES ({marks})"
            cursor.execute(self._insert, (hashed(row.name), *row))

    def count(self, name: str) -> int:
        with self._using() as connection:
            if connection.vendor == "sqlite" and connection.in_atomic_block:
                # An insert follows, and SQLite waits for a lock only if nothing has been read yet.
                with connection.cursor() as cursor:
                    cursor.execute("DELETE FROM cb_django_parkedcall WHERE 0")
            return self._table().filter(name_key=hashed(name)).count()

    def piles(self) -> Sequence[Pile]:
        figures = (Min("name"), Count("*"), Min("parked_at"), Max("place"))
        groups = self._table().values_list("name_key", "state")
        with self._using():
            found = groups.annotate(**{f"figure{n}": each for n, each in enumerate(figures)})
            return [Pile(name, state, *rest) for _, state, name, *rest in found]

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        pile = self._table().filter(name_key=hashed(name), state=state, place__gt=after)
        with self._using():
            return list(map(Row._make, pile.order_by("place").values_list(*_COLUMNS)[:limit]))

    def get(self, id: str) -> Row | None:
        with self._using():
            return next(map(Row._make, self._table().filter(key=id).values_list(*_COLUMNS)), None)

    def replace(self, rows: Sequence[Row]) -> int:
        with self._using(several_writes=len(rows) > 1):
            return sum(
                self._table()
                .filter(key=row.id, version=row.version - 1)
                .update(state=row.state, place=row.place, notes=row.notes, version=row.version)
                for row in rows
            )

    def delete(self, ids: Sequence[str]) -> int:
        # Not through the ORM either: with a listener for any model's deletion it reads first,
        # and SQLite refuses a transaction that writes after reading while another writes.
        with self._using() as connection, connection.cursor() as cursor:
            key, marks = connection.ops.quote_name("key"), ", ".join(["%s"] * len(ids))
            cursor.execute(f"DELETE FROM cb_django_parkedcall WHERE {key} IN ({marks})", ids)
            return int(cursor.rowcount)

    def now(self) -> float:
        with self._using() as connection, connection.cursor() as cursor:
            cursor.execute(f"SELECT {CLOCKS[connection.vendor]}")
            return float(cursor.fetchone()[0])

    def is_in_transaction(self) -> bool:
        blocks = connections[self._alias].atomic_blocks
        return not all(getattr(block, "_from_testcase", False) for block in blocks)

    def off_the_loop(self, work: Callable[[], T]) -> Awaitable[T]:
        return sync_to_async(work)()  # On the thread that has the request's connection.


@contextmanager
def like_a_request() -> Iterator[None]:
    """No request ends in a replayer, so nothing else would drop a connection that has broken."""
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            _drop_if_broken(connection)


def _drop_if_broken(connection: BaseDatabaseWrapper) -> None:
    if connection.errors_occurred and not connection.in_atomic_block:
        connection.close_if_unusable_or_obsolete()
