"""Real stores on loopback, which can be frozen, and a way into each from a new process."""

import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from django.core.management import call_command
from django.db import connections

from benchmarks.connect import Address, connect
from benchmarks.crew import Crew
from tests.support import servers

__all__ = ["Address", "Running", "connect", "running"]


class Running(NamedTuple):
    address: Address
    frozen: Callable[[], AbstractContextManager[None]]
    server: Any = None


@contextmanager
def running(kind: str, **options: object) -> Iterator[Running]:
    """Start an empty store: sqlite, django-sqlite, postgresql, mariadb or redis.

    Those two databases are reached through Django. With url-postgresql, url-pgbouncer or
    url-mariadb, they are reached by their URL and have no tables yet.
    """
    with _file(kind) if kind.endswith("sqlite") else _server(kind, **options) as store:
        if isinstance(store.address, dict):
            with Crew(1) as crew:
                crew.everyone(_migrate, store.address)
        yield store


def _migrate(address: Address) -> None:
    connect(address)
    call_command("migrate", verbosity=0)
    connections.close_all()


@contextmanager
def _file(kind: str) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "breakers.db")
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}
        yield Running(f"sqlite:///{path}" if kind == "sqlite" else database, partial(_locked, path))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with closing(sqlite3.connect(path, timeout=60)) as database:
        database.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def _server(kind: str, **options: object) -> Iterator[Running]:
    name = "redis_server" if kind == "redis" else kind.removeprefix("url-")
    with getattr(servers, name)(**options) as server:
        address = server.database if name == kind else server.url
        yield Running(address, partial(_stopped, server), server)


@contextmanager
def _stopped(server: Any) -> Iterator[None]:
    server.freeze()
    try:
        yield
    finally:
        server.thaw()
