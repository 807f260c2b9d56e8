"""Keep old pages, fragments and `cached_db` sessions from coming back after a dropped write.

Their keys end in a generation. A worker that drops a write starts a *pause*, and the time at which
that ends is the next generation. Nothing is stored during a pause, so the writes that are dropped
meanwhile leave nothing old behind, and only have to prolong it.

The pause is shared outside the cache, and a worker's copy of it may be `lag` seconds old. So a
write in a new pause does not return until that long has passed, and every worker has heard.
"""

import re
import sys
from abc import ABC, abstractmethod
from datetime import timedelta
from math import inf
from typing import Any, NamedTuple

from django.conf import settings
from django.contrib.sessions.backends import cached_db
from django.db import connections, router
from django.utils import timezone

from cb_core import StoreError
from cb_core.fleet.records import NO_DOCUMENT, Documents
from cb_core.stores.base import StoreBusyError
from cb_core.util import clock, event_loops
from cb_core.util.logs import log
from cb_core.worker.wiring import Feature, Worker
from cb_django import breakers

_PAGE_PREFIXES = ("views.decorators.cache.", "template.cache.")
_SUFFIX = re.compile(r"\.generation-\d+$")
_KEEP = timedelta(days=3650)  # Without its record, the keys would be those of the first generation.
# In lags: a pause lasts this long after a dropped write,
_LENGTH = 5
_PROLONG_WITHIN = 3  # is prolonged only when it has less than this left,
_HEARD_WITHIN = 2  # and with less than this, may end for a worker whose clock is ahead.


class Pause(NamedTuple):
    """Its times are on the store's clock."""

    heard: float = 0.0  # By then every worker knows that there is a pause.
    until: float = 0.0

    def key(self, key: str) -> str:
        """Return the key in this generation. One that the backend has listed may be in another."""
        suffix = f".generation-{self.until * 1000:.0f}" if self.until else ""
        return _SUFFIX.sub("", key) + suffix


class Generations(ABC):
    """What one worker knows of the pause for one kind of key."""

    def __init__(self, worker: Worker, lag: float) -> None:
        self._worker = worker
        self._lag = lag
        self._owes_a_pause = False  # It has dropped a write, and has not told the others yet.

    @abstractmethod
    def _read(self) -> Pause | None:
        """Return the latest pause, or None if it cannot be known."""

    @abstractmethod
    def _write(self, pause: Pause) -> None:
        """Share a pause with every worker, or raise."""

    @abstractmethod
    def _databases(self) -> list[Any]:
        """Return the connections whose transactions have to end before `_write`."""

    def key_to_read(self, key: str) -> str | None:
        """Return None if what the cache holds may be old."""
        if self._owes_a_pause:
            self.note_dropped_write()
        pause = None if self._owes_a_pause else self._read()
        return None if pause is None else pause.key(key)

    def key_to_write(self, key: str) -> tuple[str, bool]:
        """Also tell whether a value may be stored. If not, delete the key and call `settle`."""
        pause = self._read()
        if pause is None:
            return key, False
        return pause.key(key), self._worker.store_time() >= pause.until

    def settle(self) -> None:
        """Wait until no worker reads an earlier generation, in which the key was not deleted."""
        if pause := self._read():
            self._wait(pause.heard - self._worker.store_time())
        else:
            self.note_dropped_write()

    def note_dropped_write(self) -> bool:
        """Keep every worker from reading what the cache holds now. Return False if that failed."""
        self._owes_a_pause = True
        for database in self._databases():
            if database.in_atomic_block:
                database.on_commit(self.note_dropped_write, robust=True)
                return True
        try:
            unheard_for = self._pause()
        except StoreError:
            return False
        self._owes_a_pause = False
        self._wait(unheard_for)
        return True

    def _pause(self) -> float:
        """Start or prolong a pause, and return the seconds until every worker has heard of it."""
        known, now = self._read() or Pause(), self._worker.store_time()
        left, until = (known.until - now) / self._lag, now + _LENGTH * self._lag
        if left < _HEARD_WITHIN:
            self._write(Pause(now + self._lag, until))
            return self._lag
        if left < _PROLONG_WITHIN:
            self._write(known._replace(until=until))
        return known.heard - now

    def _wait(self, seconds: float) -> None:
        if seconds > 0:
            clock.sleep(self._worker.clock, min(seconds, self._lag))


