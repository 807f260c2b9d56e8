"""Breakers for plain Python."""

import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from cb_core import features
from cb_core.calls.admission import CallSite
from cb_core.calls.options import CallOptions
from cb_core.circuit.declaration import Declaration, read_entries, read_entry
from cb_core.errors import ConfigError
from cb_core.features.exposure.jobs import watch_tasks
from cb_core.features.parking import Parking
from cb_core.registry.base import BaseRegistry, all_base_registries, configuring
from cb_core.stores import Store, open_store
from cb_core.stores.base import DatabaseUrlObject, Record
from cb_core.util import values
from cb_core.util.clock import Clock, SystemClock
from cb_core.util.text import clean_note
from cb_core.util.unwatched import unwatched
from cb_core.worker.wiring import Config, Worker

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

    from cb_core.features.incidents.receivers import Receivers


# While a test has put one here, registries in memory that have no clock of their own get the last.
stand_in_clocks: list[Clock] = []


_MAY_HAVE_PASSWORD = r"(?is)(?!\s*sqlite:).*(@|pass|secret|key=)"


class UncheckedUrls(NamedTuple):
    """For a registry that a call makes: it must not wait for Apprise, or fail for a wrong URL."""

    urls: object


class Registry(BaseRegistry):
    """Owns a set of breakers and their link to a store. Making one does no I/O."""

    # For users' tests. Of several apps, a call outside any context means the most recent.
    _recency = inf
    _was_closed = False
    _park_store_line = 'park_store="{}"'  # How the user sets it. A framework has its own way.

    def __init__(
        self,
        store: "str | Store | Redis | RedisCluster | DatabaseUrlObject" = "memory://",
        *,
        service: str = "default",
        host: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        breakers: Mapping[str, Mapping[str, Any]] | None = None,
        park_store: "str | Store | Redis | RedisCluster | DatabaseUrlObject | None" = None,
        clock: Clock | None = None,
        sync_interval: float | str = 0.5,
        max_store_wait: float | str | None = None,
        max_breakers: int | str = 1000,
        notify: Sequence[str] | str | None = None,
        dashboard_url: str | None = None,
        allow_injection: bool | str = False,
        error_text: bool | str = False,
        max_queue_time: float | str | None = None,
    ) -> None:
        super().__init__()
        self._arguments: dict[str, Any] = {
            "store": store,
            "service": service,
            "host": host,
            "defaults": defaults,
            "breakers": breakers,
            "park_store": park_store,
            "clock": clock,
            "sync_interval": sync_interval,
            "max_store_wait": max_store_wait,
            "max_breakers": max_breakers,
            "allow_injection": allow_injection,
            "error_text": error_text,
            "max_queue_time": max_queue_time,
        }
        # Not among the arguments, which a pickle carries: the URLs are secrets.
        self._receivers = _read_receivers(notify, dashboard_url)
        self._own = self._new_worker(store, park_store)
        self._own.table.overrides.append(self._overrides)
        self._names_in_code: set[str] = set()

    def close(self) -> None:
        self._was_closed = True
        self._own.close(flushes=bool(self._own.states) or self._own.sync.is_running)

    @property
    def _is_private(self) -> bool:
        """Tell whether its store is in memory and of its own making."""
        return not self._own.store.blocking and isinstance(self._arguments["store"], str)

    def _new_worker(self, wanted: object, parking: object) -> Worker:
        given = self._arguments
        clock = given["clock"] or SystemClock()
        store = open_store(wanted, clock)
        if stand_in_clocks and isinstance(wanted, str) and not (given["clock"] or store.blocking):
            clock = stand_in_clocks[-1]
            store = open_store(wanted, clock)
        config = Config(
            store,
            store
            if parking is None or parking == wanted
            else open_store(parking, clock, "park_store"),
            clock,
            service=clean_note("service", given["service"]) or "default",
            host=clean_note("host", given["host"] or "") or socket.gethostname(),
            defaults=read_entry(given["defaults"], "the defaults"),
            entries=read_entries(given["breakers"]),
            sync_interval=values.read("sync_interval", given["sync_interval"], values.duration),
            max_store_wait=values.read("max_store_wait", given["max_store_wait"], _wait),
            max_breakers=values.read("max_breakers", given["max_breakers"], values.count),
            max_queue_time=values.read(
                "max_queue_time", given["max_queue_time"], values.duration_or_off
            ),
            receivers=self._receivers,
            allows_injection=values.read("allow_injection", given["allow_injection"], values.flag),
            error_text=values.read("error_text", given["error_text"], values.flag),
        )
        watch_tasks()
        return Worker(config, self._listeners, features.worker_parts())

    def _renew(self, switches: Sequence[Record] = ()) -> None:
        """Begin again as a new process would, with the same code, and `switches` in the store."""
        old, given = self._own, self._arguments
        # Only a store in memory is made again. A file's path may be relative to another folder now.
        new = self._new_worker(
            old.store if old.store.blocking else given["store"],
            old.config.park_store if old.config.park_store.blocking else given["park_store"],
        )
        if switches:
            new.store.write(switches, [])
        old.retire()
        with configuring():
            new.inherit(old)
            self._own = new
            for registry in all_base_registries():
                registry._forget_fast_paths()

    def _worker(self) -> Worker:
        return self._own

    def _is_fixed(self, worker: Worker) -> bool:
        return worker is self._own

    def _site(self, name: str, options: CallOptions, declaration: Declaration) -> CallSite:
        if options.park:
            self._prepare_to_park(name)
        return super()._site(name, options, declaration)

    def _prepare_to_park(self, name: str) -> None:
        """Raise `ConfigError` if calls would be parked, by default, where they can be lost."""
        store = self._own.store
        if self._arguments["park_store"] is None and not store.durable:
            line = self._park_store_line.format("sqlite:////var/lib/myapp/parked.db")
            raise ConfigError(
                f"Breaker {name!r} parks calls, but {store} could lose them in a restart or a "
                f"deploy. Say where to keep them, as in {line}. To accept this store, or to "
                f"replay calls that it already holds, set it to {store.url_for_messages}."
            )
        Parking.of(self._own).expects_calls = True

    def _declare(self, name: str, declaration: Declaration) -> None:
        self._own.table.declare(name, declaration)
        self._names_in_code.add(name)

    def _recipe(self) -> Callable[[], BaseRegistry] | None:
        stores = (self._arguments["store"], self._arguments["park_store"] or "")
        # A pickle must not carry a store's password.
        by_url = all(
            isinstance(store, str) and not re.match(_MAY_HAVE_PASSWORD, store) for store in stores
        )
        return partial(Registry, **self._arguments) if by_url else None


