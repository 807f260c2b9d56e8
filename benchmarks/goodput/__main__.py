"""Print each incident's score in each fleet shape, and exit with 1 if one misses its target.

Arguments: `tuning` for the scenes that the constants were chosen on, `ours` to leave out the
peers, `extremes` to add the ends of the range, `serial` to use one core, and the names of
incidents to run only those. `unseen` runs the incidents and scenes of unseen.py instead.
"""

import logging
import sys
from multiprocessing import Pool
from statistics import mean

from benchmarks.goodput import simulation
from benchmarks.goodput.contenders import CONTENDERS, PEERS
from benchmarks.goodput.scenes import EXTREMES, INCIDENTS, REPORTED, TUNING, Scene
from benchmarks.goodput.simulation import Result
from benchmarks.goodput.unseen import UNSEEN, UNSEEN_INCIDENTS

# For an outage: the least score of the plain breaker, and the most calls that each may send.
PLAIN_MUST, PLAIN_SENDS, ADAPTIVE_SENDS = 90, 3, 5
MOST_HARM = 3  # Points by which adaptive control may score under no breaker, in any one scene.
EVERY_INCIDENT = INCIDENTS | UNSEEN_INCIDENTS
Run = tuple[Scene, str, str]  # With the names of an incident and a contender.
Results = dict[Run, Result]


def _run(run: Run) -> Result:
    logging.disable(logging.CRITICAL)
    scene, name, who = run
    return simulation.run(scene, EVERY_INCIDENT[name], who)


def _gain(results: Results, scene: Scene, name: str) -> float:
    """Return the points by which adaptive control beats no breaker."""
    return results[scene, name, "adaptive"].score - results[scene, name, "none"].score


def _print_row(results: Results, name: str, alike: list[Scene], contenders: list[str]) -> bool:
    """Print the means over the scenes of one fleet shape, and tell whether a target is missed."""
    incident = EVERY_INCIDENT[name]
    score = {who: mean(results[s, name, who].score for s in alike) for who in contenders}
    sent = {who: mean(results[s, name, who].reached for s in alike) for who in contenders}
    checks = {f"adaptive scores under {incident.must}": score["adaptive"] < incident.must}
    for scene in alike:
        harm = -_gain(results, scene, name)
        checks[f"adaptive is {harm:.1f} under no breaker with {scene}"] = harm > MOST_HARM
    notes = []
    if incident.is_dead:
        checks[f"plain scores under {PLAIN_MUST}"] = score["plain"] < PLAIN_MUST
        checks[f"plain sends over {PLAIN_SENDS}%"] = sent["plain"] > PLAIN_SENDS
        checks[f"adaptive sends {ADAPTIVE_SENDS}% or more"] = sent["adaptive"] >= ADAPTIVE_SENDS
        notes.append(f"sent {sent['plain']:.1f}%, {sent['adaptive']:.1f}%")
    notes += [f"MISSED: {text}" for text, is_missed in checks.items() if is_missed]
    best = max((score[who] for who in PEERS if who in score), default=float("nan"))
    print(
        f"{incident.title:42}{alike[0].processes:9}{score['none']:6.0f}{best:11.0f}"
        f"{score['plain']:7.0f}{score['adaptive']:10.1f} ",
        *notes,
        flush=True,
    )
    return any(checks.values())


def _print_scenes(title: str, results: Results, runs: list[tuple[Scene, str]]) -> None:
    print(f"\n{title}, and no breaker:")
    for scene, name in runs:
        ours, none = (results[scene, name, who].score for who in ("adaptive", "none"))
        print(f"{ours:6.1f}{none:7.1f}  {EVERY_INCIDENT[name].title}: {scene}")


def main(arguments: list[str]) -> int:
    scenes = TUNING if "tuning" in arguments else REPORTED
    scenes, incidents = (UNSEEN, UNSEEN_INCIDENTS) if "unseen" in arguments else (scenes, INCIDENTS)
    extremes = EXTREMES if "extremes" in arguments else []
    names = [name for name in incidents if name in arguments] or list(incidents)
    contenders = [who for who in CONTENDERS if "ours" not in arguments or who not in PEERS]
    results: Results = {}
    has_missed = False
    print(f"{'':42}processes  none  best peer  plain  adaptive")
    with Pool(1 if "serial" in arguments else None) as pool:
        for name in names:
            runs = [(scene, name, who) for who in reversed(contenders) for scene in scenes]
            runs += [(scene, name, who) for who in ("adaptive", "none") for scene in extremes]
            results.update(zip(runs, pool.map(_run, runs, 1), strict=True))
            for processes in sorted({scene.processes for scene in scenes}):
                alike = [scene for scene in scenes if scene.processes == processes]
                has_missed |= _print_row(results, name, alike, contenders)

    every = [(scene, name) for name in names for scene in scenes]
    targeted = [run for run in every if EVERY_INCIDENT[run[1]].must]
    lowest = sorted(targeted, key=lambda run: results[run[0], run[1], "adaptive"].score)
    _print_scenes("Adaptive control's lowest scores", results, lowest[:5])
    least_gain = sorted(every, key=lambda run: _gain(results, *run))
    _print_scenes("Where it gains least", results, least_gain[:5])
    if extremes:
        ends = [(scene, name) for scene in extremes for name in names]
        _print_scenes("At the ends of the range, which have no target", results, ends)
    return has_missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
