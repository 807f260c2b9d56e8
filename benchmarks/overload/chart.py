"""Put one site through one hang with each library, and draw the README's chart.

It exits with 1 if under 95% of the other pages are served with Breakerboard.
"""

import asyncio
import sys
import time
from math import inf
from pathlib import Path

from benchmarks.overload.rig import Reply, Run
from benchmarks.overload.scenes import BEFORE, SHAPES, incident, served

CHART = Path(__file__).parents[2] / "docs" / "hang.svg"
OURS, NONE = "breakerboard", "none"
HANG, AFTER, STEP = 40, 35, 2.5  # Seconds. The chart has a point for each step.
END = BEFORE + HANG + AFTER
RATE = 10  # Visits a second, to the page that calls the dependency and again to the others.

WIDTH, HEIGHT = 720, 250
LEFT, RIGHT, TOP, BOTTOM = 50, 700, 60, 215  # Of the plot.


async def play(who: str, timeout: float) -> Run:
    run = Run(SHAPES[0], RATE)
    async with run.site(who, {}, uses_sdks=False):
        await asyncio.sleep(10)  # Until every site has started.
        run.began = time.monotonic()
        incident(run, Reply(inf), HANG)
        calls = (lambda: f"/get/a?timeout={timeout}", RATE)
        await run.traffic(END, calls, (lambda: "/other", RATE))
    return run


def x(seconds: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * seconds / END, 1)


def y(percent: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * percent / 100, 1)


def text(at_x: float, at_y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}" {style}>{words}</text>'


def line(run: Run, style: str) -> str:
    starts = [STEP * step for step in range(int(END / STEP))]
    shares = [(at + STEP / 2, served(run.between(at, at + STEP, "/other"))) for at in starts]
    points = " ".join(f"{x(at)},{y(share)}" for at, share in shares)
    return f'<polyline points="{points}" fill="none" stroke-width="3" {style}/>'


def draw(ours: Run, none: Run) -> str:
    title = "Share of a site's other pages that answer within 3 s, while one API hangs"
    middle, start, end = x(BEFORE + HANG / 2), x(BEFORE), x(BEFORE + HANG)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"',
        f'  font-family="sans-serif" font-size="13" fill="#333"><title>{title}</title>',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        text(LEFT, 20, title, "start", 'font-size="15" font-weight="bold"'),
        f'<rect x="{start}" y="34" width="{end - start:.1f}" height="{BOTTOM - 34}" fill="#eee"/>',
        text(middle, 49, "The API hangs"),
    ]
    for percent in (0, 50, 100):
        parts.append(f'<path d="M{LEFT} {y(percent)}H{RIGHT}" stroke="#ccc"/>')
        parts.append(text(LEFT - 8, y(percent) + 4, f"{percent}%", "end"))
    parts += [text(x(at), BOTTOM + 20, f"{at} s") for at in range(0, int(END) + 1, 15)]
    parts += [
        line(none, 'stroke="#b3261e" stroke-dasharray="7 4"'),
        line(ours, 'stroke="#1b7837"'),
        text(middle, y(100) + 20, "With Breakerboard", style='fill="#1b7837" font-weight="bold"'),
        text(middle, y(0) - 10, "Without", style='fill="#b3261e" font-weight="bold"'),
    ]
    return "\n".join([*parts, "</svg>\n"])


async def main() -> int:
    cases = [(who, t) for t in (0, 2) for who in (OURS, NONE, "pybreaker", "interlock-cb")]
    runs = dict(zip(cases, await asyncio.gather(*(play(*case) for case in cases)), strict=True))
    shares = {
        case: served(run.between(BEFORE, BEFORE + HANG, "/other")) for case, run in runs.items()
    }
    for (who, timeout), share in shares.items():
        limit = f"a timeout of {timeout} s" if timeout else "no timeout"
        print(f"{who}, {limit}: {share:.0f}% of other pages served during the hang")
    CHART.write_text(draw(runs[OURS, 0], runs[NONE, 0]))
    return any(share < 95 for (who, _), share in shares.items() if who == OURS)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
