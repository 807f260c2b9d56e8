"""A database router that sends reads to a healthy replica, or else to the primary."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS as PRIMARY
from django.db import Error, InterfaceError, OperationalError, connections

from cb_core import ConfigError, RejectedError
from cb_core.calls.rehearsal import strike
from cb_core.calls.site import CallSite
from cb_core.runtime.attempt import Attempt
from cb_core.util import event_loops
from cb_core.util.process import chance
from cb_core.util.text import nearest, quoted
from cb_django import breakers, conf

_OUTAGES = (OperationalError, InterfaceError)
_CONNECT_SECONDS = 3  # The drivers' own default is minutes.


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

    @cached_property
    def _replicas(self) -> dict[str, CallSite]:
        return {
            alias: breakers.get(f"db/{alias}", failures=_OUTAGES)._site for alias in read_replicas()
        }

    def db_for_read(self, model: Any, **hints: Any) -> str | None:
        if not self._is_ours(hints.get("instance")):
            return None
        # A transaction must see its own writes, and a switch or a parked call must not be stale.
        if model._meta.app_label == "cb_django" or connections[PRIMARY].in_atomic_block:
            return PRIMARY
        aliases = chance.sample(list(self._replicas), len(self._replicas))
        aliases.sort(key=lambda alias: connections[alias].connection is None)
        return next((alias for alias in aliases if self._is_healthy(alias)), PRIMARY)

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

    def _is_healthy(self, alias: str) -> bool:
        """Connect now, while the read can still go elsewhere."""
        site, connection = self._replicas[alias], connections[alias]
        if event_loops.has_asyncio_loop():  # The query will be made on another thread.
            return site.state().lets_calls_through()
        if not any(getattr(each, "func", None) is _execute for each in connection.execute_wrappers):
            # At the front, since `execute_wrapper` pops its own from the end.
            connection.execute_wrappers.insert(0, partial(_execute, site))
            if connection.vendor in ("postgresql", "mysql"):
                options = {
                    "connect_timeout": _CONNECT_SECONDS,
                    **connection.settings_dict["OPTIONS"],
                }
                connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        try:
            with site.admit(strikes=False) as attempt:
                if not _survives_rehearsal(attempt):
                    return False
                is_suspect = connection.errors_occurred or attempt.ticket.probe
                if connection.connection and is_suspect and not connection.is_usable():
                    _close(connection)
                connection.close_if_health_check_failed()
                connection.ensure_connection()
                if not attempt.ticket.probe:
                    attempt.ignore()  # The query that follows is the call.
        except (RejectedError, *_OUTAGES):
            return False
        return True


def _survives_rehearsal(attempt: Attempt) -> bool:
    """An injected error sends the read elsewhere, as a failure to connect does."""
    try:
        strike(attempt)
    except Exception:
        attempt.ignore()
        return False
    return True


def _execute(
    site: CallSite, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any
) -> Any:
    """Count a replica's query. If its connection breaks, have the primary answer a read."""
    try:
        with site.observe():
            return execute(sql, params, many, context)
    except _OUTAGES:
        replica = context["connection"]
        is_read = not many and sql.lstrip("( \n").upper().startswith("SELECT")
        if not is_read or replica.in_atomic_block or replica.is_usable():
            raise
    cursor = connections[PRIMARY].cursor()
    context["cursor"].cursor = cursor.cursor  # The caller fetches its rows from there.
    return cursor.execute(sql, params)


def _close(connection: Any) -> None:
    with suppress(Error):
        connection.close()
