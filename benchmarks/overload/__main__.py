"""Print each scene's figures beside the others', and exit with 1 if one of ours is a miss."""

import argparse
import asyncio
import sys
import time
from collections.abc import Sequence
from itertools import product
from math import inf, isnan, nan

from benchmarks.overload.rig import Run, Shape
from benchmarks.overload.scenes import SCENES, Row, Scene

OURS, NONE, PEERS = "breakerboard", "none", ("circuitbreaker", "interlock-cb")
# Sites run side by side, while they have no more requests a second than this in all.
MOST_REQUESTS = 320
_IDLE_SITE = 8  # Counts as so many.


class Machine:
    """Keeps the sites from taking each other's processor time."""

    def __init__(self) -> None:
        self._load, self._changed, self._starting = 0.0, asyncio.Condition(), asyncio.Lock()

    async def play(self, scene: Scene, shape: Shape, rate: float, who: str) -> Sequence[float]:
        run, load = Run(shape, rate), rate + _IDLE_SITE
        site = run.site(who, scene.settings, uses_sdks=scene.uses_sdks)
        async with self._starting:
            async with self._changed:
                await self._changed.wait_for(lambda: self._load + load <= MOST_REQUESTS)
            self._load += load
            await site.__aenter__()
        try:
            await asyncio.sleep(2)  # gunicorn pauses between its forks.
            run.began = time.monotonic()
            return await scene.play(run)
        finally:
            await site.__aexit__(None, None, None)
            async with self._changed:
                self._load -= load
                self._changed.notify_all()


def show(figure: float) -> str:
    return "-" if isnan(figure) else f"{figure:.0f}" if figure >= 10 else f"{figure:.2g}"


def judge(row: Row, figures: dict[str, float]) -> tuple[str, bool]:
    """Return the row's line, and whether ours is within its limit."""
    if row.is_relative:
        figures = {who: 100 * figure / figures[NONE] for who, figure in figures.items()}
    is_met = row.least <= figures[OURS] <= row.most
    limit = f"at least {row.least}" if row.most == inf else f"at most {row.most}"
    of_peers = [figures[peer] for peer in PEERS if not isnan(figures.get(peer, nan))]
    best = (max if row.most == inf else min)(of_peers, default=nan)
    ours = f"{show(figures[OURS])} ({limit}: {'met' if is_met else 'MISSED'})"
    others = f"no breaker {show(figures.get(NONE, nan))}, best peer {show(best)}"
    return f"{row.title}: {ours}; {others}", is_met


async def cell(machine: Machine, name: str, shape: Shape, rate: float, *, alone: bool) -> bool:
    scene, who = SCENES[name], [OURS, NONE, *PEERS]
    if alone:
        who = [OURS, NONE] if any(row.is_relative for row in scene.rows) else [OURS]
    results = await asyncio.gather(*(machine.play(scene, shape, rate, each) for each in who))
    verdicts = [
        judge(row, dict(zip(who, figures, strict=True)))
        for row, *figures in zip(scene.rows, *results, strict=True)
    ]
    for line, _ in verdicts:
        print(f"{name}, {shape.title}, {rate:g}/s: {line}", flush=True)
    return all(is_met for _, is_met in verdicts)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(SCENES)}; all by default")
    parser.add_argument("--alone", action="store_true", help="run only what the limits need")
    arguments, machine = parser.parse_args(), Machine()
    cells = [
        cell(machine, name, shape, rate, alone=arguments.alone)
        for name in arguments.scenes or SCENES
        for shape, rate in product(SCENES[name].shapes, SCENES[name].rates)
    ]
    return not all(await asyncio.gather(*cells))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
