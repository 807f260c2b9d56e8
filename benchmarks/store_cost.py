"""What 10 to 100 real workers, each calling 100 breakers, cost their store.

The server's own counters give the figures. It exits with 1 if a healthy worker makes more than
five round trips a second, if a worker's share of the load doubles between 10 and 100 workers, or
if the fleet's circuits that open are not those of the failing dependencies.
"""

import logging
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil
import psycopg
import redis

from benchmarks.crew import PATIENCE, Crew
from benchmarks.stores import Address, Running, connect, running
from cb_core import Breaker, Registry, RejectedError, State

SIZES = (10, 30, 100)
BREAKERS = 100
HOSTS = 10
SECONDS = 20  # Of each scene.
MOST_TRIPS = 5


class Scene(NamedTuple):
    title: str
    down: int  # Breakers whose dependency fails from the scene's start.
    pause: float = 1.0  # Between a worker's calls to one breaker.
    called: int = BREAKERS


HEALTHY, BUSY = Scene("healthy", 0), Scene("healthy, 100x calls", 0, pause=0.01)
FEW = Scene("healthy, 10 breakers", 0, called=10)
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


def work(scene: Scene, seconds: float, delay: float) -> None:
    end = time.monotonic() + seconds
    time.sleep(delay)
    while time.monotonic() < end:
        for number, breaker in enumerate(_breakers[: scene.called]):
            with suppress(RejectedError), breaker as permit:
                if number < scene.down:
                    permit.failure()
        time.sleep(max(0, min(scene.pause, end - time.monotonic())))


def count_open(address: Address) -> int:
    registry = Registry(connect(address))
    try:
        return sum(status.state is not State.CLOSED for status in registry.control.statuses())
    finally:
        registry.close()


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


def play(crew: Crew, scene: Scene, seconds: float) -> None:
    running = [crew.send(n, work, scene, seconds, n / crew.size) for n in range(crew.size)]
    for future in running:
        future.result(PATIENCE)


def log_statements(store: Running) -> None:
    if isinstance(store.address, dict):
        where = f"host=127.0.0.1 port={store.server.port} user=test dbname=postgres"
        with psycopg.connect(where, autocommit=True) as database:
            database.execute("ALTER SYSTEM SET log_statement = 'all'")
            database.execute("SELECT pg_reload_conf()")


def measure(kind: str, size: int) -> dict[Scene, tuple[Load, int]]:
    """Return each scene's load for one worker and second, and the circuits open at its end."""
    loads = {}
    with running(kind) as store, Crew(size) as crew:
        log_statements(store)
        for number in range(size):
            crew.ask(number, start, store.address, number)
        play(crew, HEALTHY, 10)
        for scene in [HEALTHY, FEW, *([BUSY] if size == SIZES[0] else []), *OUTAGES]:
            if not scene.down or scene is OUTAGES[0]:
                play(crew, scene._replace(down=0), 6)  # The reports of the last scene go out.
            before, began = counters(store), time.monotonic()
            play(crew, scene, SECONDS)
            share = size * (time.monotonic() - began)
            load = Load(*((b - a) / share for a, b in zip(before, counters(store), strict=True)))
            opened = crew.ask(0, count_open, store.address)
            figures = f"{load.trips:12.1f}{load.kilobytes:8.1f}{load.cpu_ms:8.2f}"
            print(f"{kind:12}{size:8}  {scene.title:22}{figures}{opened:8}", flush=True)
            if opened < scene.down:  # The workers share this machine's cores, and may starve.
                play(crew, scene, 2 * SECONDS)
                opened = crew.ask(0, count_open, store.address)
                print(f"{'':22}{f'{2 * SECONDS} s later':50}{opened:8}", flush=True)
            loads[scene] = load, opened
    return loads


def misses(runs: list[dict[Scene, tuple[Load, int]]]) -> Iterator[str]:
    for size, run in zip(SIZES, runs, strict=True):
        for scene, (load, opened) in run.items():
            where, (small, _) = f"{size} workers, {scene.title}", runs[0][scene]
            if not scene.down and load.trips > MOST_TRIPS:
                yield f"over {MOST_TRIPS} round trips a second with {where}"
            if load.trips > 2 * small.trips or load.kilobytes > 2 * small.kilobytes:
                yield f"not linear with {where}"
            if opened != scene.down:
                yield f"{opened} circuits open with {where}"


def main() -> int:
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores; for each worker and second")
    print(
        f"{'store':12}{'workers':>8}  {'':22}{'round trips':>12}{'kB':>8}{'CPU ms':>8}{'open':>8}"
    )
    missed: list[str] = []
    for kind in sys.argv[1:] or ("redis", "postgresql"):
        missed += (f"{kind}: {miss}" for miss in misses([measure(kind, n) for n in SIZES]))
    for miss in missed:
        print(f"Missed: {miss}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
