"""Time contenders in turns, so that each meets the same noise."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

OURS, FLOOR = "breakerboard", "no breaker"

chance = random.Random(0)

Batch = Callable[[int], object]  # Makes so many calls.
Rounds = dict[str, list[float]]  # Each contender's nanoseconds a call, round by round.


def race(batches: Mapping[str, Batch], rounds: int, calls: Callable[[str], int]) -> Rounds:
    times: Rounds = {name: [] for name in batches}
    order = list(batches)
    for name in order:
        batches[name](calls(name))  # To warm up.
    for _ in range(rounds):
        chance.shuffle(order)
        for name in order:
            count, began = calls(name), time.perf_counter_ns()
            batches[name](count)
            times[name].append((time.perf_counter_ns() - began) / count)
    return times


def ratio(times: Rounds, name: str, other: str) -> float:
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))
