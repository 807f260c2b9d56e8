"""Both contracts in SQL, for SQLite, PostgreSQL and MySQL. A subclass supplies the connection.

A statement has `?` for a value, and `$word` for whatever differs between databases.
"""

import hashlib
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from string import Template
from typing import Any, NamedTuple, TypeVar

from cb_core.errors import StoreError
from cb_core.stores import base
from cb_core.stores.base import Changes, JournalEntry, Keys, Page, Record, Report, Revision, Store
from cb_core.stores.parking import REPLAYABLE, ParkStore, QueueStats, Row

T = TypeVar("T")
Condition = tuple[str, Sequence[object]]  # With its values.

_MOST_VALUES = 900  # In one statement. Before version 3.32, SQLite takes 999.
_MOST_PAGES = 5000  # Past this, reading whole partitions is faster than looking pages up.
_LARGE_CALL = 400_000  # Even if escaping doubles it, a smaller call fits a MySQL packet of 1 MB.


class Table(NamedTuple):
    name: str
    kind: Any  # The named tuple that a row is read as.
    columns: Sequence[str]  # In the order of its fields.
    key: Sequence[str] = ()  # The columns that tell which row a new one replaces.
    has_name_key: bool = False  # Its rows are looked up by their breaker's name.


RECORDS = Table("$records", Record, Record._fields, key=("kind", "name"))
REPORTS = Table("$reports", Report, Report._fields, key=("worker", "name"), has_name_key=True)
JOURNAL = Table("$journal", JournalEntry, JournalEntry._fields, has_name_key=True)
PAGES = Table("$pages", Page, ("shelf", *Page._fields[1:]), key=("shelf", "name"))
_PARKED_COLUMNS = [{"id": "$key", "call": "$call"}.get(field, field) for field in Row._fields]
PARKED = Table("$parked", Row, _PARKED_COLUMNS, has_name_key=True)


class Tables:
    """The tables that Django's migrations make, through one cursor.

    Rows are found by hashes of their names, in the columns `key` and `name_key`: MySQL's usual
    collations would take "pay" and "páy" for one name.
    """

    placeholder = "%s"
    names = {
        "head": "cb_django_head",
        "records": "cb_django_record",
        "reports": "cb_django_report",
        "journal": "cb_django_journalentry",
        "pages": "cb_django_page",
        "parked": "cb_django_parkedcall",
        "key": '"key"',
        "page_key": '"key"',
        "name_key": "name_key",
        "position": '"position"',
        "call": "payload",
    }

    def __init__(self, cursor: Any, vendor: str, clock: str) -> None:
        """`vendor` is as Django names it, and `clock` is the SQL for the seconds since 1970."""
        self._cursor, self.vendor = cursor, vendor
        for_update = "" if vendor == "sqlite" else "FOR UPDATE"  # SQLite locks the whole file.
        self._words = {**self.names, "now": clock, "for_update": for_update}

    def execute(self, statement: str, *values: object) -> int:
        """Return the number of rows that it changed."""
        statement = Template(statement).substitute(self._words).replace("?", self.placeholder)
        if self.vendor == "mysql":
            statement = statement.replace('"', "`")
        self._cursor.execute(statement, values)
        return int(self._cursor.rowcount)

    def read(self, statement: str, *values: object) -> list[Any]:
        self.execute(statement, *values)
        return list(self._cursor.fetchall())

    def select(self, table: Table, where: str, *values: object) -> list[Any]:
        statement = f"SELECT {', '.join(table.columns)} FROM {table.name} WHERE {where}"
        return [table.kind(*row) for row in self.read(statement, *values)]

    def find(self, table: Table, keys: Sequence[Keys]) -> list[Any]:
        conditions = self.with_keys(table, keys)
        return [row for where, values in conditions for row in self.select(table, where, *values)]

    def remove(self, table: Table, keys: Sequence[Keys]) -> None:
        for where, values in self.with_keys(table, keys):
            self.execute(f"DELETE FROM {table.name} WHERE {where}", *values)

    def insert(self, table: Table, rows: Sequence[Sequence[Any]], *, replace: bool) -> None:
        """A row that is there already is either replaced or kept."""
        stored = [self.as_stored(table, row) for row in rows]
        for batch in _batches(stored, width=len(table.columns) + 2):  # With `key` and `name_key`.
            columns = list(batch[0])
            tuples = ", ".join([_marks(columns)] * len(batch))
            into = f"INTO {table.name} ({', '.join(columns)}) VALUES {tuples}"
            statement = self._upsert(into, table) if replace else self.insert_if_new(into)
            self.execute(statement, *(value for row in batch for value in row.values()))

    def _upsert(self, into: str, table: Table) -> str:
        if self.vendor == "sqlite":
            return f"REPLACE {into}"
        changed = [column for column in table.columns if column not in table.key]
        if self.vendor == "mysql":
            updates = ", ".join(f"{column} = VALUES({column})" for column in changed)
            return f"INSERT {into} ON DUPLICATE KEY UPDATE {updates}"
        updates = ", ".join(f"{column} = EXCLUDED.{column}" for column in changed)
        return f"INSERT {into} ON CONFLICT ($key) DO UPDATE SET {updates}"

    def insert_if_new(self, into: str) -> str:
        if self.vendor == "mysql":
            return f"INSERT IGNORE {into}"
        if self.vendor == "sqlite":
            return f"INSERT OR IGNORE {into}"
        return f"INSERT {into} ON CONFLICT DO NOTHING"

    def name_key(self, name: str) -> str:
        return _hashed(name)

    def with_keys(self, table: Table, keys: Sequence[Keys]) -> Iterator[Condition]:
        """Yield conditions that together match the rows with these keys."""
        return among("$key", [_hashed(*key) for key in keys])

    def as_stored(self, table: Table, row: Sequence[Any]) -> dict[str, Any]:
        stored = dict(zip(table.columns, row, strict=True))
        if table.key:
            stored["$key"] = _hashed(*(stored[column] for column in table.key))
        if table.has_name_key:
            stored["$name_key"] = _hashed(stored["name"])
        return stored


