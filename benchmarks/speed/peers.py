"""Each breaker in its own idiom, with its own defaults but for a long cool-down."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import circuitbreaker
import interlock
import nopanic
import purgatory
import pybreaker

from benchmarks.speed.turns import FLOOR, OURS
from cb_core.registry.base import BaseRegistry

HOUR = 3600


class Peer(NamedTuple):
    decorate: Any
    block: Callable[[], Any]  # Gives what follows `with`.
    block_is_reusable: bool
    decorate_async: Any = None

    @property
    def is_floor(self) -> bool:
        return self.decorate is _bare


def _bare(fn: Any) -> Any:
    async def wrapper_async(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return wrapper_async if asyncio.iscoroutinefunction(fn) else wrapper


def peers(breakers: BaseRegistry, name: str) -> dict[str, Peer]:
    """Return new, closed breakers."""
    simple = circuitbreaker.CircuitBreaker(recovery_timeout=HOUR)
    oldest = pybreaker.CircuitBreaker(reset_timeout=HOUR)
    factory = purgatory.SyncCircuitBreakerFactory(default_ttl=HOUR)
    factory_async = purgatory.AsyncCircuitBreakerFactory(default_ttl=HOUR)
    config = interlock.Config(wait_duration_in_open=HOUR)
    interlocked = interlock.CircuitBreaker(name=name, config=config)
    calm = nopanic.CircuitBreaker(reset_timeout=HOUR)
    ours = breakers.protect(name, window="1h", reset_timeout=HOUR)
    return {
        FLOOR: Peer(_bare, nullcontext, True, _bare),
        "circuitbreaker": Peer(simple, lambda: simple, True, simple),
        "pybreaker": Peer(oldest, oldest.calling, False),  # Its async form needs Tornado.
        "purgatory": Peer(
            factory(name), lambda: factory.get_breaker(name), True, factory_async(name)
        ),
        "interlock-cb": Peer(interlocked, lambda: interlocked, True, interlocked),
        "nopanic": Peer(calm, calm.guard, False, calm),
        OURS: Peer(ours, lambda: breakers.get(name), True, ours),
    }


class Down(Exception):
    pass


def trip(peer: Peer) -> None:
    @peer.decorate  # type: ignore[untyped-decorator]
    def broken() -> None:
        raise Down

    for _ in range(200):
        with suppress(Exception):
            broken()
