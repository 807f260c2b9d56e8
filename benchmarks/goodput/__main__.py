"""Print each incident's score in each fleet shape, and exit with 1 if one misses its target.

Arguments: `tuning` for the scenes that the constants were chosen on, `ours` to leave out the
peers, and the names of incidents to run only those.
"""

import logging
import sys
from multiprocessing import Pool
from statistics import mean

from benchmarks.goodput import simulation
from benchmarks.goodput.contenders import CONTENDERS, PEERS
from benchmarks.goodput.scenes import EXTREMES, INCIDENTS, REPORTED, TUNING, Scene
from benchmarks.goodput.simulation import Result

# For an outage: the least score of the plain breaker, and the most calls that each may send.
PLAIN_MUST, PLAIN_SENDS, ADAPTIVE_SENDS = 90, 3, 5
Run = tuple[Scene, str, str]


def _run(run: Run) -> Result:
    logging.disable(logging.CRITICAL)
    return simulation.run(run[0], INCIDENTS[run[1]], run[2])


def _misses(name: str, score: dict[str, float], sent: dict[str, float]) -> list[str]:
    checks = {
        f"adaptive scores under {INCIDENTS[name].must}": score["adaptive"] < INCIDENTS[name].must
    }
    if INCIDENTS[name].is_dead:
        checks[f"plain scores under {PLAIN_MUST}"] = score["plain"] < PLAIN_MUST
        checks[f"plain sends over {PLAIN_SENDS}%"] = sent["plain"] > PLAIN_SENDS
        checks[f"adaptive sends {ADAPTIVE_SENDS}% or more"] = sent["adaptive"] >= ADAPTIVE_SENDS
    return [text for text, is_missed in checks.items() if is_missed]


def main(arguments: list[str]) -> int:
    scenes, extremes = (TUNING, []) if "tuning" in arguments else (REPORTED, EXTREMES)
    names = [name for name in INCIDENTS if name in arguments] or list(INCIDENTS)
    contenders = [who for who in CONTENDERS if "ours" not in arguments or who not in PEERS]
    results: dict[Run, Result] = {}
    misses = 0
    print(f"{'':42}processes  none  best peer  plain  adaptive")
    with Pool() as pool:
        for name in names:
            runs = [(scene, name, who) for who in reversed(contenders) for scene in scenes]
            runs += [(scene, name, "adaptive") for scene in extremes]
            results.update(zip(runs, pool.map(_run, runs, 1), strict=True))
            for processes in sorted({scene.processes for scene in scenes}):
                alike = [scene for scene in scenes if scene.processes == processes]
                score, sent = (
                    {who: mean(results[s, name, who][n] for s in alike) for who in contenders}
                    for n in (0, 1)
                )
                best = max((score[who] for who in PEERS if who in score), default=float("nan"))
                missed = _misses(name, score, sent)
                misses += len(missed)
                notes = [f"sent {sent['plain']:.1f}%, {sent['adaptive']:.1f}%"] * INCIDENTS[
                    name
                ].is_dead
                print(
                    f"{INCIDENTS[name].title:42}{processes:9}{score['none']:6.0f}{best:11.0f}"
                    f"{score['plain']:7.0f}{score['adaptive']:10.1f} ",
                    *notes,
                    *(f"MISSED: {text}" for text in missed),
                    flush=True,
                )
    for scene in extremes:
        scores = (f"{name} {results[scene, name, 'adaptive'].score:.0f}" for name in names)
        print(f"\n{scene}: {', '.join(scores)}")
    print("\nWhere adaptive control does worst:")
    ours = sorted(
        (result.score, n, str(s))
        for (s, n, who), result in results.items()
        if who == "adaptive" and s in scenes
    )
    for worst, name, where in ours[:6]:
        print(f"{worst:6.1f}  {INCIDENTS[name].title}: {where}")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
