"""A database router that sends each read that may lag to a healthy replica.

A replica may lack the reader's own writes. So only a request with a safe method may use one, and
only until it writes. A cookie then carries the time of the write to the browser's next requests.
Code outside a request, such as a task, cannot know what was written just before it started, so it
always reads from the primary.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import DEFAULT_DB_ALIAS as PRIMARY
from django.db import Error, InterfaceError, OperationalError, connections, router
from django.http import HttpRequest, HttpResponseBase

from cb_core import ConfigError
from cb_core.calls.admission import CallSite
from cb_core.calls.options import Client, read_options
from cb_core.circuit.libraries import is_abort
from cb_core.stores.sql_connection import lost_a_race
from cb_core.util import event_loops
from cb_core.util.process import chance
from cb_core.util.text import nearest, quoted
from cb_django import breakers, conf
from cb_django.internals import watch_queries

COOKIE = "breakerboard_wrote"
PRIMARY_SECONDS = 10  # After a write, a browser reads from the primary for this long,
COOKIE_SECONDS = 600  # and until then from no replica that is known to lack the write.

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_READ = re.compile(r"[\s(]*(SELECT\b|WITH\b(?!.*\b(INSERT|UPDATE|DELETE|MERGE)\b))", re.I | re.S)
# Transactions and new connections send these. A tenant's search_path counts as a write, since a
# replica's connection would read another schema.
_HOUSEKEEPING = re.compile(
    r"\s*(BEGIN|SAVEPOINT|RELEASE|ROLLBACK|PRAGMA|SHOW|SET(?!.*search_path))\b", re.I | re.S
)

_OUTAGES = (OperationalError, InterfaceError)
_CONNECT_SECONDS = 3  # The drivers' own default is minutes, and a pool's is 30 s.

# A PostgreSQL standby has a write if it has replayed a later commit, or all that it is being sent.
_HAS_CAUGHT_UP = """
    SELECT NOT pg_is_in_recovery()
    OR pg_last_xact_replay_timestamp() > to_timestamp(%s)
    OR pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()
    AND EXISTS (SELECT FROM pg_stat_wal_receiver)
"""


class Visit:
    """One request. Every thread and task that inherits its context shares this object."""

    def __init__(self, request: HttpRequest, *, has_written: bool) -> None:
        self.has_written = has_written or request.method not in _SAFE_METHODS
        self.last_write = _time_in(request.COOKIES.get(COOKIE, ""))  # Of an earlier request.
        self.caught_up: set[str] = set()  # The replicas that were found to have that write.
        self.skipped: set[str] = set()  # Those that lack it, or that failed in this request.
        self.response: HttpResponseBase | None = None
        # A client that signs in with a header may keep no cookie, so it may have just written.
        is_unknown = "Authorization" in request.headers and not request.COOKIES
        self._needs_primary = is_unknown or _is_recent(self.last_write)

    @property
    def may_use_replicas(self) -> bool:
        return self.response is None and not (self.has_written or self._needs_primary)

    def note_write(self) -> None:
        self.has_written = True
        if self.response is not None:  # Middleware that is listed before ours is writing.
            _set_cookie(self.response)

    def end(self, response: HttpResponseBase) -> HttpResponseBase:
        self.response = response
        if self.has_written:
            _set_cookie(response)
        return response


_current_visit: ContextVar[Visit | None] = ContextVar("breakerboard_visit", default=None)
# Middleware that is listed before ours may write before the visit begins. It is a time and not a
# flag, since every ASGI request inherits the context in which the server started.
_written_at = ContextVar("breakerboard_written_at", default=0.0)


def in_visits(get_response: Callable[[HttpRequest], Any]) -> Callable[[HttpRequest], Any]:
    """Wrap the middleware's `get_response`, whether it is blocking or async."""

    def respond(request: HttpRequest) -> HttpResponseBase:
        return _begin(request).end(get_response(request))

    async def respond_async(request: HttpRequest) -> HttpResponseBase:
        return _begin(request).end(await get_response(request))

    return respond_async if iscoroutinefunction(get_response) else respond


def _watch_writes() -> None:
    """Look at the primary's statements. Routers are not asked about raw SQL or `using`."""
    request_started.connect(_forget)
    request_finished.connect(_forget)
    watch_queries(_note_write, lambda alias: alias == PRIMARY)


def _is_read(sql: object) -> bool:
    return bool(_READ.match(str(sql)))


