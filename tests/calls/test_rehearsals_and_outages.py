"""A rehearsal touches only the workers that allow it, and never passes for a real outage."""

from contextlib import closing, suppress

import pytest
import requests

from cb_core import CallFailed, CallRejected, CallTimeoutError, ConfigError, RejectedError
from cb_core.circuit.outcomes import without_text
from cb_core.control_room import cli
from tests.fleet.world import simulate
from tests.support.calls import fail, succeed


@pytest.fixture
def breakers(make_registry):
    return make_registry(allow_injection=True)


def allow_injection(*processes):
    for process in processes:
        worker = process.worker
        worker.context.allows_injection, state = True, worker.states["a"]
        state.configure(state.declaration, state.entry)


def call_in_turn(world, processes, rounds, *, fails=False):
    """Return the processes that refused a call."""
    refusing = set()
    for _ in range(rounds):
        for process in processes:
            with suppress(OSError):
                if not process.call(fails):
                    refusing.add(process)
        world.run(0.25)
    return refusing


def marks(events, kind):
    return [event.injected for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("policy", [{}, {"ramp_up": 20}, {"adaptive": True}], ids=str)
def test_a_worker_that_does_not_allow_it_refuses_nothing(policy):
    with simulate(**policy) as world:
        *willing, other = everyone = world.start_many(5)
        allow_injection(*willing)
        call_in_turn(world, everyone, 4)
        willing[0].control.inject("a", error="OSError", duration=20)
        assert call_in_turn(world, everyone, 40) == set(willing)
        assert world.status().state != "closed"
        assert other not in call_in_turn(world, everyone, 320)
        assert world.status().state == "closed" and world.fleet_said() == []

        call_in_turn(world, everyone, 40, fails=True)  # They are one fleet again.
        assert world.fleet_said()[0] == "open"
        assert all(each.worker.states["a"].report().tally is not None for each in willing)


@pytest.mark.parametrize("name", ["billed", "bill*", ["own", "billed"]], ids=str)
def test_it_is_refused_if_no_caller_of_the_breaker_allows_it(make_registry, tmp_path, name):
    url = f"sqlite:///{tmp_path}/b.db"
    succeed(make_registry(url, service="billing").get("billed"))
    succeed((shop := make_registry(url, allow_injection=True)).get("own"))
    with pytest.raises(
        ConfigError, match=r"No worker allows injection into 'bill.*ALLOW_INJECTION"
    ):
        shop.control.inject(name, error=503, duration=60)
    assert [status.injection for status in shop.control.statuses()] == ["", ""]
    assert shop.control.inject("*", error=503, duration=60) == ["own"]


def test_the_running_workers_decide_and_not_the_command(make_registry, tmp_path):
    url = f"sqlite:///{tmp_path}/b.db"
    succeed((running := make_registry(url)).get("a"))
    (command := make_registry(url, allow_injection=True)).get("a")
    pytest.raises(ConfigError, command.control.inject, "a", error=503, duration=60)
    running.close()
    assert command.control.inject("a", error=503, duration=60) == ["a"]


def test_a_real_outage_during_a_rehearsal_spends_budget(breakers, events):
    breakers.control.inject("a", latency="1ms", duration="1h")
    fail(breaker := breakers.get("a"), 5)
    pytest.raises(RejectedError, breaker.acquire)
    (report,) = breakers.control.report("a")
    assert (report.injected, report.calls, report.availability) == (0, 6, 0)
    assert [each.injected for each in breakers.control.incidents()] == [False]
    assert not any(event.injected for event in events)


def test_a_real_outage_after_a_rehearsal_is_an_incident_of_its_own(breakers, events, clock):
    breakers.control.inject("a", error="OSError", duration=2)
    for _ in range(6):
        pytest.raises((OSError, RejectedError), (breaker := breakers.get("a")).acquire)
    assert [each.injected for each in breakers.control.incidents()] == [True]
    clock.advance(6)
    fail(breaker)
    for _ in range(2):
        clock.advance(1)
        pytest.raises(RejectedError, breaker.acquire)
        incidents = breakers.control.incidents()
    assert {each.injected: each.outcome for each in incidents} == {True: "superseded", False: None}
    assert marks(events, CallRejected) == [True, False, False]
    (report,) = breakers.control.report("a")
    assert (report.injected, report.calls) == (6, 3)
    counts = {each.injected: (each.failed, each.refused) for each in incidents}
    assert counts == {True: (5, 1), False: (1, 2)}


def test_the_time_that_a_rehearsal_keeps_it_open_is_no_outage(breakers, clock):
    def outages():
        (report,) = breakers.control.report("a")
        return report.minutes_open, report.incidents

    breakers.control.inject("a", error="OSError", duration=2)
    for _ in range(6):
        pytest.raises((OSError, RejectedError), (breaker := breakers.get("a")).acquire)
    clock.advance(1)
    assert (breaker.status().state, outages()) == ("open", (0, 0))
    clock.advance(5)
    succeed(breaker, 5)
    assert (breaker.status().state, outages()) == ("closed", (0, 0))


def test_a_keyed_breaker_may_be_rehearsed_if_one_running_worker_allows_it(make_registry, tmp_path):
    url = f"sqlite:///{tmp_path}/b.db"
    for allows in (True, False):
        worker = make_registry(url, allow_injection=allows)
        worker.protect("shards", key=lambda number: number)(lambda number: None)(1)
        worker.control.statuses()
    assert worker.control.inject("shards", error=503, duration=60) == ["shards"]


def test_ending_a_rehearsal_that_is_not_running_says_so_and_tells_nobody(breakers, events, capsys):
    succeed(breakers.get("a"))
    assert cli.main(["uninject", "a"], breakers) == 0
    assert capsys.readouterr().out == "No such rehearsal is running.\n"
    assert (breakers.control.history("a"), events) == ([], [])


def test_an_errors_text_cannot_mark_it(breakers, events):
    with pytest.raises(OSError), breakers.get("a"):
        raise OSError("lost (injected)")
    assert marks(events, CallFailed) == [False]


@pytest.mark.parametrize("stored", ["HTTP 503 (injected)", "OSError: a rehearsal (injected)"])
def test_an_error_that_an_earlier_release_marked_is_still_shown(stored):
    assert without_text(stored) == stored.partition(":")[0]


def test_a_real_hang_after_a_short_delay_is_not_injected(breakers, events, clock):
    breakers.control.inject("a", latency="10ms", duration="1h")
    with pytest.raises(CallTimeoutError), breakers.get("a"):
        clock.advance(3)
        raise CallTimeoutError("a", 3)
    assert marks(events, CallFailed) == [False]


def test_a_rule_that_sheds_during_a_rehearsal_spends_budget(breakers, events):
    breakers.control.inject("a", error=503, duration="1h")
    breakers.control.shed("100%", breakers="a")
    pytest.raises(RejectedError, breakers.get("a").acquire)
    assert marks(events, CallRejected) == [False]
    assert breakers.control.report("a")[0].injected == 0


@pytest.mark.parametrize("error", ["ConnectionError", 503])
def test_an_outer_breaker_neither_opens_nor_spends_budget(breakers, server, error):
    with breakers.instrument({"*": "a"}), closing(requests.Session()) as session:
        fetch = breakers.protect("outer")(lambda: session.get(server.url).raise_for_status())
        fetch()
        breakers.control.inject("a", error=error, duration="1h")
        for _ in range(8):
            pytest.raises(requests.RequestException, fetch)
    assert [breakers.get(name).status().state for name in ("a", "outer")] == ["open", "closed"]
    (report,) = breakers.control.report("outer")
    assert (report.injected, report.availability) == (8, 1)
