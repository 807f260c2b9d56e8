"""The four faults. Each takes an empty store and starts workers of its own."""

import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from math import inf

from benchmarks.crew import Crew
from benchmarks.drill import worker
from benchmarks.drill.contenders import THRESHOLD, Contender
from benchmarks.stores import Running

WORKERS = 8
HANGS_AFTER = 20.0


@contextmanager
def fleet(
    contender: Contender, store: Running, cool_down: float = 60, warm: int = WORKERS
) -> Iterator[Crew]:
    """Start the workers, and have the first `warm` of them make a good call."""
    with Crew(WORKERS) as crew:
        crew.everyone(worker.start, contender, store.address, cool_down)
        for number in range(warm):
            crew.ask(number, worker.call)
        time.sleep(1)
        yield crew


def dead_dependency(contender: Contender, store: Running) -> int:
    """Return the calls that reach it, at four a second from the workers in turn, in 11 s."""
    reached = 0
    with fleet(contender, store) as crew:
        for number in range(44):
            reached += crew.ask(number % WORKERS, worker.call, fails=True)
            time.sleep(0.25)
    return reached


def end_of_cool_down(contender: Contender, store: Running) -> int:
    """Return the probes made when eight threads in each worker call at once."""
    with fleet(contender, store, cool_down=4) as crew:
        crew.everyone(worker.burst, THRESHOLD, fails=True)
        time.sleep(6)
        return sum(crew.everyone(worker.stampede, 8, 2))


def sick_worker(contender: Contender, store: Running) -> float:
    """Return the share of the others' calls refused, beside a worker that fails ten at a time."""
    reached = []
    with fleet(contender, store) as crew:
        for _ in range(50):
            crew.ask(0, worker.burst, 10, fails=True)
            reached += [crew.ask(number, worker.call) for number in range(1, WORKERS)]
            time.sleep(0.1)
    return reached.count(False) / len(reached)


def frozen_store(contender: Contender, store: Running, warm: int = WORKERS // 2) -> float:
    """Return the most seconds that a worker spends in 20 calls, which do nothing, 0.1 s apart.

    All but `warm` workers make their first call after the store has frozen.
    """
    with fleet(contender, store, warm=warm) as crew, store.frozen():
        timings = [crew.send(number, worker.time_in_calls, 20, 0.1) for number in range(WORKERS)]
        if wait(timings, HANGS_AFTER).not_done:
            return inf
        return max(timing.result() for timing in timings)
