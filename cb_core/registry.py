"""Breakers for plain Python."""

import re
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from cb_core import values
from cb_core.clock import Clock, SystemClock
from cb_core.home import Home
from cb_core.options import Declaration, read_layer, read_layers
from cb_core.stores import Store, open_store
from cb_core.text import clean_note
from cb_core.worker import Worker

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


class Registry(Home):
    """Owns a set of breakers and their link to a store. Making one does no I/O."""

    def __init__(
        self,
        store: "str | Store | Redis | RedisCluster" = "memory://",
        *,
        service: str = "default",
        host: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        breakers: Mapping[str, Mapping[str, Any]] | None = None,
        park_store: "str | Store | Redis | RedisCluster | None" = None,
        clock: Clock | None = None,
        sync_interval: float | str = 0.5,
        max_store_wait: float | str = 0.25,
        max_breakers: int | str = 1000,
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
        }
        clock = clock or SystemClock()
        opened = open_store(store, clock)
        self._own = Worker(
            opened,
            opened if park_store is None else open_store(park_store, clock, "park_store"),
            clock,
            self._listeners,
            service=clean_note("service", service) or "default",
            host=clean_note("host", host or "") or socket.gethostname(),
            defaults=read_layer(defaults, "the defaults"),
            layers=read_layers(breakers),
            sync_interval=values.read("sync_interval", sync_interval, values.duration),
            max_store_wait=values.read(
                "max_store_wait", max_store_wait, partial(values.duration, zero=True)
            ),
            max_breakers=values.read("max_breakers", max_breakers, values.count),
        )

    def close(self) -> None:
        self._own.supervisor.close()
        if self._own.cells or self._own.sync.is_running:
            self._own.close()

    def _worker(self) -> Worker:
        return self._own

    def _is_fixed(self, worker: Worker) -> bool:
        return True

    def _declare(self, name: str, declaration: Declaration) -> None:
        self._own.declare(name, declaration)

    def _recipe(self) -> Callable[[], Home] | None:
        stores = (self._arguments["store"], self._arguments["park_store"] or "")
        # A pickle must not carry a store's password.
        by_url = all(
            isinstance(store, str) and not re.search(r"(?i)^\s*redis.*(@|pass)", store)
            for store in stores
        )
        return partial(Registry, **self._arguments) if by_url else None
