"""`suggest`, on seeded histories. The same calls are then made again under what it proposed."""

import heapq
import json
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from random import Random
from typing import NamedTuple

import pytest

from cb_core import Registry, RejectedError
from cb_core.circuit.counts import Counts, histogram_of, merged_histograms
from cb_core.control_room import cli
from cb_core.features.history import Recorder
from cb_core.testing import FakeClock
from cb_core.worker.meter import Counted, Subject
from tests.support.calls import Down, succeed
from tests.support.stores import FaultyStore


class Call(NamedTuple):
    at: float
    took: float
    fails: bool
    incident: int | None


class Story(NamedTuple):
    minutes: int
    per_minute: float
    median: float
    spread: float = 0.4
    failing: float = 0.002
    incidents: tuple = ()  # Each one's first minute, minutes, slowdown and share of failures.

    def calls(self, seed=1):
        chance, at = Random(seed), 0.0
        while (at := at + chance.expovariate(self.per_minute / 60)) < 60 * self.minutes:
            now = (n for n, (a, b, *_) in enumerate(self.incidents) if a <= at / 60 < a + b)
            number = next(now, None)
            slowdown, failing = (1, self.failing) if number is None else self.incidents[number][2:]
            took = slowdown * self.median * chance.lognormvariate(0, self.spread)
            yield Call(at, took, chance.random() < failing, number)


STORIES = {
    "steady": Story(40, 150, 0.08, incidents=((10, 2, 60, 0), (25, 2, 1, 0.4))),
    "long tail": Story(40, 150, 0.2, spread=1, incidents=((20, 3, 100, 0),)),
    "noisy": Story(40, 150, 0.3, failing=0.05, incidents=((20, 2, 1, 0.7),)),
    "slow and busy": Story(20, 400, 6, incidents=((16, 2, 12, 0),)),
    "in hours": Story(360, 25, 0.1, incidents=((70, 5, 50, 0), (200, 5, 1, 0.6))),
    "in days": Story(10 * 1440, 0.4, 0.1, incidents=((3000, 60, 80, 0), (9000, 60, 1, 1))),
    "ends in an incident": Story(40, 150, 0.05, incidents=((36, 4, 40, 0),)),
}


@pytest.fixture(autouse=True)
def midnight(clock):
    clock._began = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


