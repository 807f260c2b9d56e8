"""One process: what `control.incidents` gives, on each kind of store."""

from contextlib import suppress

import pytest

from cb_core import ConfigError, IncidentEnded, IncidentStarted
from cb_core.stores.base import Page
from cb_core.worker.state import BreakerState
from tests.guards.test_adaptive import traffic
from tests.incidents.conftest import kinds


def outage(breakers, clock, name="payments"):
    """5 calls fail and 7 are refused, a fallback answers 3, and after a reset one works."""

    def charge():
        raise ConnectionError("no route")

    for options, times in [({}, 9), ({"fallback": lambda *_: None}, 3)]:
        protected = breakers.protect(name, shared=False, **options)(charge)
        for _ in range(times):
            with suppress(Exception):
                protected()
    breakers.control.statuses()
    clock.advance(3)
    breakers.control.reset(name, actor="ops", reason="the route is back")
    breakers.get(name).call(int)
    breakers.control.statuses()


@pytest.mark.parametrize("store", ["memory", "sqlite"])
def test_an_incident_has_its_calls_and_what_operators_did(make_registry, clock, tmp_path, store):
    urls = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/b.db"}
    breakers, events = make_registry(urls[store]), []
    breakers.subscribe(
        lambda e: isinstance(e, IncidentStarted | IncidentEnded) and events.append(e)
    )
    outage(breakers, clock, "páy")
    clock.advance(29)
    assert breakers.control.incidents()[0].ended is None
    clock.advance(2)
    (incident,) = breakers.control.incidents()
    assert (incident.failed, incident.refused, incident.fallbacks) == (5, 7, 3)
    assert (incident.name, incident.openings, incident.outcome) == ("páy", 1, "recovered")
    assert incident.duration == pytest.approx(3, abs=0.5)
    breakers.close()
    assert kinds(events) == ["Started", "Ended"]
    assert (events[1].failed, events[1].refused, events[1].fallbacks) == (5, 7, 3)


def test_a_dependency_that_is_overloaded_is_an_incident_under_adaptive_control(breakers, clock):
    breaker = breakers.get("a", adaptive=True)
    traffic(breaker, clock, 5, 0.05)
    assert breakers.control.incidents() == []
    traffic(breaker, clock, 20, 0.05, capacity=20)
    traffic(breaker, clock, 40, 0.05)
    (incident,) = breakers.control.incidents()
    assert (incident.outcome, incident.openings, incident.failed) == ("recovered", 0, 0)
    assert incident.cause.startswith("replies take ")
    assert 10 < incident.duration < 25
    assert incident.refused > 400


def test_its_text_and_counts_outlive_the_historys_minutes(breakers, clock):
    outage(breakers, clock)
    clock.advance(31)
    (first,) = breakers.control.incidents()
    clock.advance(1200)
    outage(breakers, clock)
    clock.advance(31)
    breakers.control.statuses()
    clock.advance(10 * 86400)
    second, kept = breakers.control.incidents("PAY*")
    assert (kept, second.failed) == (first, 5)
    start, end = (f"{at:%Y-%m-%d %H:%M:%S} UTC" for at in (first.started, first.ended))
    assert kept.as_text().splitlines() == [
        f"Incident {first.id}: payments",
        f"Started: {start}",
        f"Ended: {end}. Calls succeed again.",
        "Duration: 3 s",
        "Cause: 5 failures in a row",
        "Last error: ConnectionError",
        "Times the circuit opened: 1",
        "Calls failed: 5",
        "Calls refused: 7",
        "Calls saved by fallbacks: 3",
        "What operators did:",
        f"- {end}: Reset by ops; the route is back",
    ]
    assert breakers.control.incidents(limit="1") == [second]
    assert breakers.control.incidents(period="7d") == breakers.control.incidents("mail") == []
    with pytest.raises(ConfigError, match="period"):
        breakers.control.incidents(period="lately")


@pytest.mark.parametrize("data", ["[", '{"step":60,"totals":[{}],"incident":{"id":7}}'])
def test_a_damaged_page_is_skipped(breakers, clock, caplog, data):
    partition = f"incidents:{int(clock.time() // 86400)}"
    breakers._worker().store.write_pages([Page(partition, "x", data, clock.time() + 60)])
    assert breakers.control.incidents() == []
    assert "is damaged" in caplog.text


def test_a_callers_round_looks_at_few_of_many_incidents_and_all_end(breakers, clock, monkeypatch):
    def trip(name):
        breakers.get(name, failure_threshold=1).acquire().failure()

    for number in range(150):
        trip(f"b{number}")
    looked_at, report = [], BreakerState.report
    with monkeypatch.context() as patch:
        patch.setattr(BreakerState, "report", lambda s: looked_at.append(s.name) or report(s))
        trip("last")
    assert "last" in looked_at and len(looked_at) < 40
    breakers.control.force_close("*")
    clock.advance(31)
    incidents = breakers.control.incidents(limit=200)
    assert [each.outcome for each in incidents] == ["overridden"] * 151
