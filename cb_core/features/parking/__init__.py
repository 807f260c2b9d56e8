"""Parking: store the calls that could not be made, to be replayed later."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from cb_core.errors import StoreError
from cb_core.features.parking.queue import ParkQueue
from cb_core.fleet import codec
from cb_core.fleet.sync import Stage, Sync
from cb_core.stores.base import PARKING, REPLAYERS, Page, Store, StoreBusyError
from cb_core.util.logs import log
from cb_core.util.process import Locked, Thread, uwsgi_will_fork
from cb_core.worker.wiring import Feature, Worker

# Stores the calls that could not be made, to be replayed later.

# The `park` fallback and its options, the receipt that it returns, and `idempotency_key`.


# Tell the other workers where calls are parked, and whether a replayer attends to them.

# Record where each service parks its calls, so that a page can say what it cannot see.
# Services that share a store for their breakers may each keep parked calls somewhere else.

KEEP_SECONDS = 30 * 86400.0  # After a service last parked a call there.
_RENEW_SECONDS = 3600.0


class Location(NamedTuple):
    service: str
    store: str  # For people to read.
    key: str  # Equal for services that see each other's parked calls.

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Location":
        return cls._make(codec.text(fields, key) for key in cls._fields)


@dataclass(eq=False, repr=False)
class Locations:
    store: Store
    park_store: Store
    service: str
    now: Callable[[], float]  # By the store's clock.
    last_parked: Callable[[], float]  # When this process last parked a call, by that clock.

    def __post_init__(self) -> None:
        self._published_at = -inf
        self._needs_check = self._has_checked = False

    @property
    def own(self) -> Location:
        identity = self.park_store.identity
        if not self.park_store.shared:
            identity += self.service
        elif identity == self.store.identity:
            identity = ""  # Each service may reach the shared store by another address.
        return Location(self.service, str(self.park_store), digest(identity))

    def expect_calls(self) -> None:
        """Have the park store checked once, unless it is sure to keep calls or has no server."""
        self._needs_check = self.park_store.blocking and not self.park_store.durable

    def start_check(self) -> None:
        """Tell of a park store that refuses calls before an outage does. Nothing waits for it."""
        if self._needs_check and not (self._has_checked or uwsgi_will_fork()):
            self._has_checked = True
            Thread("park", self._check).start()

    def _check(self) -> None:
        with suppress(Exception):  # It is down, and is asked again with each call that is parked.
            if refusal := self.park_store.parking_refusal():
                log.error("No call can be parked in %s: %s.", self.park_store, refusal)

    def publish(self) -> None:
        """Run on the sync thread. A process that parks nothing writes nothing."""
        if self.last_parked() <= self._published_at + _RENEW_SECONDS:
            return
        own, now = self.own, self.now()
        try:
            data = codec.dump(own._asdict())
            self.store.write_pages([Page(PARKING, digest(own), data, now + KEEP_SECONDS)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. A call parked in a minute tries again.
            now += 60 - _RENEW_SECONDS
        self._published_at = now


def digest(value: object) -> str:
    from hashlib import sha256  # Most processes park nothing.

    return sha256(ascii(value).encode()).hexdigest()[:32]


# Replayers record that they run, so that a process that parks a call can warn when none does.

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


class Parking(Feature):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        config, now = worker.config, worker.store_time
        self.queue = ParkQueue(
            config.park_store, now, worker.locked, config.sync_interval, config.max_store_wait or 0
        )
        self.locations = Locations(
            config.store, config.park_store, config.service, now, lambda: self.queue.last_parked
        )
        self.replayers = Replayers(self.locations, worker.sync, worker.locked, worker.alert)
        self.queue.on_parked = self.replayers.note_parked

    def run(self, stage: Stage) -> None:
        self.locations.publish()
        self.replayers.publish_and_check()
        if stage is Stage.ROUTINE:
            self.locations.start_check()

    def inherit(self, old: "Parking") -> None:
        self.queue.around_replay = old.queue.around_replay

    def close(self, *, flushes: bool) -> None:
        if flushes:
            self.replayers.finish()
        self.queue.close()
        if flushes and self.queue.origin is not self.worker.store:
            self.queue.origin.close()


FEATURE = Parking
