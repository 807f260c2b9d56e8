"""A store in PostgreSQL, MySQL or MariaDB, on the tables of Django's ORM store and without Django.

It uses the drivers directly, so nothing that watches an application's engines sees its queries.
"""

from contextlib import AbstractContextManager, suppress

from cb_core.errors import StoreError
from cb_core.stores.database.alembic import spare_our_tables
from cb_core.stores.database.connection import Connection, Database
from cb_core.stores.database.parking import DatabaseParking
from cb_core.stores.database.url import read_url
from cb_core.stores.parking import NO_ID, ParkStore
from cb_core.stores.sql import Access, SqlStore, Tables
from cb_core.stores.sql_connection import MYSQL_ANSWER_SECONDS, database_address
from cb_core.util.process import PerProcess


class DatabaseStore(SqlStore):
    """Uses one connection for the breakers, and a few more while calls are parked or replayed."""

    def __init__(self, url: str, option: str = "store") -> None:
        """`option` is the name of the setting that has the URL, for messages."""
        self._url = read_url(url, option)
        database = self._database = Database(self._url)
        self._connection = PerProcess(lambda: Connection(database, MYSQL_ANSWER_SECONDS))
        self._parking = DatabaseParking(database)
        spare_our_tables()

    def __str__(self) -> str:
        return str(self._url)

    @property
    def identity(self) -> str:
        return self._url.identity

    @property
    def address(self) -> str:
        return database_address(self.identity, self._url.user, self._url.options)

    def _open(self, access: Access) -> AbstractContextManager[Tables]:
        return self._connection.get().tables(access)

    def parking(self) -> ParkStore:
        return self._parking

    def parking_refusal(self) -> str | None:
        with suppress(StoreError):
            self._parking.get(NO_ID)  # It needs every column.
            return None
        return self._database.why_incomplete

    def interrupt(self) -> None:
        if connection := self._connection.peek():
            connection.interrupt()

    def close(self) -> None:
        if connection := self._connection.peek():
            connection.close()
        self._parking.close()