class Access(Enum):
    READ = auto()
    WRITE = auto()  # In one transaction,
    LOCK = auto()  # and in one that takes a lock which other writers wait for.


class SqlStore(Store):
    @property
    def _charset_advice(self) -> str:
        return "Use a UTF8 database, or on MySQL convert the cb_django_ tables to utf8mb4"

    @abstractmethod
    def _open(self, access: Access) -> AbstractContextManager[Tables]: ...

    def changes(self, since: Revision) -> Changes:
        with self._open(Access.READ) as tables:
            head, now = read_head(tables)
            if head == since:
                return Changes(head, now, [])
            # A write may land between the two queries. Its records then come now and next time.
            after = since.counter if head.follows(since) else 0
            return Changes(head, now, tables.select(RECORDS, "version > ?", after))

    def select(self, kinds: Keys, keys: Sequence[tuple[str, str]]) -> Changes:
        with self._open(Access.READ) as tables:
            head, now = read_head(tables)
            records = tables.select(RECORDS, f"kind IN {_marks(kinds)}", *kinds) if kinds else []
            records += tables.find(RECORDS, [key for key in keys if key[0] not in kinds])
            return Changes(head, now, records)

    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        try:
            return self._write(records, entries)
        except base.RecordRefusedError as error:
            if not any(entry.audit for entry in entries):
                raise
            raise StoreError(  # It is an operator's change.
                "its character set cannot hold this breaker's name, so nothing was changed. "
                + self._charset_advice
            ) from error

    def _write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        by_key = {record[:2]: record for record in records}
        with self._open(Access.LOCK) as tables:
            head, now = _lock_head(tables)
            versions = {found[:2]: found.version for found in tables.find(RECORDS, list(by_key))}
            if any(record.version != versions.get(record[:2], 0) for record in records):
                return None
            head = head.after_write(now, entries)
            tables.execute("UPDATE $head SET epoch = ?, counter = ?", *head)
            written = [record._replace(version=head.counter) for record in by_key.values()]
            tables.insert(RECORDS, written, replace=True)
            tables.insert(JOURNAL, entries, replace=False)
            return head

    def publish(self, reports: Sequence[Report], entries: Sequence[JournalEntry]) -> None:
        with self._open(Access.WRITE) as tables:
            tables.insert(REPORTS, reports, replace=True)
            tables.insert(JOURNAL, entries, replace=False)

    def withdraw(self, worker: str, names: Keys) -> None:
        with self._open(Access.WRITE) as tables:
            tables.remove(REPORTS, [(worker, name) for name in names])

    def reports(self, now: float, names: Keys | None = None) -> Sequence[Report]:
        with self._open(Access.READ) as tables:
            if names is None:
                return tables.select(REPORTS, "expires > ?", now)
            return [
                report
                for where, values in among("$name_key", list(map(tables.name_key, set(names))))
                for report in tables.select(REPORTS, f"expires > ? AND {where}", now, *values)
            ]

    def journal(self, name: str | None, limit: int, audit_only: bool) -> Sequence[JournalEntry]:
        where, newest = "audit" if audit_only else "1 = 1", "ORDER BY $position DESC LIMIT ?"
        with self._open(Access.READ) as tables:
            if name is None:
                return tables.select(JOURNAL, f"{where} {newest}", limit)
            name_key = tables.name_key(name)
            return tables.select(JOURNAL, f"{where} AND $name_key = ? {newest}", name_key, limit)

    def prune(self, now: float, before: float, keep: int) -> None:
        automatic = "FROM $journal WHERE NOT audit"
        with self._open(Access.LOCK) as tables:
            tables.execute("DELETE FROM $records WHERE expires <= ?", now)
            tables.execute("DELETE FROM $reports WHERE expires <= ?", now)
            tables.execute(f"DELETE {automatic} AND at < ?", before)
            first_extra = f"SELECT $position {automatic} ORDER BY $position DESC LIMIT 1 OFFSET ?"
            for (position,) in tables.read(first_extra, keep):
                tables.execute(f"DELETE {automatic} AND $position <= ?", position)

    def pages(
        self, partitions: Keys, names: Keys | None = None, limit: int | None = None
    ) -> Sequence[Page]:
        where, wanted = f"shelf IN {_marks(partitions)}", set(names or ())
        with self._open(Access.READ) as tables:
            if names is None:
                at_most = "" if limit is None else f"LIMIT {limit:d}"
                return tables.select(PAGES, f"{where} {at_most}", *partitions)
            if len(partitions) * len(wanted) > _MOST_PAGES:
                found = tables.select(PAGES, where, *partitions)
                return [page for page in found if page.name in wanted][:limit]
            keys = [(partition, name) for partition in set(partitions) for name in wanted]
            return tables.find(PAGES, keys)[:limit]

    def write_pages(self, pages: Sequence[Page], expected: Page | None = None) -> bool:
        with self._open(Access.LOCK if expected else Access.WRITE) as tables:
            if expected and not _lock_page(tables, expected):
                return False
            tables.remove(PAGES, [page[:2] for page in pages if page.data is None])
            tables.insert(PAGES, [page for page in pages if page.data is not None], replace=True)
            return True

    def prune_pages(self, now: float, mixed: Keys) -> None:
        with self._open(Access.WRITE) as tables:
            # By key, so that MySQL locks no row which stays.
            expired = tables.read("SELECT $page_key FROM $pages WHERE expires <= ?", now)
            for where, values in among("$page_key", [key for (key,) in expired]):
                tables.execute(f"DELETE FROM $pages WHERE expires <= ? AND {where}", now, *values)