def _begin(request: HttpRequest) -> Visit:
    visit = Visit(request, has_written=_is_recent(_written_at.get()))
    _current_visit.set(visit)
    return visit


def _forget(**kwargs: Any) -> None:
    """Under WSGI, all of a thread's requests have the same context."""
    _current_visit.set(None)
    _written_at.set(0.0)


def _note_write(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
    if not (_is_read(sql) or _HOUSEKEEPING.match(str(sql))):
        _written_at.set(time.time())
        if visit := _current_visit.get():
            visit.note_write()
    return execute(sql, *rest)


def _is_recent(write_time: float) -> bool:
    return time.time() < write_time + PRIMARY_SECONDS


def _time_in(cookie: str) -> int:
    return int(cookie) if re.fullmatch(r"[0-9]{1,11}", cookie) else 0


def _set_cookie(response: HttpResponseBase) -> None:
    response.set_cookie(
        COOKIE,
        str(int(time.time()) + 1),  # Rounded up, so that it is no earlier than the write.
        max_age=COOKIE_SECONDS,
        domain=settings.SESSION_COOKIE_DOMAIN,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite=settings.SESSION_COOKIE_SAMESITE,
    )


def has_router() -> bool:
    return any(isinstance(each, ReplicaRouter) for each in router.routers)


def has_own_breaker(alias: str) -> bool:
    with suppress(ConfigError):  # The system check reports it.
        return has_router() and alias in read_replicas()
    return False


def check_setup() -> None:
    """Stop a project whose router could not do its job. A server runs no system checks."""
    if not has_router():
        return
    ours = next(n for n, each in enumerate(router.routers) if isinstance(each, ReplicaRouter))
    for later in router.routers[ours + 1 :]:
        if hasattr(later, "db_for_read") or hasattr(later, "db_for_write"):
            raise ConfigError(
                f"ReplicaRouter answers for every model, so {type(later).__name__} would be "
                "ignored. Move it to the end of DATABASE_ROUTERS."
            )
    if not conf.has_middleware():
        raise ConfigError(
            "ReplicaRouter needs the middleware, so that visitors read their own writes. "
            f"Add {conf.MIDDLEWARE!r} to MIDDLEWARE."
        )


def read_replicas() -> list[str]:
    """Return the aliases in `REPLICAS`, or else those that mirror the primary in tests."""
    others = [alias for alias in settings.DATABASES if alias != PRIMARY]
    mirrors = [a for a in others if settings.DATABASES[a].get("TEST", {}).get("MIRROR") == PRIMARY]
    given = conf.read().get("replicas", mirrors)
    given = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(given, list | tuple | set) or not given:
        raise ConfigError(f"ReplicaRouter needs {conf.SETTING}['REPLICAS']: a list of aliases.")
    aliases = [str(alias).strip() for alias in given]
    for alias in set(aliases) - set(others):
        hint = f"; did you mean {nearest(alias, others)!r}?" if others else "."
        raise ConfigError(
            f"Invalid REPLICAS: {quoted(alias)} is not in DATABASES beside {PRIMARY!r}{hint}"
        )
    return aliases


class ReplicaRouter:
    """It answers for every model, so it goes last in `DATABASE_ROUTERS`."""

    def __init__(self) -> None:
        _watch_writes()

    @cached_property
    def _replicas(self) -> dict[str, CallSite]:
        options, declaration = read_options({"failures": _OUTAGES})
        options = replace(options, client=Client.BACKEND)
        return {
            alias: breakers._site(f"db/{alias}", options, declaration) for alias in read_replicas()
        }

    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        if not self._is_ours(hints.get("instance")):
            return None
        visit = _current_visit.get()
        if not (visit and visit.may_use_replicas) or _must_be_current(model):
            return PRIMARY
        # An event loop cannot connect, to see whether a replica is up.
        if event_loops.has_asyncio_loop() or connections[PRIMARY].in_atomic_block:
            return PRIMARY
        aliases = [alias for alias in self._replicas if alias not in visit.skipped]
        chance.shuffle(aliases)
        for alias in sorted(aliases, key=lambda alias: connections[alias].connection is None):
            if self._can_answer(alias, visit):
                return alias
            visit.skipped.add(alias)  # Or each of the request's reads would wait for it.
        return PRIMARY

    def db_for_write(self, model: Any, **hints: Any) -> str | None:
        return PRIMARY if self._is_ours(hints.get("instance")) else None

    def allow_relation(self, first: Any, second: Any, **hints: Any) -> bool | None:
        return True if self._is_ours(first) and self._is_ours(second) else None

    def allow_migrate(self, db: str, app_label: str, **hints: Any) -> bool | None:
        try:
            return False if db in self._replicas else None
        except ConfigError:  # Django's model checks ask too. Ours reports it, and stops `migrate`.
            return None

    def _is_ours(self, instance: Any) -> bool:
        return instance is None or instance._state.db in (None, PRIMARY, *self._replicas)

    def _can_answer(self, alias: str, visit: Visit) -> bool:
        """Connect now, while the read can still go elsewhere."""
        site, connection = self._replicas[alias], connections[alias]
        if not any(getattr(each, "func", None) is _execute for each in connection.execute_wrappers):
            # At the front, since `execute_wrapper` pops its own from the end.
            connection.execute_wrappers.insert(0, partial(_execute, site))
            _limit_the_wait_to_connect(connection)
        try:
            permit = site.acquire()
        except Exception as error:  # A rejection, or any error that a rehearsal injects.
            if is_abort(error):
                raise
            return False
        try:
            with permit:
                is_suspect = connection.errors_occurred or permit.admission.probe
                if connection.connection and is_suspect and not connection.is_usable():
                    with suppress(Error):
                        connection.close()
                connection.close_if_health_check_failed()
                connection.ensure_connection()
                if visit.last_write and alias not in visit.caught_up:
                    if _is_behind(connection, visit.last_write):
                        permit.ignore()
                        return False
                    visit.caught_up.add(alias)
                if not permit.admission.probe:
                    permit.ignore()  # The query that follows is the call.
        except _OUTAGES:
            return False
        return True


def _must_be_current(model: Any) -> bool:
    """An old session or password signs a visitor out. Switches and cached values are shared."""
    from django.contrib.auth.base_user import AbstractBaseUser  # Only once the apps are loaded.
    from django.contrib.sessions.base_session import AbstractBaseSession

    is_for_signing_in = issubclass(model, AbstractBaseUser | AbstractBaseSession)
    return is_for_signing_in or model._meta.app_label in ("cb_django", "django_cache")


def _limit_the_wait_to_connect(connection: Any) -> None:
    """The project's own `connect_timeout`, or its pool's `timeout`, wins."""
    if connection.vendor not in ("postgresql", "mysql"):
        return
    options = {"connect_timeout": _CONNECT_SECONDS, **connection.settings_dict["OPTIONS"]}
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    pool = options.get("pool")
    if pool and (pool is True or "timeout" not in pool):
        connection.pool.timeout = float(options["connect_timeout"]) or _CONNECT_SECONDS


def _is_behind(connection: Any, write_time: int) -> bool:
    """Tell whether the replica is known to lack a write. Only PostgreSQL can be asked."""
    if connection.vendor != "postgresql":
        return False
    try:
        # With the driver's cursor, or the primary would answer if the connection broke.
        with connection.wrap_database_errors, connection.connection.cursor() as cursor:
            cursor.execute(_HAS_CAUGHT_UP, [write_time])
            return not cursor.fetchone()[0]
    except _OUTAGES:
        raise
    except Error:  # Some hosted servers lack these functions.
        return False


def _execute(
    site: CallSite, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
) -> Any:
    """Count a replica's query. If the replica fails a read, have the primary answer it."""
    replica, cursor = context["connection"], context["cursor"]
    try:
        with site.observe():
            return execute(sql, params, many, context)
    except _OUTAGES as error:
        if many or not _is_read(sql) or replica.in_atomic_block:
            raise
        # A standby cancels a read that holds up its recovery, as if it had lost a race. Any other
        # error on a working connection, such as a statement timeout, is the query's own.
        if not lost_a_race(error) and replica.is_usable():
            raise
    if visit := _current_visit.get():
        visit.skipped.add(replica.alias)
    is_chunked = getattr(cursor.cursor, "name", None)  # `iterator()` uses a server-side cursor.
    with suppress(Error), replica.wrap_database_errors:
        cursor.close()
    primary = connections[PRIMARY]
    substitute = primary.chunked_cursor() if is_chunked else primary.cursor()
    cursor.cursor = substitute.cursor  # The caller fetches its rows from there.
    return substitute.execute(sql, params)
