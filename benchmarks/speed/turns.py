"""Time contenders in turns, so that each meets the same noise."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from math import sqrt

OURS, FLOOR = "breakerboard", "no breaker"
RECORDED, UNRECORDED = "recorded", "unrecorded"  # For the exposure, and otherwise alike.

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


def noise(times: Rounds, name: str, twin: str) -> float:
    """Return how far from 1 the `ratio` of two equal contenders may be in this run.

    That is the farther end of the 99% confidence interval of their median, by the sign test.
    """
    ratios = sorted(a / b for a, b in zip(times[name], times[twin], strict=True))
    outside = max(0, int((len(ratios) - 2.576 * sqrt(len(ratios))) / 2) - 1)
    return max(abs(ratios[outside] - 1), abs(ratios[-1 - outside] - 1))
