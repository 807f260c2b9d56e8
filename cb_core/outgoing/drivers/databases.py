"""What SQLAlchemy and Django share: which errors are outages, and what is never refused.

A server knows of a transaction only from its first statement, so that one may still be refused.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from cb_core.calls.permit import CallPermit
from cb_core.circuit.libraries import causes, lineage, peek
from cb_core.guards.long_queries import HealthCheck, Query
from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Command, Driver, run
from cb_core.outgoing.patterns import Server, server_at
from cb_core.util.process import PerProcess

_PORTS = {"postgresql": 5432, "mysql": 3306}
_BEGINS = re.compile(r"\s*(BEGIN|START\s+TRANSACTION|LOCK\s+TABLES?|XA\s+START)\b", re.I)
_ENDS = re.compile(r"\s*(COMMIT|END|ROLLBACK(?!.*\bTO\b)|UNLOCK\s+TABLES?)\b", re.I | re.S)
# Refusing these would leave a lock held, or a session with another caller's role or schema.
_CLEANS_UP = re.compile(
    r"^\s*(COMMIT|END|ROLLBACK|RELEASE|UNLOCK|CLOSE|DEALLOCATE|DISCARD|RESET|SET|UNLISTEN|USE)\b"
    r"|advisory_unlock|release_(all_)?lock|set_config",
    re.I,
)

# PostgreSQL's states: a lost connection, a server that is stopping or starting, too many clients.
_OUTAGE_STATES = ("08", "57P01", "57P02", "57P03", "53300")
# MySQL's numbers for the same.
_OUTAGE_NUMBERS = {1040, 1053, 2002, 2003, 2005, 2006, 2013, 2055}
# libpq gives no state for a refused login. It concerns one user or database, not the server.
_REFUSED_LOGIN = re.compile(
    "authentication failed|does not exist|no password|no pg_hba|no such (database|user)"
    "|not permitted to log in|permission denied for|too many connections for"
)
# A connection that was idle for this long, and then fails at once, may just have been closed
# meanwhile. Its successor's connecting tells whether the server is down.
_IDLE_SECONDS, _AT_ONCE = 1.0, 0.5

_checks: PerProcess[defaultdict[Server, HealthCheck]] = PerProcess(lambda: defaultdict(HealthCheck))


def is_outage(error: Exception) -> bool:
    """A constraint, a deadlock or a statement's own timeout is none."""
    for each in reversed(causes(error)):  # The driver's own error first.
        number = each.args[0] if each.args else None
        if isinstance(each, OSError):
            return True
        if isinstance(number, int):
            return number in _OUTAGE_NUMBERS
        if state := peek(each, "sqlstate") or peek(each, "pgcode"):
            return str(state).startswith(_OUTAGE_STATES)
        if any(name.endswith(".OperationalError") for name in lineage(each)):
            return not _REFUSED_LOGIN.search(str(each))
    return False


def server_of(kind: str, host: object, port: object) -> Server | None:
    """Return None for a kind of database that has no server of ours to name."""
    scheme = "mysql" if kind == "mariadb" else kind
    return server_at(scheme, host, port or _PORTS[scheme]) if scheme in _PORTS else None


@dataclass(eq=False, slots=True)
class Session:
    """What has happened on one connection."""

    is_in_transaction: bool = False
    was_refused: bool = False  # Its last statement was.
    used_at: float = field(default_factory=time.monotonic)


@dataclass(eq=False, slots=True)
class Database:
    """Runs the methods of a driver's connections to one server."""

    driver: Driver
    server: Server
    ping: Callable[[], object]  # Connects anew, and runs a trivial statement.
    # Runs a coroutine function that takes `waits`, if the driver is async underneath.
    wait_for: Function | None = None

    def prepare(self, session: Session, method: Function, args: Any, kwargs: Any) -> Any:
        """Connect, or check a connection."""
        command = _Statement(self, session, "")
        command.is_preparation = True
        return run(command, method, args, kwargs)

    def execute(
        self, session: Session, sql: object, method: Function, args: Any, *, autocommit: bool
    ) -> Any:
        text = sql if isinstance(sql, str) else str(sql)

        session.was_refused = True

        def send() -> Any:
            session.was_refused = False
            is_open = session.is_in_transaction or not autocommit or _BEGINS.match(text)
            session.is_in_transaction = bool(is_open and not (autocommit and _ENDS.match(text)))
            return method(*args)

        return run(_Statement(self, session, text), send, (), {})

    def end_transaction(self, session: Session, method: Function, args: Any, kwargs: Any) -> Any:
        """Commit or roll back. Without an open transaction, the server may never hear of it."""
        if not session.is_in_transaction:
            return method(*args, **kwargs)
        try:
            return run(_Statement(self, session, ""), method, args, kwargs)
        finally:
            session.is_in_transaction = False


class _Statement(Command):
    def __init__(self, database: Database, session: Session, sql: str) -> None:
        self.driver, self.server = database.driver, database.server
        checksum = crc32(sql.encode(errors="replace"))
        self.query = Query(_checks.get()[self.server], database.ping, checksum)
        self._database, self._session, self._sql = database, session, sql

    def may_be_refused(self) -> bool:
        return not (self._session.is_in_transaction or _CLEANS_UP.search(self._sql))

    def raised(self, permit: CallPermit, error: BaseException) -> None:
        took, now = permit.duration(), time.monotonic()
        was_idle = now - took - self._session.used_at > _IDLE_SECONDS
        self._session.used_at = now
        if was_idle and took < _AT_ONCE:
            permit.ignore()
        else:
            permit.raised(error)

    def returned(self, permit: CallPermit, result: Any) -> None:
        self._session.used_at = time.monotonic()
        super().returned(permit, result)

    def wait_for(self, steps: Any) -> CallPermit | None:
        wait_for = self._database.wait_for or super().wait_for
        permit: CallPermit | None = wait_for(steps)
        return permit
