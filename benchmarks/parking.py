"""What parking a call costs beside a plain durable insert, and how draining scales."""

import logging
import sqlite3
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from multiprocessing import get_context
from typing import Any

import psutil
from django.db import connection

from benchmarks.stores import Address, connect, running
from cb_core import Registry, park
from cb_core.stores.database import drivers
from cb_core.stores.database.url import read_url

STORES = ("sqlite", "django-sqlite", "postgresql", "url-postgresql", "url-pgbouncer", "url-mariadb")
ROUNDS, CALLS = 15, 100
SMALL, LARGE = 10_000, 100_000
MOST_COST, MOST_SCALING, MOST_GROWTH = 2.0, 12.0, 2.0  # The last in MB.


def mailer(address: Address) -> tuple[Registry, Callable[[int], object]]:
    logging.disable(logging.WARNING)
    store = connect(address)
    breakers = Registry(store, park_store=store, max_store_wait=5)

    @breakers.protect("mail", fallback=park(max_backlog=LARGE))
    def send(order: int, to: str, total: Decimal) -> None:
        pass

    return breakers, lambda order: send(order, "ann@example.com", Decimal("19.90"))


def plain_insert(address: Address) -> Callable[[int], object]:
    """One row with a key and the same text, on a connection that stays open, committed at once."""
    cursor: Any
    if isinstance(address, str) and not address.startswith("sqlite"):
        url = read_url(address, "store")
        cursor, marks = drivers.connect(url, drivers.installed_drivers(url), 60).cursor(), "%s, %s"
    elif isinstance(address, str):
        path = address.removeprefix("sqlite:///")
        cursor, marks = sqlite3.connect(path, timeout=60, isolation_level=None).cursor(), "?, ?"
    else:
        cursor, marks = connection.cursor(), "%s, %s"
    cursor.execute("CREATE TABLE outbox (id integer PRIMARY KEY, payload text)")
    return lambda order: cursor.execute(f"INSERT INTO outbox VALUES ({marks})", (order, "x" * 200))


def cost(address: Address) -> tuple[float, float, float]:
    """Return the microseconds of an insert and of parking, and the median ratio of a round."""
    breakers, parking = mailer(address)
    breakers.control.force_open("mail")
    inserting = plain_insert(address)

    def timed(work: Callable[[int], object], first: int) -> float:
        began = time.perf_counter()
        for order in range(first, first + CALLS):
            work(order)
        return (time.perf_counter() - began) / CALLS * 1e6

    rounds = [(timed(inserting, n * CALLS), timed(parking, n * CALLS)) for n in range(ROUNDS)]
    assert breakers.control.discard(state="all") == ROUNDS * CALLS
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    return plain, ours, statistics.median(b / a for a, b in rounds)


def fill(address: Address, calls: int) -> None:
    breakers, send = mailer(address)
    breakers.control.force_open("mail")
    for order in range(calls):
        send(order)
    breakers.control.release("mail")


def drain(address: Address, calls: int) -> tuple[float, float]:
    """Return the seconds that it takes, and the process's largest size in MB."""
    breakers, _ = mailer(address)
    largest, done = 0, threading.Event()

    def watch() -> None:
        nonlocal largest
        while not done.wait(0.2):
            largest = max(largest, psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    assert breakers.control.replay(rate=None).delivered == calls
    done.set()
    return time.perf_counter() - began, largest / 2**20


def alone(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main(kinds: list[str]) -> int:
    holds = True
    for kind in kinds or STORES:
        is_postgresql = kind.endswith(("postgresql", "pgbouncer"))  # The others sync by default.
        with running(kind, **{"durable": True} if is_postgresql else {}) as store:
            plain, ours, ratio = alone(cost, store.address)
            print(f"{kind}: insert {plain:.0f} us, parking {ours:.0f} us, ratio {ratio:.2f}")
            drained = []
            for calls in (SMALL, LARGE):
                alone(fill, store.address, calls)
                drained.append(alone(drain, store.address, calls))
                print(f"  {calls:,} calls drain in {drained[-1][0]:.1f} s, {drained[-1][1]:.1f} MB")
        (short, small), (long, large) = drained
        print(f"  {long / short:.1f} times as long, in {large - small:+.1f} MB", flush=True)
        holds &= ratio <= MOST_COST and long / short <= MOST_SCALING
        holds &= large - small <= MOST_GROWTH
    print("Every target holds." if holds else "A target is missed.")
    return not holds


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
