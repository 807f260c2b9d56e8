"""What 10 to 100 real workers, each calling 100 breakers, cost their store.

The server's own counters give the figures. It exits with 1 if a healthy worker makes more than
five round trips a second, or if a worker's share of the load doubles between 10 and 100 workers.
"""

import logging
import os
import platform
import re
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
import psycopg
import redis

from benchmarks.crew import PATIENCE, Crew
from benchmarks.stores import Address, Running, connect, running
from cb_core import Breaker, Registry, RejectedError

SIZES = (10, 30, 100)
BREAKERS = 100
HOSTS = 10
SECONDS = 20  # Of each scene.
MOST_TRIPS = 5


class Scene(NamedTuple):
    title: str
    down: int  # Breakers whose dependency fails from the scene's start.
    pause: float = 1.0  # Between a worker's calls to one breaker.


HEALTHY, BUSY = Scene("healthy", 0), Scene("healthy, 100x calls", 0, pause=0.01)
OUTAGES = [Scene("1 dependency down", 1), Scene(f"all {BREAKERS} down", BREAKERS)]


class Load(NamedTuple):
    trips: float
    kilobytes: float
    cpu_ms: float


_breakers: list[Breaker] = []


def start(address: Address, number: int) -> None:
    logging.disable()
    registry = Registry(connect(address), host=f"web{number % HOSTS}")
    _breakers.extend(registry.get(f"dependency {n}") for n in range(BREAKERS))


def work(scene: Scene, seconds: float, delay: float) -> int:
    """Call every breaker in turn, and return how many end up following an open fleet circuit."""
    end = time.monotonic() + seconds
    time.sleep(delay)
    while time.monotonic() < end:
        for number, breaker in enumerate(_breakers):
            with suppress(RejectedError), breaker as permit:
                if number < scene.down:
                    permit.failure()
        time.sleep(max(0, min(scene.pause, end - time.monotonic())))
    return len(_breakers[0]._slot.find().view.tripped_names())


def counters(store: Running) -> Load:
    if isinstance(store.address, str):
        with redis.Redis.from_url(store.address) as client:
            trips = client.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]
    else:
        # Every statement is a round trip, BEGIN and COMMIT too.
        log = (store.server.folder / "log").read_bytes()
        trips = len(re.findall(rb"LOG:  (?:statement|execute)", log))
    server, cpu = psutil.Process(store.server.process.pid), 0.0
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[:4])
    return Load(trips, psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1000, cpu * 1000)


def play(crew: Crew, scene: Scene, seconds: float) -> int:
    running = [crew.send(n, work, scene, seconds, n / crew.size) for n in range(crew.size)]
    return min(future.result(PATIENCE) for future in running)


def log_statements(store: Running) -> None:
    if isinstance(store.address, dict):
        where = f"host=127.0.0.1 port={store.server.port} user=test dbname=postgres"
        with psycopg.connect(where, autocommit=True) as database:
            database.execute("ALTER SYSTEM SET log_statement = 'all'")
            database.execute("SELECT pg_reload_conf()")


def measure(kind: str, size: int) -> dict[Scene, Load]:
    """Return each scene's load for one worker and second."""
    loads = {}
    with running(kind) as store, Crew(size) as crew:
        log_statements(store)
        for number in range(size):
            crew.ask(number, start, store.address, number)
        play(crew, HEALTHY, 15)
        for scene in [HEALTHY, *([BUSY] if size == SIZES[0] else []), *OUTAGES]:
            before, began = counters(store), time.monotonic()
            opened = play(crew, scene, SECONDS)
            share = size * (time.monotonic() - began)
            load = Load(*((b - a) / share for a, b in zip(before, counters(store), strict=True)))
            figures = f"{load.trips:12.1f}{load.kilobytes:8.1f}{load.cpu_ms:8.2f}"
            print(f"{kind:12}{size:8}  {scene.title:22}{figures}{opened:8}", flush=True)
            loads[scene] = load
    return loads


def main() -> int:
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores; for each worker and second")
    print(
        f"{'store':12}{'workers':>8}  {'':22}{'round trips':>12}{'kB':>8}{'CPU ms':>8}{'open':>8}"
    )
    missed = []
    for kind in sys.argv[1:] or ("redis", "postgresql"):
        small, *_, large = loads = [measure(kind, size) for size in SIZES]
        if max(small[BUSY].trips, *(load[HEALTHY].trips for load in loads)) > MOST_TRIPS:
            missed.append(f"{kind}: over {MOST_TRIPS} round trips a second")
        for scene, load in large.items():
            if load.trips > 2 * small[scene].trips or load.kilobytes > 2 * small[scene].kilobytes:
                missed.append(f"{kind}: not linear when {scene.title}")
    for miss in missed:
        print(f"Missed: {miss}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
