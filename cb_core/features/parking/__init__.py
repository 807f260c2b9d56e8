"""Parking: store the calls that could not be made, to be replayed later.

Every program loads this module, which has the `park` fallback and a worker's housekeeping. The rest
of the folder is imported only by a program that parks, replays or looks at parked calls.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from math import inf
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, cast

from cb_core.calls.options import Parks
from cb_core.errors import ConfigError, StoreError
from cb_core.fleet import codec
from cb_core.fleet.sync import Stage
from cb_core.stores.base import PARKING, REPLAYERS, Page, StoreBusyError
from cb_core.util import values
from cb_core.util.logs import log
from cb_core.util.text import clean_note
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:
    from cb_core.circuit.keywords import Count, Duration
    from cb_core.features.parking.queue import ParkQueue

current_id: ContextVar[str] = ContextVar("breakerboard_call_id")
current_key: ContextVar[str] = ContextVar("breakerboard_order_key", default="")  # In a replay.
_LARGEST = 8 * 1024 * 1024  # Half of the packet that MariaDB takes by default.


class Default(Enum):
    FIRST_ARGUMENT = "the first argument"


def _order_by(given: object) -> object:
    if values.is_off(given):
        return None
    if not callable(given) or inspect.iscoroutinefunction(given):
        raise ValueError(
            "expected a plain function of the call's arguments, such as "
            "lambda text, customer: customer, or None for no order"
        )
    return given


_READERS: dict[str, Callable[[object], Any]] = {
    "max_attempts": values.count,
    "max_backlog": values.count,
    "max_bytes": partial(values.count, most=_LARGEST),
    "lease": values.duration,
    "max_age": values.duration_or_off,
    "order_by": _order_by,
}


@dataclass(frozen=True, slots=True)
class Parked:
    """The receipt for a stored call."""

    id: str
    name: str  # The breaker's.

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "The call was parked, so it has neither succeeded nor failed yet. "
            "Test for that first, with isinstance(result, Parked)."
        )


@dataclass(frozen=True, slots=True)
class Park(Parks[Parked]):
    """The fallback that stores a call for later. Call it to change its options."""

    name: str = ""  # The function's, in the store. By default, its module and qualified name.
    max_attempts: int = 10
    max_backlog: int = 100_000
    max_bytes: int = 256 * 1024
    lease: float = 60.0
    max_age: float | None = 7 * 86400.0
    order_by: Callable[..., object] | Default | None = Default.FIRST_ARGUMENT

    def _with_options(self, *misplaced: object, **options: Any) -> "Park":
        if misplaced:
            raise ConfigError(
                "park takes options by name, as in fallback=park(max_attempts=3). "
                "It cannot be called from another fallback, or be a decorator."
            )
        named = values.known_keys(options, ["name", *_READERS], "option")
        name = clean_note("name", named.pop("name", self.name))
        read: dict[str, Any] = {k: values.read(k, v, _READERS[k]) for k, v in named.items()}
        return replace(self, name=name, **read)

    if TYPE_CHECKING:

        def __call__(
            self,
            *,
            name: str = ...,
            max_attempts: Count = ...,
            max_backlog: Count = ...,
            max_bytes: Count = ...,
            lease: Duration = ...,
            max_age: Duration | None = ...,
            order_by: Callable[..., object] | Literal["off"] | None = ...,
        ) -> "Park": ...

    else:
        __call__ = _with_options


park = Park()


def idempotency_key() -> str:
    """Return the running call's id, which is the same in its first attempt and in every replay."""
    try:
        return current_id.get()
    except LookupError:
        raise ConfigError(
            "idempotency_key() works only inside a function that is protected with park."
        ) from None


_MINUTE, _HOUR = 60.0, 3600.0
_LOCATION_KEPT = 30 * 86400.0  # After a service last parked a call there.
_REPLAYER_KEPT = 600.0  # A replayer counts as running for this long, so one from cron does too.


def digest(text: str) -> str:
    from hashlib import sha256  # Most processes park nothing.

    return sha256(text.encode()).hexdigest()[:32]


class Location(NamedTuple):
    """Where a service parks its calls. Services that share their breakers may each have one."""

    service: str = ""
    store: str = ""  # For people to read.
    key: str = ""  # Equal for services that see each other's parked calls.

    @classmethod
    def read(cls, fields: codec.Fields) -> "Location":
        return codec.read(cls, fields)


class Locations:
    """Tells the fleet this service's location, so that a page can say what it cannot see."""

    def __init__(self, worker: Worker) -> None:
        self._config, self._now = worker.config, worker.store_time
        self.last_parked = self._published_at = -inf

    @property
    def own(self) -> Location:
        park_store, service = self._config.park_store, self._config.service
        identity = park_store.identity
        if not park_store.shared:
            identity += service
        elif identity == self._config.store.identity:
            identity = ""  # Each service may reach the shared store by another address.
        return Location(service, str(park_store), digest(ascii(identity)))

    def publish(self) -> None:
        """A process that parks nothing writes nothing."""
        if self.last_parked > self._published_at + _HOUR:
            own, now = self.own, self._now()
            data = codec.dump(codec.write(own))
            page = Page(PARKING, digest(ascii(own)), data, now + _LOCATION_KEPT)
            self._config.store.write_pages([page])
            self._published_at = now


