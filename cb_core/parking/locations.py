"""Record where each service parks its calls, so that a page can say what it cannot see.

Services that share a store for their breakers may each keep parked calls somewhere else.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from cb_core.stores import json_fields
from cb_core.stores.base import PARKING, Page, Store, StoreBusyError
from cb_core.util.logs import log
from cb_core.util.process import ends_at_fork, uwsgi_will_fork

KEEP_SECONDS = 30 * 86400.0  # After a service last parked a call there.
_RENEW_SECONDS = 3600.0


class Location(NamedTuple):
    service: str
    store: str  # For people to read.
    key: str  # Equal for services that see each other's parked calls.

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Location":
        return cls._make(json_fields.text(fields, key) for key in cls._fields)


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
            with suppress(RuntimeError):  # The process is out of threads, or is shutting down.
                threading.Thread(target=self._check, name="breakerboard-park", daemon=True).start()

    @ends_at_fork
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
            data = json_fields.dump(own._asdict())
            self.store.write_pages([Page(PARKING, digest(own), data, now + KEEP_SECONDS)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. A call parked in a minute tries again.
            now += 60 - _RENEW_SECONDS
        self._published_at = now


def digest(value: object) -> str:
    from hashlib import sha256  # Most processes park nothing.

    return sha256(ascii(value).encode()).hexdigest()[:32]
