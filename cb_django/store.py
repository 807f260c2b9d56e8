"""The store in the project's own database."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any
from uuid import uuid4

from django.apps import apps
from django.db import DatabaseError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import FloatField, QuerySet
from django.db.models.expressions import RawSQL
from django.db.utils import load_backend

from cb_core import StoreError
from cb_core.process import PerProcess
from cb_core.stores.base import (
    FORMAT,
    Changes,
    JournalEntry,
    Record,
    Report,
    Revision,
    Store,
    StoreBusyError,
    check_format,
)
from cb_core.stores.sqlite import sqlite_turn

# Seconds since 1970. Django's Now() follows the connection's time zone on MySQL.
CLOCKS = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400.0",
    "postgresql": "EXTRACT(EPOCH FROM clock_timestamp())",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
}

# The store's connection goes by this alias, which is in no settings. So nothing that Django does
# to the project's connections, such as opening a transaction or counting queries, touches it.
_ALIAS = "breakerboard.store"


class OrmStore(Store):
    """Uses one connection of its own, with the settings of a database alias."""

    def __init__(self, alias: str | None = None, forbidden: Callable[[], bool] = bool) -> None:
        self._given_alias = alias
        self._forbidden = forbidden
        self._connection = PerProcess(self._make_connection)

    def __str__(self) -> str:
        return f"the database {self._given_alias or self.__dict__.get('alias', 'default')!r}"

    @cached_property
    def alias(self) -> str:
        return self._given_alias or router.db_for_write(apps.get_model("cb_django.CircuitBreaker"))

    def _make_connection(self) -> BaseDatabaseWrapper:
        original = connections.settings[self.alias]
        backend = load_backend(original["ENGINE"])
        vendor = backend.DatabaseWrapper.vendor
        if vendor not in CLOCKS:
            raise StoreError("it is not SQLite, PostgreSQL, MySQL or MariaDB; set STORE")
        options = {key: value for key, value in original["OPTIONS"].items() if key != "pool"}
        if vendor == "sqlite":
            # A writer that waits for SQLite's lock makes the project's own read-then-write
            # transactions fail at once. So take the whole lock or none, and try again later.
            options.update(transaction_mode="EXCLUSIVE", timeout=0)
        own = {**original, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
        connection: BaseDatabaseWrapper = backend.DatabaseWrapper(own, _ALIAS)
        connection.inc_thread_sharing()  # The sync thread ends when idle, and a new one starts.
        return connection

    @contextmanager
    def _using(self, *, write: bool = False) -> Iterator[BaseDatabaseWrapper]:
        if self._forbidden():
            raise StoreError("tests are running")
        if not apps.models_ready:
            raise StoreBusyError("Django has not finished starting")
        if not apps.is_installed("cb_django"):
            raise StoreError("cb_django is not in INSTALLED_APPS")
        connection = connections[_ALIAS] = self._connection.get()
        is_sqlite = connection.vendor == "sqlite"
        with sqlite_turn() if is_sqlite else nullcontext():
            try:
                with transaction.atomic(_ALIAS) if write else nullcontext():
                    yield connection
            except Exception as error:
                unmigrated = isinstance(error, DatabaseError) and _lacks_tables(connection)
                self.close()
                if unmigrated:
                    flag = "" if self.alias == "default" else f" --database {self.alias}"
                    raise StoreError(
                        f"its tables are missing; run `python manage.py migrate{flag}`"
                    ) from None
                if _lost_a_race(error):
                    raise StoreBusyError("another transaction was in the way") from error
                raise
            finally:
                connection.queries_log.clear()
                if is_sqlite:  # A forked child must not inherit an open one.
                    self.close()

    def close(self) -> None:
        with suppress(DatabaseError):
            self._connection.get().close()

    def changes(self, since: Revision) -> Changes:
        with self._using() as connection:
            clock = CLOCKS[connection.vendor]
            heads = _rows("Head").annotate(now=RawSQL(clock, (), FloatField()))
            head = heads.first()
            if head is None:  # A new store, or an emptied one.
                with transaction.atomic(_ALIAS):
                    _create_head()
                head = heads.get()
            check_format(head.format)
            revision = Revision(head.epoch, head.counter)
            if revision == since:
                return Changes(revision, float(head.now), [])
            # A write may land between the two queries. Its records then come now and next time.
            after = since.counter if revision.follows(since) else 0
            rows = _rows("Record").filter(version__gt=after).values_list(*Record._fields)
            return Changes(revision, float(head.now), [Record(*row) for row in rows])

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> int | None:
        keyed = {_key(record.kind, record.name): record for record in records}
        with self._using(write=True):
            head = _rows("Head").select_for_update().first() or _create_head()
            check_format(head.format)
            stored = _rows("Record").only("version").in_bulk(keyed)
            for key, record in keyed.items():
                if record.version != (stored[key].version if key in stored else 0):
                    return None
            version: int = head.counter + 1
            _rows("Head").update(counter=version)
            rows = [{**r._asdict(), "key": key, "version": version} for key, r in keyed.items()]
            _upsert("Record", rows, ["data", "version"])
            _append(entries)
            return version

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        rows = [{**r._asdict(), "key": _key(r.worker, r.name)} for r in reports]
        with self._using(write=True):
            _upsert("Report", rows, ["data", "expires"])
            _append(entries)

    def withdraw(self, worker: str, names: Sequence[str]) -> None:
        with self._using(write=True):
            _rows("Report").filter(key__in=[_key(worker, name) for name in names]).delete()

    def reports(self, now: float) -> Sequence[Report]:
        with self._using():
            rows = _rows("Report").filter(expires__gt=now).values_list(*Report._fields)
            return [Report(*row) for row in rows]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        with self._using():
            rows = _rows("JournalEntry").order_by("-position")
            if name is not None:
                rows = rows.filter(name_key=_key(name))
            if audit_only:
                rows = rows.filter(audit=True)
            return [JournalEntry(*row) for row in rows.values_list(*JournalEntry._fields)[:limit]]

    def prune(self, now: float, before: float, keep: int) -> None:
        with self._using(write=True):
            _rows("Report").filter(expires__lte=now).delete()
            automatic = _rows("JournalEntry").filter(audit=False)
            automatic.filter(at__lt=before).delete()
            for first_extra in automatic.order_by("-position")[keep : keep + 1]:
                automatic.filter(position__lte=first_extra.position).delete()


def _rows(model: str) -> "QuerySet[Any]":
    # By name, because a store may be made before Django has loaded the models.
    return QuerySet(apps.get_model("cb_django", model), using=_ALIAS)


def _create_head() -> Any:
    newest = _rows("Record").order_by("version").last()
    row = {"id": 1, "epoch": uuid4().hex, "counter": newest.version if newest else 0}
    _insert("Head", [{**row, "format": FORMAT}], ignore_conflicts=True)
    return _rows("Head").select_for_update().get()


def _insert(model: str, rows: Sequence[dict[str, Any]], **conflicts: Any) -> None:
    table = _rows(model)
    table.bulk_create([table.model(**row) for row in rows], batch_size=500, **conflicts)


def _upsert(model: str, rows: Sequence[dict[str, Any]], fields: list[str]) -> None:
    targeted = connections[_ALIAS].features.supports_update_conflicts_with_target
    unique = ["key"] if targeted else None
    _insert(model, rows, update_conflicts=True, update_fields=fields, unique_fields=unique)


def _append(entries: Sequence[JournalEntry]) -> None:
    rows = [{**entry._asdict(), "name_key": _key(entry.name)} for entry in entries]
    _insert("JournalEntry", rows, ignore_conflicts=True)


def _key(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _lost_a_race(error: Exception) -> bool:
    """Tell whether the server rolled the transaction back, and asks for it to be tried again."""
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    # PostgreSQL's deadlock and serialization failure; MySQL's deadlock and changed record.
    return state in ("40P01", "40001") or error.args[:1] in ((1213,), (1020,))


def _lacks_tables(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None:
        return False
    try:
        return _rows("Head").model._meta.db_table not in connection.introspection.table_names()
    except DatabaseError:
        return False