_HEAD = "SELECT epoch, counter, format, $now FROM $head"
# The head of a store that has none, since it is new or was emptied.
_FIRST_HEAD = f"SELECT '', COALESCE(MAX(version), 0), {base.FORMAT}, $now FROM $records"


def read_head(tables: Tables) -> tuple[Revision, float]:
    """Return the store's revision and its time, or raise if it has a newer format."""
    return _checked(*(tables.read(_HEAD) or tables.read(_FIRST_HEAD))[0])


def _lock_head(tables: Tables) -> tuple[Revision, float]:
    """Every writer of records does this first, so revisions follow commit order."""
    if not (found := tables.read(f"{_HEAD} $for_update")):
        into = "INTO $head (id, epoch, counter, format) VALUES (1, ?, ?, ?)"
        tables.execute(tables.insert_if_new(into), *tables.read(_FIRST_HEAD)[0][:3])
        found = tables.read(f"{_HEAD} $for_update")
    return _checked(*found[0])


def _checked(marks: str, counter: int, format: int, now: Any) -> tuple[Revision, float]:
    base.check_format(format)
    return Revision(marks, counter), float(now)


def _lock_page(tables: Tables, expected: Page) -> bool:
    """Lock a page, and tell whether it is as expected."""
    if expected.data is None:  # Only a row can be locked.
        tables.insert(PAGES, [expected._replace(data="")], replace=False)
    ((where, values),) = tables.with_keys(PAGES, [expected[:2]])
    found = tables.select(PAGES, f"{where} $for_update", *values)
    return [page.data for page in found] == [expected.data or ""]


