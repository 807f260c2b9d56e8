"""Record where each service parks its calls, so that a page can say what it cannot see.

Services that share a store for their breakers may each keep parked calls somewhere else.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from cb_core.stores import json_fields
from cb_core.stores.base import PARKING, Page, Store, StoreBusyError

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

    @property
    def own(self) -> Location:
        identity = self.park_store.identity
        if not self.park_store.shared:
            identity += self.service
        elif identity == self.store.identity:
            identity = ""  # Each service may reach the shared store by another address.
        return Location(self.service, str(self.park_store), _digest(identity))

    def publish(self) -> None:
        """Run on the sync thread. A process that parks nothing writes nothing."""
        if self.last_parked() <= self._published_at + _RENEW_SECONDS:
            return
        own, now = self.own, self.now()
        try:
            data = json_fields.dump(own._asdict())
            self.store.write_pages([Page(PARKING, _digest(own), data, now + KEEP_SECONDS)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. A call parked in a minute tries again.
            now += 60 - _RENEW_SECONDS
        self._published_at = now


def _digest(value: object) -> str:
    from hashlib import sha256  # Most processes park nothing.

    return sha256(ascii(value).encode()).hexdigest()[:32]