class Pauses(Feature):
    """What a worker knows of all pauses. Those of pages are records that it keeps in sync."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.records = worker.view.keep(Documents(worker.view.clock, "cache_pause"))
        self.known: dict[object, Generations] = {}


FEATURE = Pauses


class _Pages(Generations):
    """The pause is in the breakers' store, since a cached page must not need the database."""

    def __init__(self, worker: Worker, name: str) -> None:
        super().__init__(worker, lag=2 * worker.sync.interval)
        self._records, self._name = Pauses.of(worker).records, name
        self._retry_at = -inf

    def _read(self) -> Pause | None:
        sync, view = self._worker.sync, self._worker.view
        if not sync.is_fresh:
            sync.wait()
        if view.pulled_at == -inf:
            return None
        content = self._records.get(self._name, NO_DOCUMENT).content
        return Pause(content.get("heard", 0.0), content.get("until", 0.0))

    def _write(self, pause: Pause) -> None:
        worker = self._worker

        def write() -> None:
            old = self._records.get(self._name, NO_DOCUMENT)
            new = old.followed_by(pause._asdict(), worker.store_time(), _KEEP.total_seconds())
            if not worker.view.write({(self._records.kind, self._name): new}):
                raise StoreBusyError("another worker changed the same pause")

        if worker.sync.is_cut_off or worker.now() < self._retry_at:
            raise StoreError("it is down")
        try:
            worker.sync.run(write)
        except StoreError as error:
            self._retry_at = worker.now() + _LENGTH * self._lag
            log.warning("Other workers may serve old pages from %r. %s", self._name, error)
            raise

    def _databases(self) -> list[Any]:
        # The store may be in the same file, which the caller's transaction has locked.
        databases = connections.all(initialized_only=True) if self._worker.store.blocking else []
        return [each for each in databases if each.vendor == "sqlite"]


class _Sessions(Generations):
    """The pause is a row among the sessions, so it can be written whenever a session can."""

    _KEY = "breaker"  # Django takes no key under eight characters from a cookie.

    def __init__(self, worker: Worker, engine: Any, alias: str) -> None:
        super().__init__(worker, lag=1.0)
        self._engine = engine
        self._alias = alias
        self._copy = (-inf, Pause())  # With when it was asked for.

    def _read(self) -> Pause | None:
        now = self._worker.now()
        if now - self._copy[0] >= self._lag:
            if event_loops.has_asyncio_loop():
                return None
            session = self._engine()
            row = session.model.objects.using(self._alias).filter(session_key=self._KEY).first()
            fields = session.decode(row.session_data) if row else Pause()._asdict()
            if fields:
                self._copy = (now, Pause(fields["heard"], fields["until"]))
            else:  # SECRET_KEY has changed, so nobody knows the generation.
                self._write(Pause(*[self._worker.store_time() + self._lag] * 2))
        return self._copy[1]

    def _write(self, pause: Pause) -> None:
        now, session = self._worker.now(), self._engine()
        row = {
            "session_data": session.encode(pause._asdict()),
            "expire_date": timezone.now() + _KEEP,
        }
        rows = session.model.objects.using(self._alias)
        if not rows.filter(session_key=self._KEY).update(**row):
            rows.bulk_create([session.model(session_key=self._KEY, **row)], ignore_conflicts=True)
        self._copy = (now, pause)

    def _databases(self) -> list[Any]:
        return [connections[self._alias]]


def generations_of(key: object, breaker: str, backend: Any) -> Generations | None:
    """Return None unless Django treats what the key holds as disposable."""
    if not isinstance(key, str):
        return None
    engine = _session_engine()
    is_page = key.startswith(_PAGE_PREFIXES)
    if not (is_page or (engine.cache_key_prefix and key.startswith(engine.cache_key_prefix))):
        return None
    worker = breakers._worker()
    known = Pauses.of(worker).known
    if is_page:
        return known.get(breaker) or known.setdefault(breaker, _Pages(worker, breaker))
    alias = router.db_for_write(engine.get_model_class())
    # Each tenant may have its own table of sessions, and then has its own keys in the cache.
    table = (engine, alias, str(backend.make_key("")))
    return known.get(table) or known.setdefault(table, _Sessions(worker, engine, alias))


def _session_engine() -> Any:
    """Return `cached_db`'s class or the project's subclass, which it may be too soon to import."""
    own = getattr(sys.modules.get(settings.SESSION_ENGINE), "SessionStore", object)
    return own if issubclass(own, cached_db.SessionStore) else cached_db.SessionStore
