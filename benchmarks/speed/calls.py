"""The scenes in which the protected function does nothing, so that the breaker is all there is."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.speed.peers import Down, Peer, peers, trip
from benchmarks.speed.turns import FLOOR, OURS, Batch, Rounds, race
from cb_core.registry.base import BaseRegistry

ROUNDS, THREAD_ROUNDS, THREADS = 41, 21, 16
CALLS = 48_000  # In a round. Those who are several times slower make a tenth of them.
QUIET_ROUNDS, QUIET_SECONDS = 31, 1.2
_QUICK = (FLOOR, OURS, "circuitbreaker", "purgatory")


def work(amount: int) -> int:
    return amount


async def work_async(amount: int) -> int:
    return amount


def _repeat(fn: Callable[[int], int], calls: int) -> None:
    for amount in range(calls):
        fn(amount)


def decorator(peer: Peer) -> Batch:
    return partial(_repeat, peer.decorate(work))


def threads(peer: Peer) -> Batch:
    def batch(calls: int) -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(one, [calls // THREADS] * THREADS))

    one = decorator(peer)
    return batch


def block(peer: Peer) -> Batch:
    def reusing(calls: int) -> None:
        for amount in range(calls):
            with guard:
                work(amount)

    def anew(calls: int) -> None:
        for amount in range(calls):
            with make():
                work(amount)

    guard, make = peer.block(), peer.block
    return reusing if peer.block_is_reusable else anew


def coroutine(peer: Peer) -> Batch | None:
    async def batch(calls: int) -> None:
        for amount in range(calls):
            await fn(amount)

    fn: Any = peer.decorate_async and peer.decorate_async(work_async)
    return (lambda calls: asyncio.run(batch(calls))) if fn else None


def refused(peer: Peer) -> Batch | None:
    def batch(calls: int) -> None:
        for amount in range(calls):
            try:
                fn(amount)
            except Exception:
                continue
            raise AssertionError("an open breaker let a call through")

    def refuse(amount: int) -> None:
        raise LookupError

    trip(peer)
    fn = peer.decorate(refuse if peer.is_floor else work)
    return batch


def failing(peer: Peer) -> Batch:
    """A tenth of the calls fail, which opens no contender's circuit."""

    def batch(calls: int) -> None:
        for amount in range(calls):
            try:
                fn(amount)
            except Down:
                continue

    def flaky(amount: int) -> None:
        if amount % 10 == 9:
            raise Down("the dependency did not answer")

    fn = peer.decorate(flaky)
    return batch


def quiet(breakers: BaseRegistry) -> Rounds:
    """Each contender makes one call every 1.2 s, so it finds the processor's caches cold."""
    chosen = {key: peer for key, peer in peers(breakers, "quiet").items() if key in _QUICK}
    batches = {key: decorator(peer) for key, peer in chosen.items()}
    for batch in batches.values():
        batch(10)  # A process's first calls wait for the store.
    times: Rounds = {key: [] for key in batches}
    for _ in range(QUIET_ROUNDS):
        for key, batch in batches.items():
            time.sleep(QUIET_SECONDS / len(batches))
            began = time.perf_counter_ns()
            batch(1)
            times[key].append(time.perf_counter_ns() - began)
    return times


def run(breakers: BaseRegistry, scene: Callable[[Peer], Batch | None]) -> Rounds:
    name, scale = scene.__name__, 8 if scene is threads else 1
    batches = {key: batch for key, peer in peers(breakers, name).items() if (batch := scene(peer))}
    before = _counted(breakers, name)
    rounds = THREAD_ROUNDS if scene is threads else ROUNDS
    times = race(batches, rounds, lambda key: scale * CALLS // (1 if key in _QUICK else 10))
    if (counted := _counted(breakers, name) - before) != (rounds + 1) * scale * CALLS:
        raise AssertionError(f"{name}: the breaker counted {counted} calls")
    return times


def _counted(breakers: BaseRegistry, name: str) -> int:
    status = breakers.get(name).status()
    return status.calls + status.rejections
