"""Incidents and scenes that were written without sight of the controller, after its tuning.

Their only target is to do no harm. Tuning the controller on them would spoil them as a test.
"""

from collections.abc import Callable
from math import cos, exp, pi
from random import Random

from benchmarks.goodput.scenes import USUAL_CAPACITY, Incident, Scene

_SECONDS = 100.0  # That each incident lasts.


def _during(since: float) -> bool:
    return 0 <= since < _SECONDS


def _ramp(since: float, seconds: float) -> float:
    """Rise from 0 to 1 over the incident's first seconds, and stay there."""
    return min(1.0, max(0.0, since / seconds))


def _added(title: str, extra: Callable[[float], float], cost: Callable[[float], float]) -> Incident:
    """Add `extra` calls for each usual one, which take `cost` times as long."""

    def volume(since: float) -> float:
        return 1 + extra(since) * _during(since)

    def mix(since: float, draw: Random) -> float:
        return 1.0 if draw.random() < 1 / volume(since) else cost(since)

    return Incident(title, volume=volume, mix=mix)


def _flushed(since: float, draw: Random) -> float:
    """The dependency's cache answers nine calls in ten, is emptied, and fills again."""
    hits = 0.9 if since < 0 else 0.9 * (1 - exp(-since / 40))
    return 0.1 if draw.random() < hits else 2.0


def _cheap_calls(since: float) -> float:
    """For each usual call. A new cache in the site takes them all away."""
    return 1.5 * (since < 0)


def _offloaded(since: float, draw: Random) -> float:
    return 1.5 if draw.random() < 1 / (1 + _cheap_calls(since)) else 0.05


def _morning_volume(since: float) -> float:
    return 0.4 + 1.6 * _ramp(since, 60)


def _morning_mix(since: float, draw: Random) -> float:
    """The night's calls are nearly all health checks, which go on at the same rate."""
    return 0.05 if draw.random() < 0.38 / _morning_volume(since) else 1.5


def _sale_volume(since: float) -> float:
    return 1 + 3 * exp(-since / 45) if since >= 0 else 1.0


def _sale_mix(since: float, draw: Random) -> float:
    """The crowd reloads one cheap page until the sale opens, and then most of it pays."""
    if not _during(since):
        return 1.0
    return 3.0 if since >= 25 and draw.random() < 0.7 else 0.2


def _backlog_volume(since: float) -> float:
    """A queue's consumers stall for 25 s, and then catch up."""
    if not 0 <= since < 60:
        return 1.0
    return 0.05 if since < 25 else 2.0


def _backlog_mix(since: float, _: Random) -> float:
    return 3.0 if 25 <= since < 60 else 1.0


def _tide(since: float) -> float:
    """Swing from 0 to 1 and back every 50 s."""
    return (1 - cos(2 * pi * since / 50)) / 2 * _during(since)


UNSEEN_INCIDENTS = {
    # The dependency has no limit in these, so no call makes another slower.
    "flush": Incident("Harmless: its cache is flushed", mix=_flushed),
    "offload": Incident(
        "Harmless: the cheap calls go away",
        volume=lambda since: 1 + _cheap_calls(since),
        mix=_offloaded,
    ),
    "morning": Incident(
        "Harmless: health checks, then morning", volume=_morning_volume, mix=_morning_mix
    ),
    "cron": _added(
        "Harmless: reports run every 20 s", lambda since: 1.5 * (since % 20 < 5), lambda _: 4.0
    ),
    # Each page of a listing takes longer than the last, until the crawler begins another.
    "crawler": _added(
        "Harmless: a crawler pages ever deeper", lambda _: 1.0, lambda since: 1 + since % 35 / 10
    ),
    "sale": Incident("Harmless: a sale, browsing then paying", volume=_sale_volume, mix=_sale_mix),
    "backlog": Incident(
        "Harmless: a stall, then big batches", volume=_backlog_volume, mix=_backlog_mix
    ),
    "tide": Incident(
        "Harmless: payloads swell with traffic",
        volume=lambda since: 1 + _tide(since),
        mix=lambda since, _: 1 + 2.5 * _tide(since),
    ),
    # In these it keeps its usual slots, and is given more work than they can do.
    "bloat": Incident(
        "Its queries creep to four times the cost",
        capacity=USUAL_CAPACITY,
        mix=lambda since, _: 1 + 3 * _ramp(since, 70) * _during(since),
    ),
    "pushes": Incident(
        "Push notifications bring three waves",
        capacity=USUAL_CAPACITY,
        volume=lambda since: 1 + 5 * exp(-(since % 35) / 8) * _during(since),
    ),
    "tenant": _added("One tenant's exports fill its slots", lambda _: 0.4, lambda _: 4.0)._replace(
        capacity=USUAL_CAPACITY
    ),
}
UNSEEN = [
    Scene(1, 30, 0.14, "heavy", _SECONDS),
    Scene(4, 16, 0.22, "two", _SECONDS, threads=10),
    Scene(32, 7, 0.4, "even", _SECONDS),
]
