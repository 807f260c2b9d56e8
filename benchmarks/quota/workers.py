"""What runs in each worker's process."""

import logging
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import urllib3

from cb_core import RateLimitedError, Registry

Sent = tuple[float, int]  # When a call was made, and its status.


def arrivals(rate: float, begins: float, seconds: float, call: Callable[[], object]) -> None:
    """Make calls at random times, whether or not earlier ones have ended."""
    chance, at = random.Random(os.getpid()), begins

    def unless_refused() -> None:
        with suppress(RateLimitedError):
            call()

    with ThreadPoolExecutor(8) as threads:
        while (at := at + chance.expovariate(rate)) < begins + seconds:
            time.sleep(max(0, at - time.time()))
            threads.submit(unless_refused)


def send(
    store: str, name: str, limit: str, rate: float, begins: float, seconds: float, url: str = ""
) -> list[Sent]:
    """Without a URL, a call only notes its time."""
    logging.disable(logging.WARNING)
    sent: list[Sent] = []
    pool = urllib3.PoolManager(maxsize=8, retries=False)
    with closing(Registry(store)) as breakers:

        @breakers.protect(name, rate_limit=limit)
        def call() -> object:
            at, response = time.time(), pool.request("GET", url) if url else None
            sent.append((at, response.status if response else 200))
            return response

        arrivals(rate, begins, seconds, call)
    return sent


def run_jobs(store: str, limit: str, jobs: int) -> int:
    """Fork a process for each call, as RQ does, and return how many were let through."""
    call: Callable[[], None] = Registry(store).protect("jobs", rate_limit=limit)(lambda: None)
    passed = 0
    for _ in range(jobs):
        if not (child := os.fork()):
            try:
                call()
            except RateLimitedError:
                os._exit(1)
            os._exit(0)
        passed += os.waitpid(child, 0)[1] == 0
    return passed


def time_calls(
    store: str, is_ours: bool, rate: float, begins: float, seconds: float
) -> list[float]:
    """Return the seconds of each call, at an even rate within a limit of 1,000 a second."""
    breakers = Registry(store)
    call: Callable[[], object] = breakers.protect("timed", rate_limit="1000/s")(lambda: True)
    if not is_ours:
        import limits

        limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(store))
        limit = limits.parse("1000/second")
        call = lambda: limiter.hit(limit, "timed")  # noqa: E731
    times = []
    for number in range(int(rate * seconds)):
        time.sleep(max(0, begins + number / rate - time.time()))
        began = time.perf_counter()
        has_passed = call()
        times.append(time.perf_counter() - began)
        if not has_passed:
            raise AssertionError("a call within the limit was refused")
    breakers.close()
    return times
