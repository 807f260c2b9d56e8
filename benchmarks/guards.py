"""Time each guard on a healthy call, beside the retry wrappers of tenacity and stamina, and count
the calls that retries add against a dead dependency.

It exits with 1 if retries add over a quarter, or if a guard is slower than either wrapper. Retries
and a process's bulkhead may take only 0.3 of tenacity's time. A function's timeout must change
threads twice, so its bar is the standard library's thread pool.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import stamina
import tenacity

from cb_core import Registry, last_good
from cb_core.calls.runs import Run
from cb_core.incoming import workers
from cb_core.worker.callers import VIEW

ROUNDS = 21
CALLS = 3000
STORM_CALLS = 2000
STORM_THREADS = 8
POOL = "ThreadPoolExecutor"
LIGHT, LIGHT_SHARE = ("retries", "bulkhead, per process"), 0.3

Decorator = Callable[[Any], Any]


def work(amount: int) -> int:
    return amount


async def async_work(amount: int) -> int:
    return amount


def microseconds(fn: Callable[[int], Any]) -> float:
    started = time.perf_counter()
    for amount in range(CALLS):
        fn(amount)
    return (time.perf_counter() - started) / CALLS * 1e6


async def async_microseconds(fn: Callable[[int], Any]) -> float:
    started = time.perf_counter()
    for amount in range(CALLS):
        await fn(amount)
    await asyncio.sleep(0)  # The loop drops cancelled timers only when it runs.
    return (time.perf_counter() - started) / CALLS * 1e6


def guards(breakers: Registry) -> dict[str, Decorator]:
    options: dict[str, dict[str, Any]] = {
        "no guard": {},
        "retries": {"retries": 3},
        "bulkhead, per process": {"max_concurrent": 10},
        "bulkhead, per host": {"max_concurrent": 10, "bulkhead": "host"},
        "last_good": {"fallback": last_good("1m")},
        "timeout": {"timeout": 5},
    }
    return {name: breakers.protect(name, **given) for name, given in options.items()}


def peers() -> dict[str, Decorator]:
    return {
        f"tenacity {version('tenacity')}": tenacity.retry(
            stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_random_exponential(0.1)
        ),
        f"stamina {version('stamina')}": stamina.retry(on=Exception, attempts=4),
    }


def costs(breakers: Registry, pool: ThreadPoolExecutor) -> bool:
    ours, theirs = guards(breakers), peers()
    pairs = {name: (wrap(work), wrap(async_work)) for name, wrap in (ours | theirs).items()}
    pairs[POOL] = (lambda amount: pool.submit(work, amount).result(5), async_work)
    rounds = [
        {
            name: (microseconds(blocking), asyncio.run(async_microseconds(coroutine)))
            for name, (blocking, coroutine) in pairs.items()
        }
        for _ in range(ROUNDS)
    ]
    medians = {
        name: [statistics.median(times[name][kind] for times in rounds) for kind in (0, 1)]
        for name in pairs
    }
    bars = [min(medians[name][kind] for name in theirs) for kind in (0, 1)]
    print(f"{ROUNDS} rounds of {CALLS:,} calls; medians in microseconds")
    print(f"{'':24}{'function':>10}{'coroutine':>11}")
    held = True
    for name, times in medians.items():
        slower = [name in ours and took >= bar for took, bar in zip(times, bars, strict=True)]
        cells = f"{times[0]:10.1f}" + ("" if name == POOL else f"{times[1]:11.1f}")
        print(f"{name:24}{cells}{'  slower than a retry wrapper' if any(slower) else ''}")
        if name == "timeout":
            slower[0] = times[0] >= medians[POOL][0]
        held = held and not any(slower)
    peer = next(iter(theirs))
    for name in LIGHT:
        shares = [
            statistics.median(each[name][k] / each[peer][k] for each in rounds) for k in (0, 1)
        ]
        is_met = max(shares) <= LIGHT_SHARE
        verdict = "met" if is_met else "MISSED"
        print(f"{name}: {shares[0]:.2f} and {shares[1]:.2f} of {peer}: {verdict}")
        held = held and is_met
    return held


def storm(breakers: Registry) -> bool:
    reached = []

    @breakers.protect("dead", retries=3)
    def dead() -> None:
        reached.append(1)
        raise ConnectionError

    def user_call(_: int) -> None:
        with suppress(ConnectionError):
            dead()

    breakers.control.force_close("dead")
    with ThreadPoolExecutor(STORM_THREADS) as users:
        list(users.map(user_call, range(STORM_CALLS)))
    ratio = len(reached) / STORM_CALLS
    print(
        f"retries=3, forced closed: {len(reached):,} upstream calls for {STORM_CALLS:,} ({ratio})"
    )
    return 1 < ratio <= 1.25


def in_a_request(breakers: Registry) -> None:
    """Time `worker_share` and the exposure, on a scoreboard with room for a server of any size."""
    call = breakers.protect("in a request")(work)
    workers.begin_request({"wsgi.multiprocess": True, "SERVER_SOFTWARE": "any"})
    Run(VIEW, lambda: "page")
    took = statistics.median(microseconds(call) for _ in range(ROUNDS))
    print(f"no guard, in a WSGI request: {took:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as executor:
        registry = Registry(f"sqlite:///{folder}/breakers.db")
        held = [costs(registry, executor), storm(registry)]
        in_a_request(registry)
        registry.close()
    sys.exit(not all(held))
