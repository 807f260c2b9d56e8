"""Parked calls in the database that a URL names, outside any transaction of the caller's."""

from collections.abc import Callable
from typing import TypeVar

from cb_core.circuit.libraries import is_abort
from cb_core.stores.base import describe_store_error
from cb_core.stores.database.connection import Database
from cb_core.stores.database.pool import Pool
from cb_core.stores.parking import NO_ID, Row, UnknownResultError
from cb_core.stores.sql import (
    Access,
    SqlParking,
    Tables,
    any_replayable,
    delete_parked,
    insert_parked,
)
from cb_core.stores.sql_connection import has_code
from cb_core.util.process import PerProcess

T = TypeVar("T")

CALLER_SECONDS = 5
_OTHER_SECONDS = 30  # Summing up a long backlog is slow, and holds up no protected call.
_DUPLICATE = ("23505", 1062)


class DatabaseParking(SqlParking):
    def __init__(self, database: Database) -> None:
        self._url = database.url
        self._for_callers = PerProcess(lambda: Pool(database, 4, CALLER_SECONDS))
        self._for_others = PerProcess(lambda: Pool(database, 2, _OTHER_SECONDS))

    def __str__(self) -> str:
        return str(self._url)

    def _run(self, work: Callable[[Tables], T], *, writes: int = 0, for_caller: bool = False) -> T:
        pool = self._for_callers if for_caller else self._for_others
        with pool.get().connection() as connection:
            # One statement commits by itself.
            return connection.run(work, Access.WRITE if writes > 1 else Access.READ)

    def add(self, row: Row) -> None:
        may_be_stored = False

        def insert(tables: Tables) -> None:
            nonlocal may_be_stored
            try:
                insert_parked(tables, row)
            except Exception as error:
                if may_be_stored and has_code(error, *_DUPLICATE):
                    return  # The attempt whose answer was lost has stored it.
                may_be_stored = may_be_stored or not connection.is_refusal(error)
                raise

        try:
            with self._for_callers.get().connection() as connection:
                connection.run(insert, Access.READ)
        except Exception as error:
            if may_be_stored and not is_abort(error):
                raise UnknownResultError(describe_store_error(error)) from None
            raise

    def has_backlog(self, name: str) -> bool:
        return self._run(lambda tables: any_replayable(tables, name), for_caller=True)

    def ping(self) -> None:
        self._run(lambda tables: delete_parked(tables, [NO_ID]), writes=1, for_caller=True)

    def end_thread(self) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections that no thread is using."""
        for pools in (self._for_callers, self._for_others):
            if pool := pools.peek():
                pool.close_unused()
