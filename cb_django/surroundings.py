"""Replay a call with its caller's language, time zone, transactions and databases."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import time
from typing import Any
from weakref import WeakSet

from asgiref.sync import async_to_sync
from django.apps import apps
from django.conf import settings
from django.db import Error, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.utils import timezone, translation

from cb_core.features.parking.arguments import Recorded, RunAsync, SurroundingsError, surroundings
from cb_django.internals import watch_queries
from cb_django.store.connection import ALIAS

_SETS_SEARCH_PATH = re.compile(
    r"\s*(set\b.*?(search_path|schema)|select.*?set_config)", re.I | re.S
)
_WRITES = re.compile(r"\s*(insert|update|delete|merge|replace|call)\b", re.I)
_CURE = "Replay it while its tenant is active"

# Only these are asked for their search_path, so that most projects pay no query for it.
_may_have_own_path: WeakSet[BaseDatabaseWrapper] = WeakSet()
_routing: ContextVar["_Routing | None"] = ContextVar("breakerboard_routing", default=None)


def install() -> None:
    surroundings["Django"] = DjangoSurroundings()
    watch_queries(_before_query, lambda alias: alias != ALIAS)


class DjangoSurroundings:
    def record(self) -> Recorded:
        if not apps.ready:  # The call belongs to another app in this process.
            return {}
        recorded: dict[str, Any] = {"language": translation.get_language()}
        if settings.TIME_ZONE:
            recorded["time"] = time(tzinfo=timezone.get_current_timezone())
        used = connections.all(initialized_only=True)
        recorded["atomic"] = [each.alias for each in used if _is_in_atomic(each)]
        recorded["routes"] = _routes()
        recorded["paths"] = {each.alias: _path(each) for each in used if _has_own_path(each)}
        return recorded

    def check(self, recorded: Recorded) -> None:
        for alias in [*recorded["atomic"], *recorded["paths"]]:
            if alias not in connections:
                raise SurroundingsError(f"its caller used the unknown database {alias!r}. {_CURE}")
        for model in _Routing(recorded["routes"]).elsewhere:
            raise _routed_elsewhere(model)
        for alias, path in recorded["paths"].items():
            with _search_path(connections[alias], path):
                pass

    @contextmanager
    def restore(self, recorded: Recorded) -> Iterator[RunAsync | None]:
        if not apps.ready:
            raise SurroundingsError("it was parked under Django, which the replayer has not set up")
        self.check({**recorded, "routes": {}, "paths": {}})
        with ExitStack() as stack:
            stack.enter_context(translation.override(recorded["language"]))
            if "time" in recorded:
                stack.enter_context(timezone.override(recorded["time"].tzinfo))
            for alias, path in recorded["paths"].items():
                stack.enter_context(_search_path(connections[alias], path))
            # A savepoint keeps a failure from breaking a transaction that a test has begun.
            used = connections.all(initialized_only=True)
            begun = [each.alias for each in used if each.in_atomic_block and recorded["routes"]]
            for alias in dict.fromkeys([*recorded["atomic"], *begun]):
                stack.enter_context(transaction.atomic(alias))
            stack.enter_context(_Routing(recorded["routes"]).guarding())
            # Then a coroutine's queries come back to this thread, and so to its connections.
            needs_this_thread = recorded["atomic"] or recorded["paths"]
            yield (lambda work: async_to_sync(work)()) if needs_this_thread else None


def _is_in_atomic(connection: BaseDatabaseWrapper) -> bool:
    return any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


# A tenant that has a database of its own.


def _routes() -> dict[str, list[str]]:
    """Return the labels of the models that the routers now send to each database."""
    routes: dict[str, list[str]] = {}
    for model in apps.get_models() if router.routers else ():
        if model._meta.label != "cb_django.ParkedCall" and (alias := _route(model)):
            routes.setdefault(alias, []).append(model._meta.label)
    return routes


def _route(model: type[Model]) -> str | None:
    try:
        return router.db_for_write(model)
    except Exception:  # A router may insist on a tenant.
        return None


def _routed_elsewhere(model: type[Model]) -> SurroundingsError:
    return SurroundingsError(
        f"the routers chose another database for {model._meta.label} when it was parked. {_CURE}"
    )


def _names_table(sql: str, model: type[Model]) -> bool:
    table = model._meta.db_table
    return table in sql and bool(re.search(rf"(?<!\w){re.escape(table)}(?!\w)", sql))


class _Routing:
    """Stops a replay before it queries another database than its caller would have.

    We cannot activate a tenant, since each project has its own way. The function may do so, from
    its arguments. So nothing is refused until a query goes where the replayer's routers sent it.
    """

    def __init__(self, routes: dict[str, list[str]]) -> None:
        callers = {label: alias for alias, labels in routes.items() for label in labels}
        own = {m: _route(m) for m in apps.get_models() if m._meta.label in callers}
        self.elsewhere = {m: alias for m, alias in own.items() if alias != callers[m._meta.label]}
        self._callers = callers
        self._error: SurroundingsError | None = None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        token = _routing.set(self)
        try:
            yield
        finally:
            _routing.reset(token)
            if self._error:  # The function may have caught it.
                raise self._error

    def check_query(self, alias: str, sql: str) -> None:
        if not self.elsewhere:
            return
        named = [model for model in apps.get_models() if _names_table(sql, model)]
        is_unknown_write = not named and _WRITES.match(sql)
        for model, own in self.elsewhere.items():
            is_used = model in named or is_unknown_write
            if not is_used or alias == self._callers[model._meta.label] or _route(model) != own:
                continue
            if own is None or alias in (own, router.db_for_read(model)):
                self._error = _routed_elsewhere(model)
                raise self._error


# A tenant that has a PostgreSQL schema of its own.


def _has_own_path(connection: BaseDatabaseWrapper) -> bool:
    if connection.vendor != "postgresql":
        return False
    is_set = connection.connection is not None and connection in _may_have_own_path
    return is_set or hasattr(connection, "schema_name")  # As the backend of django-tenants has.


def _path(connection: BaseDatabaseWrapper) -> str:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SHOW search_path")
            return str(cursor.fetchone()[0])
    except Error:
        raise ValueError(f"The search_path of {connection.alias!r} cannot be read.") from None


@contextmanager
def _search_path(connection: BaseDatabaseWrapper, path: str) -> Iterator[None]:
    def set_to(value: str) -> None:
        with connection.cursor() as cursor:
            cursor.execute("SELECT set_config('search_path', %s, false)", [value])

    before = _path(connection)
    set_to(path)
    try:
        if _path(connection) != path:  # The backend sets it for each cursor.
            raise SurroundingsError(f"it was parked in another schema. {_CURE}")
        yield
    finally:
        with suppress(Error):  # The connection is lost, and its setting with it.
            set_to(before)


def _before_query(
    execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
) -> Any:
    connection = context["connection"]
    if routing := _routing.get():
        routing.check_query(connection.alias, str(sql))
    if connection.vendor == "postgresql" and (
        not isinstance(sql, str) or _SETS_SEARCH_PATH.match(sql, 0, 100)
    ):
        _may_have_own_path.add(connection)
    return execute(sql, params, many, context)