class SqlParking(ParkStore):
    @abstractmethod
    def _run(self, work: Callable[[Tables], T], *, writes: int = 0, for_caller: bool = False) -> T:
        """Do work whose `writes` all take effect, or none. It may be repeated.

        Work `for_caller` holds up a protected call, which may go on to be parked.
        """

    def add(self, row: Row) -> None:
        self._run(lambda tables: insert_parked(tables, row), writes=1, for_caller=True)

    def count(self, name: str) -> int:
        def count(tables: Tables) -> int:
            query = "SELECT COUNT(*) FROM $parked WHERE $name_key = ?"
            return int(tables.read(query, tables.name_key(name))[0][0])

        return self._run(count, for_caller=True)

    def stats(self) -> Sequence[QueueStats]:
        query = (
            "SELECT MIN(name), state, COUNT(*), MIN(parked_at), MAX(place) FROM $parked "
            "GROUP BY $name_key, state"
        )
        return [QueueStats(*row) for row in self._run(lambda tables: tables.read(query))]

    def rows(self, name: str, state: str, after: str, limit: int) -> Sequence[Row]:
        where = "$name_key = ? AND state = ? AND place > ? ORDER BY place LIMIT ?"
        return self._run(
            lambda tables: tables.select(PARKED, where, tables.name_key(name), state, after, limit)
        )

    def line(self, order_key: str, limit: int) -> Sequence[Row]:
        where = "order_key = ? ORDER BY turn LIMIT ?"
        return self._run(
            lambda tables: tables.select(PARKED, where, order_key, limit), for_caller=True
        )

    def get(self, id: str) -> Row | None:
        return next(iter(self._run(lambda tables: tables.select(PARKED, "$key = ?", id))), None)

    def replace(self, rows: Sequence[Row]) -> int:
        update = (
            "UPDATE $parked SET state = ?, place = ?, notes = ?, order_key = ?, "
            "version = version + 1 WHERE $key = ? AND version = ?"
        )
        changes = [(r.state, r.place, r.notes, r.order_key, r.id, r.version - 1) for r in rows]
        return self._run(
            lambda tables: sum(tables.execute(update, *values) for values in changes),
            writes=len(rows),
        )

    def delete(self, ids: Sequence[str]) -> int:
        return self._run(lambda tables: delete_parked(tables, ids), writes=1)

    def now(self) -> float:
        return float(self._run(lambda tables: tables.read("SELECT $now"))[0][0])


def insert_parked(tables: Tables, row: Row) -> None:
    cells = {column: ("?", [value]) for column, value in tables.as_stored(PARKED, row).items()}
    if row.order_key and tables.vendor == "mysql":  # It may lock the rows that an insert reads.
        cells["turn"] = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", []
    elif row.order_key:
        later = "SELECT MAX(turn) + 1 FROM $parked WHERE order_key = ? AND turn >= ?"
        cells["turn"] = f"COALESCE(({later}), ?)", [row.order_key, row.turn, row.turn]
    if tables.vendor == "mysql" and len(row.call) > _LARGE_CALL:
        cells["$call"] = "FROM_BASE64(?)", [_encoded_for_one_packet(tables, row)]
    expressions = ", ".join(expression for expression, _ in cells.values())
    tables.execute(
        f"INSERT INTO $parked ({', '.join(cells)}) VALUES ({expressions})",
        *(value for _, values in cells.values() for value in values),
    )


def _encoded_for_one_packet(tables: Tables, row: Row) -> str:
    """Escaping can double a text, and MySQL hangs up on a statement that is too large."""
    call = b64encode(row.call.encode()).decode()
    ((most,),) = tables.read("SELECT @@max_allowed_packet")
    if (size := len(call) + 2 * len(row.notes) + 4096) > most:
        raise StoreError(
            f"the call needs a packet of {size:,} bytes, and the server's "
            f"max_allowed_packet is {most:,}"
        )
    return call


def any_replayable(tables: Tables, name: str) -> bool:
    query = "SELECT 1 FROM $parked WHERE $name_key = ? AND state IN (?, ?) LIMIT 1"
    return bool(tables.read(query, tables.name_key(name), *REPLAYABLE))


def delete_parked(tables: Tables, ids: Sequence[str]) -> int:
    return sum(
        tables.execute(f"DELETE FROM $parked WHERE {where}", *values)
        for where, values in among("$key", ids)
    )


def _hashed(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _marks(values: Sequence[object]) -> str:
    return f"({', '.join('?' * len(values)) or 'NULL'})"  # No row is IN (NULL).


def _batches(items: Sequence[T], width: int = 1) -> Iterator[Sequence[T]]:
    size = _MOST_VALUES // width
    return (items[start : start + size] for start in range(0, len(items), size))


def among(column: str, values: Sequence[object]) -> Iterator[Condition]:
    return ((f"{column} IN {_marks(batch)}", batch) for batch in _batches(values))
