"""Replayers record that they run, so that a process that parks a call can warn when none does."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf

from cb_core.errors import StoreError
from cb_core.fleet.sync import Sync
from cb_core.parking.locations import Locations, digest
from cb_core.stores.base import REPLAYERS, Page, StoreBusyError
from cb_core.util.logs import log
from cb_core.util.process import Locked

# Seconds.
SEEN_FOR = 600.0  # A replayer counts as running for this long, so one from cron does too.
WARN_EVERY = 3600.0
_RENEW_EVERY = 60.0
_CHECK_EVERY = 60.0


@dataclass(eq=False, repr=False)
class Replayers:
    """The breakers' store has a page for each backlog with a replayer, which soon expires."""

    locations: Locations
    sync: Sync
    locked: Locked
    alert: Callable[[str, str], None]  # It takes a breaker's name and the warning.

    def __post_init__(self) -> None:
        self._store, self._now = self.locations.store, self.locations.now
        self._running: list[Collection[str]] = []  # The breakers of each replay in progress.
        self._to_renew: set[str] = set()
        self._to_check: set[str] = set()
        self._renewed_at: dict[str, float] = {}
        self._next_check: dict[str, float] = {}
        self._retry_at = -inf

    @property
    def warning(self) -> str:
        text = (
            f"no replayer has been seen in the last {SEEN_FOR / 60:g} minutes. Nothing delivers "
            'them until you run the command "replay --watch".'
        )
        if self._store.shared:
            return text
        return f"{text} With {self._store}, this process cannot see a replayer in another process."

    # On callers' threads.

    @contextmanager
    def running(self, names: Collection[str]) -> Iterator[None]:
        """Count as the replayer of these breakers."""
        with self.locked():
            self._running.append(names)
            self._to_renew.update(due := self._due_for_renewal(names))
        if due:
            self.sync.hurry()
        try:
            yield
        finally:
            with self.locked():
                self._running.remove(names)

    def note_parked(self, name: str) -> None:
        with self.locked():
            if name in self._to_check or self._now() < self._next_check.get(name, -inf):
                return
            self._to_check.add(name)
        self.sync.hurry()

    def finish(self) -> None:
        """Make the checks that are due, while there is still time to send their alerts."""
        if self._to_check:
            with suppress(StoreError):
                self.sync.run(self.publish_and_check, briefly=True)

    # In the sync's rounds.

    def publish_and_check(self) -> None:
        with self.locked():
            renewing = self._to_renew.union(*map(self._due_for_renewal, self._running))
            checking = self._to_check.copy()
        if self._now() < self._retry_at:
            return
        try:
            if renewing:
                self._renew(renewing)
            if checking:
                self._check(checking)
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it, so the rest of the round goes on.
            self._retry_at = self._now() + _CHECK_EVERY

    def missing(self, names: Collection[str]) -> list[str]:
        """Return those of the breakers that have no replayer."""
        pages = self._store.pages([REPLAYERS], list(map(self._page_name, names)))
        seen = {page.name for page in pages if page.expires > self._now()}
        return [name for name in names if self._page_name(name) not in seen]

    def _renew(self, names: set[str]) -> None:
        now = self._now()
        self._store.write_pages(
            [Page(REPLAYERS, self._page_name(name), "{}", now + SEEN_FOR) for name in names]
        )
        with self.locked():
            self._renewed_at.update(dict.fromkeys(names, now))
            self._to_renew -= names

    def _check(self, names: set[str]) -> None:
        missing = self.missing(names)
        for name in missing:
            text = f"Breaker {name!r} has parked calls, and {self.warning}"
            log.warning("%s", text)
            self.alert(name, text)
        with self.locked():
            for name in names:
                pause = WARN_EVERY if name in missing else _CHECK_EVERY
                self._next_check[name] = self._now() + pause
            self._to_check -= names

    def _due_for_renewal(self, names: Collection[str]) -> list[str]:
        since = self._now() - _RENEW_EVERY
        return [name for name in names if self._renewed_at.get(name, -inf) <= since]

    def _page_name(self, name: str) -> str:
        """A replayer of another park store cannot deliver these calls."""
        return digest((self.locations.own.key, name))
