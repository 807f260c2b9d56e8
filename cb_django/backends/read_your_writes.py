"""Decide whether a read may go to a replica, which may lack the reader's own writes.

Only a request with a safe method may use one, and only until it writes. A cookie then carries the
time of the write to the browser's next requests. Code outside a request, such as a task, cannot
know what was written just before it started, so it always reads from the primary.
"""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import DEFAULT_DB_ALIAS as PRIMARY
from django.http import HttpRequest, HttpResponseBase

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


current_visit: ContextVar[Visit | None] = ContextVar("breakerboard_visit", default=None)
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


def watch_writes() -> None:
    """Look at the primary's statements. Routers are not asked about raw SQL or `using`."""
    request_started.connect(_forget)
    request_finished.connect(_forget)
    watch_queries(_note_write, lambda alias: alias == PRIMARY)


def is_read(sql: object) -> bool:
    return bool(_READ.match(str(sql)))


def _begin(request: HttpRequest) -> Visit:
    visit = Visit(request, has_written=_is_recent(_written_at.get()))
    current_visit.set(visit)
    return visit


def _forget(**kwargs: Any) -> None:
    """Under WSGI, all of a thread's requests have the same context."""
    current_visit.set(None)
    _written_at.set(0.0)


def _note_write(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
    if not (is_read(sql) or _HOUSEKEEPING.match(str(sql))):
        _written_at.set(time.time())
        if visit := current_visit.get():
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
