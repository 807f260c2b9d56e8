"""The incidents, and the traffic and fleets that meet them."""

import random
from collections.abc import Callable
from math import ceil, exp
from typing import NamedTuple

AFTERWARDS = 60.0
UNLIMITED = 10**9


def _unchanged(*_: object) -> float:
    return 1.0


class Incident(NamedTuple):
    title: str
    must: float = 0  # The least score of adaptive control, as the mean for each size of fleet.
    is_dead: bool = False
    slower: float = 1.0
    errors: float = 0.0
    capacity: float | None = None  # As a share of the usual traffic. None: it has no limit.
    traffic: float = 1.0
    quota: float | None = None
    has_other_pages: bool = False
    # These two take the seconds since the incident began, which are negative before it. They give
    # a factor on the calls a second, and a factor on one call's duration.
    volume: Callable[[float], float] = _unchanged
    mix: Callable[[float, random.Random], float] = _unchanged


USUAL_CAPACITY = 1.4
INCIDENTS = {
    "outage": Incident("A total outage, then recovery", 90, is_dead=True),
    "hang": Incident("It hangs, on a site with other pages", 95, slower=1e6, has_other_pages=True),
    "capacity": Incident("It loses most of its capacity", 90, capacity=0.35),
    "traffic": Incident(
        "Traffic rises to twice its capacity",
        90,
        capacity=USUAL_CAPACITY,
        traffic=2 * USUAL_CAPACITY,
    ),
    # Sending less cures neither of these two, so adaptive control must only do no harm.
    "quota": Incident("Not load: errors past a quota", quota=0.35),
    "slow": Incident("Not load: 40 times slower, on that site", slower=40, has_other_pages=True),
    "calm": Incident("Harmless: calm", 98),
    "slower": Incident("Harmless: three times slower", 98, slower=3),
    "errors": Incident("Harmless: 30% errors at any load", 98, errors=0.3),
}


class Scene(NamedTuple):
    processes: int  # One is async, or has 16 workers on a site with other pages. Several are sync.
    rate: float  # Calls a second.
    latency: float  # The mean.
    shape: str  # Of the durations: "even", "heavy" (tailed) or "two" (modes).
    seconds: float  # That the incident lasts.
    threads: int = 1  # In each of several processes.

    def __str__(self) -> str:
        traffic = f"{self.rate:g} calls a second of {self.latency:g} s ({self.shape})"
        return f"{self.processes} process(es), {traffic}, for {self.seconds:g} s"

    @property
    def before(self) -> float:
        return max(20.0, 300 / self.rate, 6 * self.latency)

    def timeout(self, incident: Incident) -> float:
        """The caller's. In the slow incident it is long enough for there to be no errors."""
        usual = max(0.5, self.latency * {"even": 10, "heavy": 20, "two": 20}[self.shape])
        return 40 * usual if incident.slower == 40 else usual

    def slots(self, share: float) -> int:
        return max(1, round(share * self.rate * self.latency))

    def workers(self, incident: Incident) -> int:
        if self.processes > 1:
            return self.processes * self.threads
        return (
            max(16, ceil(8 * self.rate * self.latency)) if incident.has_other_pages else UNLIMITED
        )

    def duration(self, draw: random.Random) -> float:
        if self.shape == "two":
            return self.latency * (3.6 if draw.random() < 0.2 else 0.35) * draw.uniform(0.8, 1.2)
        spread = 1.0 if self.shape == "heavy" else 0.25
        return self.latency * draw.lognormvariate(0, spread) / exp(spread**2 / 2)


# The controller's constants were chosen on the first list, and the second is reported.
TUNING = [
    Scene(1, 100, 0.05, "even", 70),
    Scene(1, 40, 0.2, "heavy", 100),
    Scene(1, 10, 1.0, "two", 150),
    Scene(8, 30, 0.05, "heavy", 80),
    Scene(8, 10, 0.15, "even", 120),
    Scene(24, 40, 0.08, "two", 70),
    Scene(1, 200, 0.03, "two", 90),
    Scene(1, 50, 0.1, "even", 120),
    Scene(8, 8, 0.2, "heavy", 180),
    Scene(48, 50, 0.12, "even", 70),
    Scene(48, 20, 0.3, "two", 100),
]
REPORTED = [
    Scene(1, 150, 0.02, "heavy", 60),
    Scene(1, 60, 0.15, "two", 120),
    Scene(1, 15, 0.8, "even", 180),
    Scene(8, 50, 0.025, "two", 90),
    Scene(8, 20, 0.08, "even", 150),
    Scene(8, 12, 0.12, "heavy", 180),
    Scene(64, 80, 0.06, "even", 90),
    Scene(64, 25, 0.25, "heavy", 150),
]
# The ends of the range, which are shown on request and have no target.
EXTREMES = [
    Scene(1, 2000, 0.005, "even", 60),
    Scene(1, 1, 1.0, "even", 180),
    Scene(1, 5, 20.0, "even", 180),
]