class Replayers:
    """Warns of parked calls that nobody replays.

    The breakers' store has a page for each backlog with a replayer, which soon expires.
    """

    def __init__(self, worker: Worker, locations: Locations) -> None:
        self._worker, self._locations = worker, locations
        self._store, self._now, self._locked = worker.store, worker.store_time, worker.locked
        self._running: list[Collection[str]] = []  # The breakers of each replay in progress.
        self._to_renew: set[str] = set()
        self.to_check: set[str] = set()
        self._next_renewal: dict[str, float] = {}
        self._next_check: dict[str, float] = {}

    @property
    def warning(self) -> str:
        text = (
            f"no replayer has been seen in the last {_REPLAYER_KEPT / _MINUTE:g} minutes. Nothing "
            'delivers them until you run the command "replay --watch".'
        )
        if self._store.shared:
            return text
        return f"{text} With {self._store}, this process cannot see a replayer in another process."

    @contextmanager
    def running(self, names: Collection[str]) -> Iterator[None]:
        """Count as the replayer of these breakers."""
        with self._locked():
            self._running.append(names)
            self._to_renew |= (due := self._due(names, self._next_renewal))
        if due:
            self._worker.sync.hurry()
        try:
            yield
        finally:
            with self._locked():
                self._running.remove(names)

    def note_parked(self, name: str) -> None:
        with self._locked():
            self.to_check |= (due := self._due([name], self._next_check) - self.to_check)
        if due:
            self._worker.sync.hurry()

    # In the sync's rounds.

    def renew(self) -> None:
        with self._locked():
            names = self._to_renew.union(*(self._due(r, self._next_renewal) for r in self._running))
        if names:
            now = self._now()
            pages = [Page(REPLAYERS, self._page_name(n), "{}", now + _REPLAYER_KEPT) for n in names]
            self._store.write_pages(pages)
            with self._locked():
                self._next_renewal |= dict.fromkeys(names, now + _MINUTE)
                self._to_renew -= names

    def check(self) -> None:
        with self._locked():
            names = self.to_check.copy()
        missing = self.missing(names) if names else []
        for name in names:
            with self._locked():
                self._next_check[name] = self._now() + (_HOUR if name in missing else _MINUTE)
                self.to_check.discard(name)
        for name in missing:
            text = f"Breaker {name!r} has parked calls, and {self.warning}"
            log.warning("%s", text)
            self._worker.alert(name, text)

    def missing(self, names: Collection[str]) -> list[str]:
        """Return those of the breakers that have no replayer."""
        pages = self._store.pages([REPLAYERS], list(map(self._page_name, names)))
        seen = {page.name for page in pages if page.expires > self._now()}
        return [name for name in names if self._page_name(name) not in seen]

    def _due(self, names: Collection[str], next_times: dict[str, float]) -> set[str]:
        return {name for name in names if next_times.get(name, -inf) <= self._now()}

    def _page_name(self, name: str) -> str:
        """A replayer of another park store cannot deliver these calls."""
        return digest(ascii((self._locations.own.key, name)))


class Parking(Feature):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.locations = Locations(worker)
        self.replayers = Replayers(worker, self.locations)
        # Entered around each replayed call. Flask puts its app context here, for example.
        self.around_replay: Callable[[], AbstractContextManager[object]] = nullcontext
        self.expects_calls = False  # A function with `park` has been declared.
        self._has_checked_store = False
        self._retry_at = -inf

    @cached_property
    def queue(self) -> "ParkQueue":
        from cb_core.features.parking.queue import ParkQueue  # Most workers never need it.

        # Of two threads that race here, setdefault gives both the same queue.
        return cast(ParkQueue, vars(self).setdefault("queue", ParkQueue(self.worker)))

    def note_parked(self, name: str) -> None:
        self.locations.last_parked = self.worker.store_time()
        self.replayers.note_parked(name)

    def run(self, stage: Stage) -> None:
        if stage is Stage.ROUTINE and self.expects_calls and not self._has_checked_store:
            self._has_checked_store = self.queue.start_checking_store()
        if self.worker.store_time() < self._retry_at:
            return
        try:
            self.replayers.renew()
            self.replayers.check()
            self.locations.publish()
        except StoreBusyError:
            raise
        except Exception:  # No call depends on these, so the rest of the round goes on.
            self._retry_at = self.worker.store_time() + _MINUTE

    def inherit(self, old: "Parking") -> None:
        self.around_replay = old.around_replay

    def close(self, *, flushes: bool) -> None:
        if flushes and self.replayers.to_check:  # While there is still time to send the alerts.
            with suppress(StoreError):
                self.worker.sync.run(self.replayers.check, briefly=True)
        if "queue" in vars(self):
            self.queue.close()
        if flushes and self.worker.config.park_store is not self.worker.store:
            self.worker.config.park_store.close()


FEATURE = Parking
