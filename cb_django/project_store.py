"""The ORM store as a project's settings make it, with extra care for an operator's changes."""

from collections.abc import Sequence

from cb_core import StoreError
from cb_core.stores.base import JournalEntry, Record, RecordRefusedError, Revision
from cb_django import sqlite_wal
from cb_django.store import OrmStore


class ProjectStore(OrmStore):
    def write(self, records: Sequence[Record], entries: Sequence[JournalEntry]) -> Revision | None:
        if not any(entry.audit for entry in entries):
            return super().write(records, entries)
        try:
            with sqlite_wal.for_operator():
                return super().write(records, entries)
        except RecordRefusedError as error:
            raise StoreError(
                "its character set cannot hold this breaker's name, so nothing was changed. "
                f"`manage.py check --database {self.alias}` says how to convert it (W009)"
            ) from error