def _wait(given: object) -> float | None:
    return None if given is None else values.duration(given, zero=True)


def _read_receivers(notify: object, dashboard_url: object) -> "Receivers | None":
    address = "" if dashboard_url is None else str(dashboard_url).strip()
    if address and not re.fullmatch(r"(?i)https?://[^\s/?#@<>]+(/[^\s?#<>]*)?", address):
        raise ConfigError(
            "Invalid dashboard_url: expected the address of the dashboard's overview, with no "
            "password or query, such as https://shop.example/admin/cb_django/circuitbreaker/."
        )
    urls = notify.urls if isinstance(notify, UncheckedUrls) else notify
    if not urls:
        return None
    from cb_core.features.incidents.receivers import read_receivers

    receivers = read_receivers(urls, address and address.rstrip("/") + "/", _unprotected)
    for receiver in receivers.all if receivers and urls is notify else ():
        # Apprise imports requests, whose HTTPS breaks if gevent patches the process afterwards.
        receiver.check(loads_apprise="requests" in sys.modules)
    return receivers


@contextmanager
def _unprotected() -> Iterator[None]:
    """Let this context's requests pass OUTGOING, so that no breaker refuses a notification."""
    from cb_core.outgoing.request import sending  # It imports ssl, which setting up must not.

    token = sending.set(True)
    try:
        with unwatched():
            yield
    finally:
        sending.reset(token)


def all_registries() -> list[Registry]:
    return [
        registry
        for registry in all_base_registries()
        if isinstance(registry, Registry) and hasattr(registry, "_own")
    ]
