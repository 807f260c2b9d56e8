"""Run the demo under random faults, and look for exceptions and for anything that grows."""

import argparse
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import requests

DRAIN_SECONDS = 120


class Sample(NamedTuple):
    megabytes: float
    threads: float
    descriptors: float  # Files and connections.


MOST_GROWTH = Sample(megabytes=2, threads=2, descriptors=2)


class Demo:
    def __init__(self, process: psutil.Process, folder: Path, printed: dict[str, str]) -> None:
        self.process, self.folder, self.urls = process, folder, printed
        self.session = requests.Session()
        self.session.trust_env = False

    def upstream(self, mode: str) -> None:
        self.session.post(f"{self.urls['Upstream']}/mode/{mode}", timeout=10)

    def command(self, line: str) -> str:
        words = [sys.executable, "-m", "example_project.manage", "breakers", *line.split()]
        with (self.folder / "log").open("a") as log:
            return subprocess.check_output(words, stderr=log, text=True, timeout=60)

    def lock_the_store(self) -> None:
        with closing(sqlite3.connect(self.folder / "shop.db", timeout=30)) as database:
            database.execute("BEGIN EXCLUSIVE")
            time.sleep(2)

    def kill_a_worker(self) -> None:
        """Always the youngest, so that the others live long enough to show a leak."""
        shop = next(p for p in self.process.children() if "shop.wsgi" in p.cmdline()[-1])
        max(shop.children(), key=lambda worker: (worker.create_time(), worker.pid)).kill()

    def faults(self) -> dict[str, Callable[[], object]]:
        commands = [
            "force-open payments --duration 5s",
            "force-open mail --duration 5s",
            "shadow delivery --duration 10s",
            "shed 50% --duration 5s",
            "reset *",
            "restart *",
        ]
        return {
            **{mode: partial(self.upstream, mode) for mode in ("failing", "hanging", "healthy")},
            **{line: partial(self.command, line) for line in commands},
            "lock the store": self.lock_the_store,
            "kill a worker": self.kill_a_worker,
        }


@contextmanager
def demo(folder: Path) -> Iterator[Demo]:
    os.environ["DEMO_VAR"] = str(folder)
    words = [sys.executable, "-m", "example_project.demo", "--port=0"]
    with (
        (folder / "log").open("a") as errors,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdout
        printed = {}
        while not (line := process.stdout.readline() or "Ctrl-C").startswith("Ctrl-C"):
            label, _, text = line.partition(":")
            printed[label] = text.strip()
        threading.Thread(target=process.stdout.read, daemon=True).start()
        try:
            yield Demo(psutil.Process(process.pid), folder, printed)
        finally:
            process.terminate()


def watch(running: Demo, seconds: float, chance: random.Random) -> dict[int, list[Sample]]:
    """Cause a fault every few seconds, and return each process's samples."""
    samples: defaultdict[int, list[Sample]] = defaultdict(list)
    faults, caused = running.faults(), Counter[str]()
    names, until = [*faults, *["healthy"] * 3], time.monotonic() + seconds
    while time.monotonic() < until:
        faults[name := chance.choice(names)]()
        caused[name] += 1
        for _ in range(chance.randint(2, 8)):
            time.sleep(1)
            for each in running.process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    size = each.memory_info().rss / 2**20
                    samples[each.pid].append(Sample(size, each.num_threads(), each.num_fds()))
    print(f"{caused.total()} faults: {dict(caused)}")
    return samples


def growth(samples: list[Sample]) -> Sample:
    """Compare the last quarter with the second, since the first has the warming up in it."""
    quarter = len(samples) // 4
    early, late = (
        map(statistics.median, zip(*part, strict=True))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return Sample._make(after - before for before, after in zip(early, late, strict=True))


def drains(running: Demo) -> bool:
    running.upstream("healthy")
    until = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < until:
        if running.command("parked --backlog --json").strip() == "[]":
            return True
    return False


def main(folder: Path, seconds: float, seed: int) -> int:
    with demo(folder) as running:
        samples = watch(running, seconds, random.Random(seed))
        is_drained = drains(running)
        mailed = running.session.get(f"{running.urls['Upstream']}/mailed", timeout=10).text
    longest = max(map(len, samples.values()))
    lasting = [growth(each) for each in samples.values() if len(each) > 0.9 * longest]
    worst = Sample._make(map(max, zip(*lasting, strict=True)))
    lines = (folder / "log").read_text().splitlines()
    alarming = [line for line in lines if "Traceback" in line or "Server Error: /" in line]
    print(f"The largest growth among {len(lasting)} lasting processes:")
    print(", ".join(f"{amount:+.1f} {unit}" for unit, amount in worst._asdict().items()))
    print(f"{mailed} confirmations were delivered; none is left parked: {is_drained}")
    print(f"{len(alarming)} unexpected exceptions in {len(lines):,} lines of log")
    if alarming:
        print("\n".join(lines[lines.index(alarming[0]) :][:150]))
    is_flat = all(found <= most for found, most in zip(worst, MOST_GROWTH, strict=True))
    return not (is_flat and is_drained and not alarming)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary), **vars(parser.parse_args())))