def record(breakers, clock, story, name="a"):
    """Give the recorder the story's calls, a minute at a time."""
    worker, minutes = breakers._worker(), {}
    for call in story.calls():
        minutes.setdefault(call.at // 60, []).append(call)
    breakers.control.statuses()
    for number, (minute, calls) in enumerate(minutes.items()):
        clock.advance(60 * minute - clock.monotonic())
        took = [call.took for call in calls]
        counts = Counts(len(calls), sum(call.fails for call in calls), seconds=sum(took))
        durations = merged_histograms(histogram_of([each]) for each in took)
        with worker.locked():
            Recorder.of(worker).on_entry(Counted(Subject(name), worker.now(), counts, durations))
        if number % 200 == 199:
            breakers.control.failures()  # It folds what was recorded.


def enforce(story, fields):
    """Make the story's calls under a policy, and give each that was refused or cut short."""
    clock, running = FakeClock(), []
    timeout, slots = fields["timeout"], fields["max_concurrent"]
    circuit = {key: fields[key] for key in ("slow_call", "failure_rate")}
    breaker = Registry(clock=clock).get("a", jitter=0, **circuit)
    for call in story.calls():
        while running and running[0][0] <= call.at:
            ends, _, permit, fails = heapq.heappop(running)
            clock.advance(max(0, ends - clock.monotonic()))
            permit.failure(Down()) if fails else permit.success()
        clock.advance(max(0, call.at - clock.monotonic()))
        is_stopped = True
        if len(running) < slots:
            with suppress(RejectedError):
                permit, is_stopped = breaker.acquire(), call.took > timeout
                ends = call.at + min(call.took, timeout)
                heapq.heappush(running, (ends, call.at, permit, call.fails or is_stopped))
        if is_stopped:
            yield call


@pytest.mark.slow
@pytest.mark.parametrize("name", STORIES)
def test_it_spares_healthy_calls_and_catches_each_incident(breakers, clock, name):
    story = STORIES[name]
    record(breakers, clock, story)
    suggestion = breakers.control.suggest(" A ")
    assert [*suggestion.fields] == ["timeout", "slow_call", "failure_rate", "max_concurrent"]
    assert suggestion.reasons.keys() == suggestion.fields.keys()
    assert "around incidents" in suggestion.summary

    def is_healthy(call):
        """An incident's last cool-down outlasts it, whatever the thresholds are."""
        return not any(a <= call.at / 60 < a + b + 2 for a, b, *_ in story.incidents)

    calls, stopped = list(story.calls()), list(enforce(story, suggestion.fields))
    assert sum(map(is_healthy, stopped)) < 0.001 * sum(map(is_healthy, calls))
    for number, (_, _, slowdown, _) in enumerate(story.incidents):
        hit, made = (sum(call.incident == number for call in each) for each in (stopped, calls))
        # One call in minutes comes after any cool-down, so a quiet breaker refuses few.
        # Where only some calls fail, probes are cheap and often close the circuit again.
        least = 0.15 if slowdown == 1 else 0.4
        assert hit > least * made or (story.per_minute < 1 and slowdown == 1)


@pytest.mark.parametrize("story", [Story(0, 1, 0.1), Story(30, 20, 0.1), Story(3, 600, 0.1)])
def test_with_too_little_history_it_says_so_and_proposes_nothing(breakers, clock, story):
    record(breakers, clock, story)
    suggestion = breakers.control.suggest("a")
    assert (suggestion.fields, suggestion.reasons) == ({}, {})
    assert f"Too little history to suggest anything: {len([*story.calls()]):,} calls" in (
        suggestion.summary
    )


@pytest.mark.slow
def test_a_dependency_that_has_become_slower_for_good_is_not_cut_off(breakers, clock):
    record(breakers, clock, Story(600, 8, 0.05, incidents=((510, 90, 40, 0),)))
    assert breakers.control.suggest("a").fields["timeout"] > 4


def test_no_failure_rate_is_proposed_where_most_calls_always_fail(breakers, clock):
    record(breakers, clock, Story(12, 100, 0.1, failing=0.7))
    suggestion = breakers.control.suggest("a")
    assert "failure_rate" not in suggestion.fields
    assert "no failure_rate is safe" in suggestion.summary


def test_slots_are_shared_out_among_the_workers(make_registry, clock):
    first, second = (make_registry(store) for store in [FaultyStore(clock)] * 2)
    record(first, clock, Story(12, 100, 30))
    alone = first.control.suggest("a").fields["max_concurrent"]
    for worker in (first, second):
        succeed(worker.get("a"), 5)
    clock.advance(1)
    second.control.statuses()
    shared = first.control.suggest("a")
    assert 0.5 * alone < shared.fields["max_concurrent"] < 0.7 * alone
    assert "one process now makes 50% of the calls" in shared.reasons["max_concurrent"]


@pytest.mark.parametrize("options", [{}, {"timeout": 30}])
def test_the_command_prints_a_tune_that_is_taken(breakers, clock, capsys, options):
    breakers.get("my api", **options)
    record(breakers, clock, Story(12, 100, 0.1), "my api")
    suggestion = breakers.control.suggest("my api")
    assert suggestion.needs_code == (() if options else ("timeout",))
    assert cli.main(["suggest", "My API", "--json"], breakers) == 0
    assert json.loads(capsys.readouterr().out)["fields"] == suggestion.fields
    assert cli.main(["suggest"], breakers) == 0
    printed = capsys.readouterr().out
    assert all(reason in printed for reason in suggestion.reasons.values())
    assert breakers.control.status("my api").tuned == ()
    assert cli.main(shlex.split(printed.partition("To apply them: ")[2]), breakers) == 0
    status = breakers.control.status("my api")
    tuned = {key: getattr(status.policy, key) for key in status.tuned}
    assert tuned == {k: v for k, v in suggestion.fields.items() if options or k != "timeout"}


def test_a_rehearsal_changes_no_suggestion(make_registry, clock):
    breakers = make_registry(allow_injection=True)
    breakers.get("a")
    record(breakers, clock, Story(12, 100, 0.1))
    clock.advance(60)
    before = breakers.control.suggest("a")
    breakers.control.inject("a", error="OSError", latency=3, duration=30)
    with suppress(OSError):
        breakers.get("a").call(int)
    assert before.fields and breakers.control.suggest("a") == before
