"""Choose a driver, and open a connection with it that commits each statement by itself.

A driver is imported only to connect. By then gevent has patched the process, if it ever will, and
psycopg decides whether to cooperate with gevent as it is imported.
"""

import selectors
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.stores.database.url import Url
from cb_core.stores.sql_connection import MYSQL_STRICT

# Each module, and what to install for it. The first of each kind is in the extra `sql`.
_DRIVERS = {
    "postgresql": {"psycopg": "psycopg[binary]", "psycopg2": "psycopg2-binary"},
    "mysql": {"pymysql": "PyMySQL", "MySQLdb": "mysqlclient"},
}
# SQLAlchemy's other drivers. An application may use one, while the store uses one of the above.
_OTHERS = {
    "postgresql": ["asyncpg", "psycopg_async", "pg8000", "psycopg2cffi"],
    "mysql": ["aiomysql", "asyncmy", "mysqlconnector", "mariadbconnector", "cymysql"],
}


def installed_drivers(url: Url) -> list[str]:
    """Return the modules that the URL may use, the best first, or raise `ConfigError`."""
    drivers = _DRIVERS[url.vendor]
    named = [module for module in drivers if module.lower() == url.driver]
    if url.driver and not named and url.driver not in _OTHERS[url.vendor]:
        known = " or ".join(f"{url.vendor}+{module.lower()}://" for module in drivers)
        raise ConfigError(f"The driver for {url} is unknown. Use {url.vendor}://, {known}.")
    wanted = named or list(drivers)
    if found := [module for module in wanted if sys.modules.get(module) or find_spec(module)]:
        return found
    cure = f'run `pip install "{drivers[wanted[0]]}"`'
    if wanted[0] == next(iter(drivers)):
        cure = f"install breakerboard with its sql extra, or {cure}"
    raise ConfigError(f"To use {url}, {' or '.join(wanted)} is needed: {cure}.")


def connect(url: Url, drivers: Sequence[str], answer_seconds: float) -> Any:
    """Only MySQL's drivers can give up on an answer after `answer_seconds`."""
    driver = _first_that_imports(drivers)
    if url.vendor == "mysql":
        return _connect_to_mysql(driver, url, answer_seconds)
    parts = {"host": url.host, "port": url.port, "user": url.user, "password": url.password}
    arguments = {key: value for key, value in {**parts, "dbname": url.name}.items() if value}
    arguments |= {"fallback_application_name": "breakerboard", **url.options}
    arguments["client_encoding"] = "UTF8"
    if driver.__name__ == "psycopg2":
        return _Psycopg2(driver, arguments)
    # Behind PgBouncer, a prepared statement may be on another of the server's connections.
    return driver.connect(**arguments, autocommit=True, prepare_threshold=None)


def _first_that_imports(drivers: Sequence[str]) -> ModuleType:
    try:
        return import_module(drivers[0])
    except ImportError:  # Such as psycopg without libpq.
        if len(drivers) == 1:
            raise
    return _first_that_imports(drivers[1:])


def fileno(connection: Any) -> int:
    """Return the descriptor of its socket. Each driver has its own error for a closed one."""
    return int(getattr(connection, "_sock", connection).fileno())  # PyMySQL has only `_sock`.


def is_ready(descriptor: int, event: int, seconds: float | None) -> bool:
    # It is looked up late, so that a process which gevent patches gets gevent's.
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(descriptor, event)
        return bool(selector.select(seconds))


class _Psycopg2:
    """A connection that is also its own cursor, and waits in Python.

    In its usual mode psycopg2 waits in C, where under gevent it would hold up every greenlet,
    including the one that ends the wait for a frozen server.
    """

    def __init__(self, driver: ModuleType, arguments: dict[str, str]) -> None:
        self._states = driver.extensions
        self._connection = driver.connect(**arguments, async_=True)
        try:  # In this mode libpq leaves the time limit to us.
            self._wait(until=time.monotonic() + int(arguments["connect_timeout"]))
            self._cursor = self._connection.cursor()
        except BaseException:
            self._connection.close()
            raise

    def _wait(self, until: float | None = None) -> None:
        while (state := self._connection.poll()) != self._states.POLL_OK:
            is_reading = state == self._states.POLL_READ
            event = selectors.EVENT_READ if is_reading else selectors.EVENT_WRITE
            if not is_ready(self.fileno(), event, until and until - time.monotonic()):
                raise TimeoutError("the server did not answer a new connection")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor if name in ("rowcount", "fetchall") else self._connection, name)

    def cursor(self) -> "_Psycopg2":
        return self

    def execute(self, statement: str, values: Sequence[object]) -> None:
        self._cursor.execute(statement, values)
        self._wait()


def _connect_to_mysql(driver: ModuleType, url: Url, answer_seconds: float) -> Any:
    options = url.options
    given: dict[str, Any] = {
        "unix_socket" if url.host.startswith("/") else "host": url.host,
        "port": int(url.port or 0),
        "user": url.user,
        "password": url.password,
        "read_default_file": options.get("read_default_file"),
    }
    if driver.__name__ == "pymysql":  # It may have been installed as MySQLdb.
        given["password"] = url.password.encode()  # It would take text for Latin-1.
        given |= _tls_for_pymysql(options)
    else:
        files = {key: options.get(f"ssl_{key}") for key in ("ca", "cert", "key")}
        given["ssl"] = {key: path for key, path in files.items() if path}
        given["ssl_mode"] = options["ssl_mode"]
    connection = driver.connect(
        **{key: value for key, value in given.items() if value},
        database=url.name,
        charset="utf8mb4",
        autocommit=True,
        connect_timeout=int(options["connect_timeout"]),
        read_timeout=int(answer_seconds),
        write_timeout=int(answer_seconds),
    )
    try:
        with closing(connection.cursor()) as cursor:
            _set_up_mysql(cursor, needs_tls=options["ssl_mode"] not in ("DISABLED", "PREFERRED"))
    except BaseException:
        if connection.open:
            connection.close()
        raise
    return connection


def _set_up_mysql(cursor: Any, *, needs_tls: bool) -> None:
    if needs_tls:  # Some versions of each driver go on without it if the server has none.
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if not any(cipher for _, cipher in cursor.fetchall()):
            raise StoreError("its URL asks for TLS, and the server does not offer that")
    cursor.execute(MYSQL_STRICT)
    # As Django does. The default level locks the gaps between rows, so writers would deadlock.
    cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")


def _tls_for_pymysql(options: dict[str, str]) -> dict[str, Any]:
    import ssl  # If it is imported before gevent patches it, it breaks.

    mode = options["ssl_mode"]
    if mode in ("DISABLED", "PREFERRED"):
        return {"ssl_disabled": mode == "DISABLED"}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if mode == "REQUIRED":
        context.verify_mode = ssl.CERT_NONE
    elif "ssl_ca" in options:
        context.load_verify_locations(options["ssl_ca"])
    else:
        context.load_default_certs()
    if "ssl_cert" in options:
        context.load_cert_chain(options["ssl_cert"], options.get("ssl_key"))
    return {"ssl": context}
