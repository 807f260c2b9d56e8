"""Time a healthy call, with Django's ORM store attached, beside `circuitbreaker`'s.

The contenders take turns, so that each meets the same noise. Our rounds include the folding of
the buffer and whatever the sync thread does meanwhile. It exits with 1 if we are not faster.
"""

import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import circuitbreaker
import django
from django.conf import settings
from django.core.management import call_command

from cb_django import breakers

ROUNDS = 31
CALLS = 200_000


def work(amount: int) -> int:
    return amount


def bare_wrapper(*args: Any, **kwargs: Any) -> int:
    return work(*args, **kwargs)


def nanoseconds_per_call(fn: Callable[[int], int]) -> float:
    started = time.perf_counter_ns()
    for amount in range(CALLS):
        fn(amount)
    return (time.perf_counter_ns() - started) / CALLS


def main(folder: Path) -> int:
    settings.configure(
        INSTALLED_APPS=["cb_django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
    )
    django.setup()
    call_command("migrate", verbosity=0)

    peer = f"circuitbreaker {version('circuitbreaker')}"
    contenders: dict[str, Callable[[int], int]] = {
        "bare wrapper": bare_wrapper,
        peer: circuitbreaker.circuit(work),
        "breakerboard": breakers.protect("work", window="1h")(work),
    }
    rounds = [
        {name: nanoseconds_per_call(fn) for name, fn in contenders.items()} for _ in range(ROUNDS)
    ]
    status = breakers.control.status("work")
    store = breakers._worker().store
    breakers.close()
    if status is None or status.calls != ROUNDS * CALLS:
        raise RuntimeError(f"The breaker did not count every call: {status}")

    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(f"{ROUNDS} rounds of {CALLS:,} calls, with {store} attached")
    for name in contenders:
        times = [times[name] for times in rounds]
        print(
            f"{name:24}{statistics.median(times):5.0f} ns  ({min(times):.0f} to {max(times):.0f})"
        )
    ratio = statistics.median(times["breakerboard"] / times[peer] for times in rounds)
    print(f"breakerboard takes {ratio:.2f} of circuitbreaker's time")
    return 0 if ratio < 1 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
