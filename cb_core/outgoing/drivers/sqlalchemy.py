"""SQLAlchemy's engines, blocking and async, through the methods of its `Dialect` interface.

Its events would not do: none comes after a commit, or around the pool's `pre_ping`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

from sqlalchemy import Engine, exc
from sqlalchemy.util import await_only, greenlet_spawn

from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Driver, safely
from cb_core.outgoing.drivers.databases import Database, Session, is_outage, server_of
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook, install
from cb_core.util.event_loops import AWAITING

_IN_TRANSACTION = 1  # In the status that MySQL sends.
_SESSION = "breakerboard.session"  # In a connection's `info`.


class _Unreachable(exc.OperationalError):
    def __init__(self, why: str = "refused by a breaker") -> None:
        super().__init__(None, None, ConnectionError(why))


_DRIVER = Driver(
    error_types(globals(), "Database", _Unreachable, _Unreachable), is_outage, _Unreachable
)
# By dialect, of which each engine has its own. The pool is the one that it was last seen with.
_databases: WeakKeyDictionary[Any, tuple[Database | None, ref[Any]]] = WeakKeyDictionary()


def _take_connection(take: Function, engine: Engine, args: Any, kwargs: Any) -> Any:
    """Every use of an engine begins here, so this finds those that are made before or after us."""
    known = _databases.get(engine.dialect)
    if known is None or known[1]() is not engine.pool:
        _databases[engine.dialect] = safely(_database_of, engine), ref(engine.pool)
    connection = take(*args, **kwargs)
    if _databases[engine.dialect][0]:
        _session(connection).was_refused = False
    return connection


def _database_of(engine: Engine) -> Database | None:
    url, dialect = engine.url, engine.dialect
    options = {key: values[0] for key, values in url.normalized_query.items()}
    host = url.host or options.get("host") or options.get("unix_socket")
    server = server_of(dialect.name, host, url.port or options.get("port"))
    if server is None:
        return None
    for method, wrapper in _WRAPPERS.items():
        owner = next(kind for kind in inspect.getmro(type(dialect)) if method in vars(kind))
        install(Hook(owner, method, partial(_if_known, wrapper)))
    ping = partial(_ping, ref(engine.pool), ref(dialect))
    if dialect.is_async:
        return Database(_DRIVER, server, partial(_on_a_new_loop, ping), _await)
    return Database(_DRIVER, server, ping)


def _ping(pool_ref: ref[Any], dialect_ref: ref[Any]) -> None:
    pool, dialect = pool_ref(), dialect_ref()
    if pool and dialect:
        connection = pool.recreate().connect()
        try:
            dialect.do_ping(connection.dbapi_connection)
        finally:
            connection.invalidate()


def _on_a_new_loop(work: Callable[[], None]) -> None:
    import asyncio

    asyncio.run(greenlet_spawn(work))


def _await(steps: Function) -> Any:
    """An async engine runs its dialect's methods in a greenlet, from which they can await."""
    return await_only(steps(AWAITING))


def _if_known(wrapper: Function, method: Function, dialect: Any, args: Any, kwargs: Any) -> Any:
    database, _ = _databases.get(dialect) or (None, None)
    return wrapper(database, method, args, kwargs) if database else method(*args, **kwargs)


def _session(connection: Any) -> Session:
    """Take the pool's proxy of a connection."""
    try:
        session: Session = connection.info.get(_SESSION) or Session()
        connection.info[_SESSION] = session
    except Exception:  # While a dialect gets to know its server, the proxy has no `info`.
        return Session(is_in_transaction=True)
    return session


def _connect(database: Database, method: Function, args: Any, kwargs: Any) -> Any:
    return database.prepare(Session(), method, args, kwargs)


def _pre_ping(database: Database, method: Function, args: Any, kwargs: Any) -> Any:
    """Finding a closed connection is its job, and the pool then connects anew."""
    return database.prepare(Session(used_at=float("-inf")), method, args, kwargs)


def _execute(database: Database, method: Function, args: Any, kwargs: Any) -> Any:
    context = kwargs.get("context", args[-1])
    connection = getattr(context, "root_connection", None)
    session = _session(getattr(connection, "connection", None))
    # In SQLAlchemy's view every statement is in a transaction, until a commit or a rollback.
    return database.execute(session, args[1], partial(method, **kwargs), args, autocommit=False)


def _end_transaction(database: Database, method: Function, args: Any, kwargs: Any) -> Any:
    return database.end_transaction(_session(args[0]), method, args, kwargs)


def _roll_back(database: Database, method: Function, args: Any, kwargs: Any) -> Any:
    """After a refused first statement there is nothing to roll back.

    MySQL's drivers would ask the server all the same, and so hang where the statement did not.
    """
    session = _session(args[0])
    is_empty = session.was_refused and not session.is_in_transaction
    is_mysqls = is_empty and database.server.scheme == "mysql"
    # PyMySQL also knows of a transaction that was begun with the driver's own cursor.
    if is_mysqls and not getattr(args[0], "server_status", 0) & _IN_TRANSACTION:
        return None
    return database.end_transaction(session, method, args, kwargs)


_WRAPPERS = {
    "connect": _connect,
    "do_ping": _pre_ping,
    "do_execute": _execute,
    "do_executemany": _execute,
    "do_execute_no_params": _execute,
    "do_commit": _end_transaction,
    "do_rollback": _roll_back,
}


def hooks(library: ModuleType) -> list[Hook]:
    _databases.clear()  # The dialects' hooks may have been taken off since.
    return [Hook(Engine, "raw_connection", _take_connection)]
