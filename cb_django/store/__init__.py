"""The store in the project's own database."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from django.apps import apps
from django.core.exceptions import AppRegistryNotReady
from django.db import DatabaseError, connections, transaction
from django.db.models import FloatField, Q, QuerySet
from django.db.models.expressions import RawSQL

from cb_core import StoreError
from cb_core.stores import base
from cb_core.stores.base import Changes, JournalEntry, Keys, Page, Record, Report, Revision, Store
from cb_core.stores.parking import ParkStore
from cb_core.stores.sqlite import sqlite_caveat, using_sqlite
from cb_core.util.process import PerProcess
from cb_core.util.text import type_and_text
from cb_django.store import sqlite_wal
from cb_django.store.connection import (
    ALIAS,
    CLOCKS,
    Connection,
    Database,
    hashed,
    is_charset_error,
    lacks_table,
    lost_a_race,
    unmigrated,
)
from cb_django.store.parking import OrmParking

_MOST_KEYS = 5000  # In one statement.
_PAGE_COLUMNS = ("shelf", "name", "data", "expires")  # The first holds the partition.


class OrmStore(Store):
    """Uses one connection of its own, with the settings of a database alias."""

    def __init__(
        self, alias: str | None = None, check_access: Callable[[str], None] = lambda alias: None
    ) -> None:
        self._database = Database(alias)
        self._check_access = check_access  # It may raise `StoreError`.
        self._connection = PerProcess(lambda: Connection(self.alias))

    def __str__(self) -> str:
        return str(self._database)

    @property
    def alias(self) -> str:
        return self._database.alias

    @property
    def identity(self) -> str:
        database = connections.settings[self.alias]
        return repr([str(database[key]) for key in ("HOST", "PORT", "NAME")])

    @property
    def address(self) -> str | None:
        try:
            database = connections.settings[self.alias]
        except (AppRegistryNotReady, LookupError, StoreError):  # The sync reports each of these.
            return None
        if "memory" in str(database["NAME"]) and "sqlite" in database["ENGINE"]:
            return None
        # On PostgreSQL these may choose the server, or a schema.
        options = [database["OPTIONS"].get(key) for key in ("service", "options")]
        return repr([self.identity, database["USER"], options])

    def parking(self) -> ParkStore:
        return OrmParking(self._database, self._check_access)

    def caveat(self) -> str | None:
        return sqlite_caveat() if connections[self.alias].vendor == "sqlite" else None

    @contextmanager
    def _using(self, model: str = "Head") -> Iterator[Connection]:
        if not apps.models_ready:
            raise base.StoreBusyError("Django has not finished starting")
        if not apps.is_installed("cb_django"):
            raise StoreError("cb_django is not in INSTALLED_APPS")
        self._check_access(self.alias)
        connection = self._connection.get()
        database = connection.database
        is_sqlite = database.vendor == "sqlite"
        with using_sqlite() if is_sqlite else nullcontext():
            try:
                connection.open()
                yield connection
            except Exception as error:
                is_missing = isinstance(error, DatabaseError) and lacks_table(database, model)
                connection.close()
                if is_missing:
                    raise unmigrated(self.alias) from None
                if lost_a_race(error):
                    raise base.StoreBusyError("another transaction was in the way") from error
                if is_charset_error(error):
                    raise base.RecordRefusedError(type_and_text(error)) from error
                raise
            finally:
                database.queries_log.clear()
                if is_sqlite:  # A forked child must not inherit an open one.
                    connection.close()

    def interrupt(self) -> None:
        if connection := self._connection.peek():
            connection.interrupt()

    def close(self) -> None:
        if connection := self._connection.peek():
            connection.close()

    def changes(self, since: Revision) -> Changes:
        with self._using() as connection:
            head = _head(connection)
            revision = _revision(head)
            if revision == since:
                return Changes(revision, float(head.now), [])
            # A write may land between the two queries. Its records then come now and next time.
            after = since.counter if revision.follows(since) else 0
            rows = _rows("Record").filter(version__gt=after).values_list(*Record._fields)
            return Changes(revision, float(head.now), [Record(*row) for row in rows])

    def select(self, kinds: Keys, keys: Sequence[tuple[str, str]]) -> Changes:
        with self._using() as connection:
            head, wanted = _head(connection), Q(key__in=[hashed(*key) for key in keys])
            rows = _rows("Record").filter(wanted | Q(kind__in=kinds)).values_list(*Record._fields)
            return Changes(_revision(head), float(head.now), [Record(*row) for row in rows])

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        if not any(entry.audit for entry in entries):
            return self._write(records, entries)
        try:  # It is an operator's change.
            with sqlite_wal.for_operator():
                return self._write(records, entries)
        except base.RecordRefusedError as error:
            raise StoreError(
                "its character set cannot hold this breaker's name, so nothing was changed. "
                f"`manage.py check --database {self.alias}` says how to convert it (W009)"
            ) from error

    def _write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        keyed = {hashed(record.kind, record.name): record for record in records}
        with self._using() as connection, connection.exclusive():
            head = _heads(connection).select_for_update().first() or _create_head(connection)
            base.check_format(head.format)
            stored = _rows("Record").only("version").in_bulk(keyed)
            for key, record in keyed.items():
                if record.version != (stored[key].version if key in stored else 0):
                    return None
            revision = _revision(head).after_write(float(head.now), entries)
            _rows("Head").update(epoch=revision.marks, counter=revision.counter)
            rows = [
                {**record._asdict(), "key": key, "version": revision.counter}
                for key, record in keyed.items()
            ]
            _upsert("Record", rows, ["data", "version", "expires"])
            _append(entries)
            return revision

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        rows = [
            {**r._asdict(), "key": hashed(r.worker, r.name), "name_key": hashed(r.name)}
            for r in reports
        ]
        with self._using(), transaction.atomic(ALIAS):
            _upsert("Report", rows, ["data", "expires"])
            _append(entries)

    def withdraw(self, worker: str, names: Keys) -> None:
        with self._using(), transaction.atomic(ALIAS):
            _rows("Report").filter(key__in=[hashed(worker, name) for name in names]).delete()

    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        with self._using():
            rows = _rows("Report").filter(expires__gt=now)
            if names is not None:
                rows = rows.filter(name_key__in=list(map(hashed, names)))
            return [Report(*row) for row in rows.values_list(*Report._fields)]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        with self._using():
            rows = _rows("JournalEntry").order_by("-position")
            if name is not None:
                rows = rows.filter(name_key=hashed(name))
            if audit_only:
                rows = rows.filter(audit=True)
            return [JournalEntry(*row) for row in rows.values_list(*JournalEntry._fields)[:limit]]

    def prune(self, now: float, before: float, keep: int) -> None:
        with self._using() as connection, connection.exclusive():
            _rows("Record").filter(expires__lte=now).delete()
            _rows("Report").filter(expires__lte=now).delete()
            automatic = _rows("JournalEntry").filter(audit=False)
            automatic.filter(at__lt=before).delete()
            for first_extra in automatic.order_by("-position")[keep : keep + 1]:
                automatic.filter(position__lte=first_extra.position).delete()

    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        with self._using("Page"):
            rows = _rows("Page").filter(shelf__in=partitions)
            if names is not None and len(partitions) * len(names) <= _MOST_KEYS:
                keys = [hashed(partition, name) for partition in partitions for name in names]
                rows = _rows("Page").filter(key__in=keys)
            wanted = None if names is None else set(names)
            found = map(Page._make, rows.values_list(*_PAGE_COLUMNS)[: None if names else limit])
            return [page for page in found if wanted is None or page.name in wanted][:limit]

    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        rows = list(map(_page_row, pages))
        with (
            self._using("Page") as connection,
            connection.exclusive() if expected else transaction.atomic(ALIAS),
        ):
            if expected and not _holds(expected):
                transaction.set_rollback(True, ALIAS)
                return False
            if gone := [row["key"] for row in rows if row["data"] is None]:
                _rows("Page").filter(key__in=gone).delete()
            _upsert("Page", [row for row in rows if row["data"] is not None], ["data", "expires"])
            return True

    def prune_pages(self, now: float, mixed: Keys) -> None:
        with self._using("Page"):
            # By key, so that MySQL locks no row which stays.
            keys = list(_rows("Page").filter(expires__lte=now).values_list("key", flat=True))
            for start in range(0, len(keys), _MOST_KEYS):
                batch = keys[start : start + _MOST_KEYS]
                _rows("Page").filter(key__in=batch, expires__lte=now).delete()


def _page_row(page: Page) -> dict[str, Any]:
    return dict(zip(_PAGE_COLUMNS, page, strict=True), key=hashed(*page[:2]))


def _holds(expected: Page) -> bool:
    """Lock a page, and tell whether it is as expected."""
    row = _page_row(expected)
    if expected.data is None:  # Only a row can be locked.
        _insert("Page", [{**row, "data": ""}], ignore_conflicts=True)
    found = _rows("Page").select_for_update().filter(key=row["key"]).values_list("data", flat=True)
    return list(found) == [expected.data or ""]


def _rows(model: str) -> "QuerySet[Any]":
    # By name, because a store may be made before Django has loaded the models.
    return QuerySet(apps.get_model("cb_django", model), using=ALIAS)


def _heads(connection: Connection) -> "QuerySet[Any]":
    clock = RawSQL(CLOCKS[connection.database.vendor], (), FloatField())
    heads: QuerySet[Any] = _rows("Head").annotate(now=clock)
    return heads


def _revision(head: Any) -> Revision:
    return Revision(head.epoch, head.counter)


def _head(connection: Connection) -> Any:
    head = _heads(connection).first()
    if head is None:  # A new store, or an emptied one.
        with connection.exclusive():
            head = _create_head(connection)
    base.check_format(head.format)
    return head


def _create_head(connection: Connection) -> Any:
    newest = _rows("Record").order_by("version").last()
    row = {"id": 1, "epoch": "", "counter": newest.version if newest else 0}
    _insert("Head", [{**row, "format": base.FORMAT}], ignore_conflicts=True)
    return _heads(connection).select_for_update().get()


def _insert(model: str, rows: Sequence[dict[str, Any]], **conflicts: Any) -> None:
    table = _rows(model)
    table.bulk_create([table.model(**row) for row in rows], batch_size=500, **conflicts)


def _upsert(model: str, rows: Sequence[dict[str, Any]], fields: list[str]) -> None:
    targeted = connections[ALIAS].features.supports_update_conflicts_with_target
    unique = ["key"] if targeted else None
    _insert(model, rows, update_conflicts=True, update_fields=fields, unique_fields=unique)


def _append(entries: Sequence[JournalEntry]) -> None:
    rows = [{**entry._asdict(), "name_key": hashed(entry.name)} for entry in entries]
    _insert("JournalEntry", rows, ignore_conflicts=True)
