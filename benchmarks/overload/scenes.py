"""The incidents. Each sends its traffic through a run, and returns a figure for each row."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle
from math import inf, nan
from statistics import median
from typing import Any, NamedTuple

from benchmarks.overload import sdks
from benchmarks.overload.rig import Reply, Run, Shape, Visit

SHAPES = (
    Shape("4 sync", 4, "-w4"),
    Shape("16 sync", 16, "-w16"),
    Shape("2 x 8 threads", 16, "-w2 --threads=8"),
)
USUAL = Reply(0.05)
BEFORE = 15.0  # Healthy seconds with which an incident begins.
OTHER_PAGES = (lambda: "/other", 5.0)
ADAPTIVE = {"OUTGOING": {"*": {"adaptive": True}}}


class Row(NamedTuple):
    title: str
    least: float = -inf
    most: float = inf
    is_relative: bool = False  # Shown as a percentage of the figure without a breaker.


class Scene(NamedTuple):
    play: Callable[[Run], Awaitable[Sequence[float]]]
    rows: Sequence[Row]
    settings: Mapping[str, Any] = {}
    rates: Sequence[float] = (1, 30)  # Calls a second.
    shapes: Sequence[Shape] = SHAPES
    uses_sdks: bool = False


def percent(flags: Iterable[bool]) -> float:
    counted = list(flags)
    return 100 * sum(counted) / len(counted) if counted else nan


def served(visits: Iterable[Visit]) -> float:
    return percent(visit.is_served for visit in visits)


def incident(run: Run, reply: Reply, seconds: float) -> float:
    """Have the dependency give that reply for so long, and return when that ends."""
    run.reply = lambda _: reply if 0 <= run.now - BEFORE < seconds else USUAL
    return BEFORE + seconds


async def hang(run: Run, timeout: float) -> Sequence[float]:
    # gunicorn replaces a sync worker that is stuck for 30 s, and the hang outlasts that.
    end = incident(run, Reply(inf), 40)
    await run.traffic(end + 40, (lambda: f"/get/a?timeout={timeout}", run.rate), OTHER_PAGES)
    unserved = [visit.at for visit in run.between(end, inf, "/get") if not visit.is_served]
    return served(run.between(BEFORE, end, "/other")), max([end, *unserved]) - end


async def slowdown(run: Run, times: float) -> Sequence[float]:
    end = incident(run, Reply(USUAL.seconds * times), 30)
    await run.traffic(end, (lambda: "/get/a", run.rate), OTHER_PAGES)
    return [served(run.between(BEFORE, end, "/other"))]


async def full(run: Run) -> Sequence[float]:
    """Twice as many visitors as workers, each of whom comes back at once."""
    seconds, warm_up, latency = 45, 5, run.shape.workers / run.rate
    run.reply = lambda _: Reply(latency)

    async def visitor() -> None:
        while run.now < seconds:
            await run.visit("/get/a", patience=30)

    await asyncio.gather(*(visitor() for _ in range(2 * run.shape.workers)))
    ended = [v for v in run.visits.values() if v.is_served and warm_up <= v.at + v.took < seconds]
    refused = sum(visit.is_refused for visit in run.visits.values())
    return refused, len(ended)


async def sdk_refusals(run: Run) -> Sequence[float]:
    end, names = 45, cycle(sdks.NAMES)
    run.reply = lambda _: Reply(0.005, 500)
    await run.traffic(end, (lambda: f"/sdk/{next(names)}", run.rate), OTHER_PAGES)
    took = [
        [float(v.body.split()[0]) for v in run.between(15, end, f"/sdk/{name}") if v.is_refused]
        for name in sdks.NAMES
    ]
    slowest = 1000 * max(map(median, took)) if all(took) else nan
    return slowest, served(run.between(15, end, "/other"))


async def outer_breaker(run: Run) -> Sequence[float]:
    run.reply = lambda _: Reply(0.005, 500)
    await run.traffic(30, (lambda: "/llm", run.rate))
    refused = [v.at for v in run.visits.values() if v.is_refused and v.body.endswith((" llm", " "))]
    return [min(refused, default=nan)]


async def one_endpoint(run: Run) -> Sequence[float]:
    """Three of four calls are to the endpoint that breaks."""
    end = BEFORE + 45
    run.reply = lambda path: Reply(0.05, 500 if path == "sick" and run.now >= BEFORE else 200)
    streams = (lambda: "/get/sick", 0.75 * run.rate), (lambda: "/get/well", 0.25 * run.rate)
    await run.traffic(end, *streams)
    return [percent(visit.is_refused for visit in run.between(BEFORE, end, "/get/well"))]


async def recovery(run: Run) -> Sequence[float]:
    end = incident(run, Reply(0.005, 503), 45)
    await run.traffic(end + 60, (lambda: "/get/a", run.rate))
    return [served(run.between(end, inf, "/get"))]


async def new_mix(run: Run) -> Sequence[float]:
    """Health checks, and then real calls. There are at most 20 a second, which 4 workers serve."""
    run.reply = lambda path: Reply(0.003 if path == "health" else 0.15)
    checks = 25.0
    stream = lambda: "/get/health" if run.now < checks else "/get/a"  # noqa: E731
    await run.traffic(checks + 40, (stream, run.rate))
    return [percent(visit.is_refused for visit in run.between(checks, inf, "/get"))]


async def starved_loop(run: Run) -> Sequence[float]:
    traffic = asyncio.create_task(run.traffic(55, (lambda: "/get-async", run.rate)))
    await asyncio.sleep(25)
    await run.visit("/starve")
    await traffic
    return [int((await run.visit("/incidents", 30)).body)]


async def too_many_visitors(run: Run) -> Sequence[float]:
    seconds, capacity = 30, run.rate / 1.8
    levels = cycle(["low", "normal", "normal", "low", "critical"])
    page = run.shape.workers / capacity
    await run.traffic(seconds, (lambda: f"/busy/{next(levels)}?seconds={page}", run.rate))
    in_time = sum(visit.is_served for visit in run.between(10, seconds, "/busy"))
    low, critical = (served(run.between(10, inf, f"/busy/{each}")) for each in ("low", "critical"))
    return 100 * in_time / (capacity * (seconds - 10)), critical - low


_OTHERS = "other pages served within 3 s, %"
_HANG = [Row(_OTHERS, least=95), Row("seconds from healing until every call is served", most=35)]
_PRIORITIES = {f"/busy/{level}": (level, level) for level in ("low", "critical")}
SCENES = {
    "hang": Scene(partial(hang, timeout=0), _HANG),
    "hang-60s-timeout": Scene(partial(hang, timeout=60), _HANG),
    "40-times-slower": Scene(partial(slowdown, times=40), [Row(_OTHERS, least=90)]),
    "100-times-slower": Scene(partial(slowdown, times=100), [Row(_OTHERS, least=90)]),
    "full": Scene(
        full,
        [Row("calls refused", most=0), Row("throughput, %", least=95, is_relative=True)],
        rates=[30],
    ),
    "sdks": Scene(
        sdk_refusals,
        [Row("the slowest SDK's median refusal, ms", most=50), Row(_OTHERS, least=95)],
        uses_sdks=True,
    ),
    "outer-breaker": Scene(
        outer_breaker, [Row("seconds until it refuses", most=20)], uses_sdks=True
    ),
    "one-endpoint": Scene(one_endpoint, [Row("the healthy endpoint's calls refused, %", most=5)]),
    "recovery": Scene(recovery, [Row("the next minute's calls served, %", least=85)]),
    "new-mix": Scene(new_mix, [Row("real calls refused, %", most=1)], ADAPTIVE, rates=(1, 20)),
    "starved-loop": Scene(
        starved_loop,
        [Row("incidents", most=0)],
        ADAPTIVE,
        shapes=[Shape("4 ASGI", 4, "-w4 -kasgi --asgi-lifespan=off", "asgi")],
    ),
    "too-many-visitors": Scene(
        too_many_visitors,
        [
            Row("served within 3 s, % of capacity", least=85),
            Row("critical pages served, points above low ones", least=50),
        ],
        {"MAX_QUEUE_TIME": "1s", "ROUTES": _PRIORITIES},
        rates=[30],
    ),
}
