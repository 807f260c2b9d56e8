"""A database router that sends each read that may lag to a healthy replica."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS as PRIMARY
from django.db import Error, InterfaceError, OperationalError, connections, router

from cb_core import ConfigError, RejectedError
from cb_core.calls.admission import CallSite, apply_fault, pass_guards
from cb_core.calls.permit import CallPermit
from cb_core.util import event_loops
from cb_core.util.event_loops import BLOCKING, finish
from cb_core.util.process import chance
from cb_core.util.text import nearest, quoted
from cb_django import breakers, conf
from cb_django.backends.read_your_writes import Visit, current_visit, is_read, watch_writes
from cb_django.store.connection import lost_a_race

_OUTAGES = (OperationalError, InterfaceError)
_CONNECT_SECONDS = 3  # The drivers' own default is minutes, and a pool's is 30 s.

# A PostgreSQL standby has a write if it has replayed a later commit, or all that it is being sent.
_HAS_CAUGHT_UP = """
    SELECT NOT pg_is_in_recovery()
    OR pg_last_xact_replay_timestamp() > to_timestamp(%s)
    OR pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()
    AND EXISTS (SELECT FROM pg_stat_wal_receiver)
"""


def has_router() -> bool:
    return any(isinstance(each, ReplicaRouter) for each in router.routers)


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
        watch_writes()

    @cached_property
    def _replicas(self) -> dict[str, CallSite]:
        return {
            alias: breakers.get(f"db/{alias}", failures=_OUTAGES)._site for alias in read_replicas()
        }

    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        if not self._is_ours(hints.get("instance")):
            return None
        visit = current_visit.get()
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
            with finish(pass_guards(BLOCKING, finish(site.pass_circuit(BLOCKING)))) as permit:
                if not _survives_rehearsal(permit):
                    return False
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
        except (RejectedError, *_OUTAGES):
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


def _survives_rehearsal(permit: CallPermit) -> bool:
    """An injected error sends the read elsewhere, as a failure to connect does."""
    try:
        finish(apply_fault(BLOCKING, permit))
    except Exception:
        permit.ignore()
        return False
    return True


def _execute(
    site: CallSite, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
) -> Any:
    """Count a replica's query. If the replica fails a read, have the primary answer it."""
    replica, cursor = context["connection"], context["cursor"]
    try:
        with site.observe():
            return execute(sql, params, many, context)
    except _OUTAGES as error:
        if many or not is_read(sql) or replica.in_atomic_block:
            raise
        # A standby cancels a read that holds up its recovery, as if it had lost a race. Any other
        # error on a working connection, such as a statement timeout, is the query's own.
        if not lost_a_race(error) and replica.is_usable():
            raise
    if visit := current_visit.get():
        visit.skipped.add(replica.alias)
    is_chunked = getattr(cursor.cursor, "name", None)  # `iterator()` uses a server-side cursor.
    with suppress(Error), replica.wrap_database_errors:
        cursor.close()
    primary = connections[PRIMARY]
    substitute = primary.chunked_cursor() if is_chunked else primary.cursor()
    cursor.cursor = substitute.cursor  # The caller fetches its rows from there.
    return substitute.execute(sql, params)
