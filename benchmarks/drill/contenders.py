"""Each contender, set to open at five failures and to probe with one call."""

from collections.abc import Callable
from typing import Any

import circuitbreaker
import interlock
import pybreaker
import redis
from interlock.integrations.redis import RedisStorage

from benchmarks.stores import Address, connect
from cb_core import Registry

THRESHOLD = 5

Guard = Callable[[Callable[[], None]], object]  # Runs a function through the breaker.
Contender = Callable[[Address, float], Guard]  # Takes the store and the cool-down.


def ours(address: Address, cool_down: float, **arguments: Any) -> Guard:
    breakers = Registry(connect(address), **arguments)
    return breakers.get("drill", failure_threshold=THRESHOLD, reset_timeout=cool_down).call


def per_process(address: Address, cool_down: float) -> Guard:
    protect = circuitbreaker.circuit(failure_threshold=THRESHOLD, recovery_timeout=cool_down)
    guard: Guard = protect(lambda fn: fn())
    return guard


def pybreaker_on_redis(address: Address, cool_down: float) -> Guard:
    storage = pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, _client(address))
    return pybreaker.CircuitBreaker(THRESHOLD, cool_down, state_storage=storage).call


def interlock_on_redis(address: Address, cool_down: float) -> Guard:
    config = interlock.Config(
        failure_rate_threshold=1.0,
        minimum_number_of_calls=THRESHOLD,
        window_size=THRESHOLD,
        permitted_calls_in_half_open=1,
        max_concurrent_probes=1,
        wait_duration_in_open=cool_down,
    )
    storage = RedisStorage(_client(address))
    return interlock.CircuitBreaker(name="drill", config=config, storage=storage).call


def _client(address: Address) -> redis.Redis:
    return redis.Redis.from_url(str(address))
