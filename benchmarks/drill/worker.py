"""What runs inside each worker's process."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import BufferingHandler
from threading import Barrier

from benchmarks.drill.contenders import Contender, Guard
from benchmarks.stores import Address

_guards: list[Guard] = []
_log = BufferingHandler(100_000)


def start(contender: Contender, address: Address, cool_down: float) -> None:
    logging.basicConfig(level=logging.INFO, handlers=[_log])
    _guards.append(contender(address, cool_down))


def log() -> list[str]:
    return [record.getMessage() for record in _log.buffer]


def reaches(dependency: Callable[[], None]) -> bool:
    """Make one call, and tell whether the breaker let it through."""
    reached = False

    def watched() -> None:
        nonlocal reached
        reached = True
        dependency()

    with suppress(Exception):  # Each contender has its own rejection.
        _guards[0](watched)
    return reached


def call(*, fails: bool = False, seconds: float = 0.0) -> bool:
    def dependency() -> None:
        if seconds:
            time.sleep(seconds)
        if fails:
            raise ConnectionError("the dependency is down")

    return reaches(dependency)


def burst(calls: int, *, fails: bool = False) -> int:
    return sum(call(fails=fails) for _ in range(calls))


def stampede(threads: int, seconds: float) -> int:
    """Call from all the threads at once, and return how many reached the dependency."""
    together = Barrier(threads)

    def run(_: int) -> bool:
        together.wait()
        return call(fails=True, seconds=seconds)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(run, range(threads)))


def time_in_calls(calls: int, gap: float) -> float:
    total = 0.0
    for _ in range(calls):
        started = time.perf_counter()
        if not call():
            raise RuntimeError("A healthy call did not reach the dependency.")
        total += time.perf_counter() - started
        time.sleep(gap)
    return total
