"""What is recorded of a caller's calls, and what their trouble did to it."""

import asyncio
import json
from contextlib import suppress

import pytest

from cb_core import ConfigError, RejectedError, last_good
from cb_core.calls.runs import Run, current_run
from cb_core.control_room import cli
from cb_core.features.history.callers import MOST_CALLERS
from cb_core.worker import callers
from tests.exposure.conftest import only, table, view
from tests.incidents.conftest import webhook  # noqa: F401
from tests.support.calls import Down, boom

OUTCOMES = ("when_failed", "when_refused")


def stand_in(*args):
    return "stand-in"


def as_block(breakers, work):
    with breakers.get("a"):
        work()


async def as_async_block(breakers, work):
    async with breakers.get("a"):
        work()


def as_generator(breakers, work):
    @breakers.protect("a")
    def items():
        yield work()

    return list(items())


def as_coroutine(breakers, work):
    @breakers.protect("a")
    async def call():
        work()

    asyncio.run(call())


WAYS = {
    "decorator": lambda breakers, work: breakers.protect("a")(work)(),
    "call": lambda breakers, work: breakers.get("a").call(work),
    "block": as_block,
    "async block": lambda breakers, work: asyncio.run(as_async_block(breakers, work)),
    "generator": as_generator,
    "coroutine": as_coroutine,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("policy", [{}, {"max_concurrent": 2}, {"rate_limit": "100/s"}], ids=str)
def test_each_call_is_counted_once_with_its_share_of_the_time(make_registry, clock, way, policy):
    breakers = make_registry(breakers={"a": policy})
    way(breakers, lambda: None)  # It has no caller, and opens the fast path.
    for _ in range(3):
        with view():
            clock.advance(0.06)
            for _ in range(2):
                way(breakers, lambda: clock.advance(0.01))
    row = only(breakers)
    assert (row.caller, row.kind, row.name, row.runs, row.calls) == ("page", "view", "a", 3, 6)
    assert row.time_share == pytest.approx(0.25, abs=0.001)
    assert current_run() is None


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_failures_and_refusals_have_an_outcome_each(breakers, way):
    for _ in range(8):
        with view("bare"):
            way(breakers, boom)
    for _ in range(2):
        with view("careful"), suppress(RejectedError):
            way(breakers, boom)
    assert table(breakers, "calls", *OUTCOMES) == {
        ("bare", "a"): (8, "500", "503"),
        ("careful", "a"): (2, None, "handled"),
    }


def test_after_a_command_calls_look_for_no_caller_again(breakers):
    call = breakers.protect("a")(lambda: None)
    call()
    run = Run("command", lambda: "migrate")
    call()
    run.end()
    assert only(breakers).calls == 1
    assert not callers.expected


def test_calls_side_by_side_take_no_more_than_the_whole(breakers, clock):
    with view():
        permits = [breakers.get("a").acquire() for _ in range(3)]
        clock.advance(1)
        for permit in permits:
            permit.success()
        clock.advance(1)
    assert only(breakers).time_share == 0.5


def test_thousands_of_permits_may_be_held_at_once(breakers):
    with view():
        for permit in reversed([breakers.get("a").acquire() for _ in range(3000)]):
            permit.failure()
    assert table(breakers, "calls", "when_failed") == {("page", "a"): (3000, "handled")}


def test_a_plain_fallback_is_not_credited_with_failures(breakers):
    call = breakers.protect("a", timeout=60, fallback=stand_in)(boom)
    for _ in range(7):
        with view():
            call()
    row = only(breakers)
    assert (row.has_fallback, row.when_failed, row.when_refused) == (True, "500", "fallback")
    assert "answer errors too" in row.advice


def test_a_fallback_whose_result_breaks_the_page_is_no_rescue(breakers):
    call = breakers.protect("a", fallback={Exception: lambda error: None})(boom)
    with view("alone"):
        call().upper()
    with view("beside another"):
        call()
        breakers.get("b").call(boom)
    assert table(breakers, "when_failed") == {
        ("alone", "a"): ("500",),
        ("beside another", "a"): ("fallback",),
        ("beside another", "b"): ("500",),
    }


def test_a_retry_that_succeeds_shows_nothing_of_an_outage(breakers):
    results = iter([boom, int])
    with view():
        breakers.get("a", retries=1).call(lambda: next(results)())
    assert table(breakers, "calls", *OUTCOMES) == {("page", "a"): (2, None, None)}


@pytest.mark.parametrize(
    ("fallback", "expected"),
    [
        ({Exception: stand_in}, (True, "fallback")),
        (stand_in, (False, "500")),
        (last_good(max_age="1h", shared=True), (True, "fallback")),
    ],
)
def test_an_outer_fallback_covers_an_inner_call_if_it_answers_errors(breakers, fallback, expected):
    results = iter([int, boom])
    outer = breakers.protect("outer", fallback=fallback)(
        lambda: breakers.get("inner").call(next(results))
    )
    for _ in range(2):
        with view():
            outer()
    assert table(breakers, "has_fallback", "when_failed")["page", "inner"] == expected


def test_shadow_mode_hurts_nobody(breakers):
    breakers.control.tune("a", shadow=True)
    for _ in range(8):
        with view(), suppress(Down):
            breakers.get("a").call(boom)
    assert table(breakers, "calls", *OUTCOMES) == {("page", "a"): (8, "handled", None)}


def test_a_timeout_counts_only_where_it_can_end_the_call(breakers):
    async def quick(): ...

    timed = breakers.protect("a", timeout=60)(lambda: breakers.get("inner").call(int))
    with view("function"):
        timed()
    with view("block"), breakers.get("a"):
        pass
    with view("coroutine"):
        asyncio.run(breakers.get("a").call_async(quick))
    assert table(breakers, "has_timeout") == {
        ("function", "a"): (True,),
        ("function", "inner"): (True,),
        ("block", "a"): (False,),
        ("coroutine", "a"): (True,),
    }


def test_a_function_has_the_timeout_of_its_client_even_if_it_sometimes_skips_it(
    breakers, mount, server
):
    session = mount("host", default_timeout=None)
    for name, timeouts in {"timed": [5, 0], "mixed": [5, None]}.items():
        for timeout in timeouts:
            with view(name), breakers.get("outer"):
                timeout == 0 or session.get(f"{server.url}/200", timeout=timeout)
    assert table(breakers, "has_timeout") == {
        (name, breaker): (name == "timed",)
        for name in ("timed", "mixed")
        for breaker in ("outer", "host")
    }


def test_a_rehearsal_does_not_take_away_a_timeout(make_registry, mount, server):
    breakers = make_registry(allow_injection=True)
    session = mount("host", on=breakers)
    call = breakers.protect("outer")(lambda: session.get(f"{server.url}/200", timeout=5))
    for name in ("host", "outer"):
        breakers.control.inject(name, error="ConnectionError", duration="1m")
        for _ in range(8):
            with view():
                call()
    assert set(table(breakers, "has_timeout").values()) == {(True,)}


def test_an_operators_timeout_shows_at_once(breakers, clock, mount, server):
    session = mount("host", default_timeout=None)

    def visit():
        clock.advance(1)
        with view():
            session.get(f"{server.url}/200")
        return only(breakers)

    assert visit().advice.endswith("breakers tune host timeout=10s")
    breakers.control.tune("host", timeout="10s")
    assert only(breakers).has_timeout
    clock.advance(600)
    assert visit().has_timeout
    breakers.control.untune("host")
    assert [row.has_timeout for row in breakers.control.exposure(period="5m")] == [False]


def test_a_restart_forgets_nothing_and_a_short_period_shows_a_mend(make_registry, clock, tmp_path):
    def deploy(**options):
        clock.advance(600)
        breakers = make_registry(f"sqlite:///{tmp_path}/store.db")
        with view():
            breakers.get("a", **options).call(boom)
        return breakers, only(breakers)

    deploy()
    breakers, row = deploy(timeout=60, fallback={Exception: stand_in})
    assert (row.calls, row.has_timeout, row.when_failed) == (2, False, "500")
    assert (row.last_call - row.last_problem).total_seconds() == pytest.approx(600, abs=1)
    (row,) = breakers.control.exposure(period="5m")
    assert (row.has_timeout, row.when_failed, row.last_problem) == (True, "fallback", None)
    clock.advance(600)
    assert breakers.control.exposure(period="5m") == []


def test_the_advised_timeout_leaves_room_for_the_slowest_success(breakers, clock):
    with view("export"):
        breakers.get("a").call(clock.advance, 11)
    with view("quick"):
        breakers.get("a").call(int)
    assert ['timeout="33s"' in row.advice for row in breakers.control.exposure()] == [True, True]


def test_an_outage_that_becomes_a_404_is_not_handled(breakers):
    for name, options in {"hides it": {}, "has its own": {"fallback": {Down: stand_in}}}.items():
        with view(name) as run:
            with suppress(Down):
                breakers.get("a", **options).call(boom)
            run.end_with_status(404)
    assert table(breakers, "when_failed") == {
        ("hides it", "a"): ("404",),
        ("has its own", "a"): ("fallback",),
    }


@pytest.mark.parametrize("fallback", [None, stand_in])
def test_a_failure_that_nothing_answers_should_be_rehearsed_as_a_hang(breakers, fallback):
    with view():
        breakers.get("a", timeout=60, fallback=fallback).call(int)
    assert "inject a --error TimeoutError" in only(breakers).advice


def test_the_worst_come_first(breakers):
    options = {
        "fine": {"timeout": 60, "fallback": {Exception: stand_in}},
        "untried": {"timeout": 60},
        "breaks": {"timeout": 60},
        "hangs": {},
    }
    for name, each in options.items():
        with view(name):
            breakers.get(name, **each).call(boom if name in ("fine", "breaks") else int)
    rows = breakers.control.exposure()
    assert [row.caller for row in rows] == ["hangs", "breaks", "untried", "fine"]
    assert [bool(row.advice) for row in rows] == [True, True, True, False]


def test_a_run_that_never_ends_is_listed_meanwhile(breakers, clock):
    with view():
        for _ in range(30):
            breakers.get("a").call(clock.advance, 1)
        row = only(breakers)
        assert (row.runs, row.time_share) == (1, 1)
        assert 19 <= row.calls < 30
    assert (only(breakers).runs, only(breakers).calls) == (1, 30)


def test_a_run_with_very_many_breakers_keeps_few_and_counts_all(breakers):
    with view() as run:
        for number in range(700):
            breakers.get(f"host {number}").call(int)
        assert len(run._uses) <= 201
    assert sum(row.calls for row in breakers.control.exposure()) == 700


def test_callers_past_the_limit_are_pooled(breakers):
    for number in range(MOST_CALLERS + 50):
        with view(f"view {number}"):
            breakers.get("a").call(int)
    calls = table(breakers, "calls")
    assert len(calls) == MOST_CALLERS + 1
    assert calls["(others)", "a"] == (50,)


def test_a_name_is_one_short_line(breakers):
    with view("a\nb\x1b[31m" + "c" * 10_000):
        breakers.get("a").call(int)
    assert only(breakers).caller == ("a b\\x1b[31m" + "c" * 200)[:200]


def test_a_fault_in_recording_fails_no_request(breakers, caplog):
    with view() as run:
        run._find_name = boom
        breakers.get("a").call(int)
        run.end()
    assert "A caller is left out of the exposure" in caplog.text


def test_the_period(breakers, clock):
    with view():
        breakers.get("a").call(int)
    assert only(breakers)
    clock.advance(3 * 86400)
    assert breakers.control.exposure(period="1d") == []
    assert len(breakers.control.exposure(" A ", period=" 7D ")) == 1
    with pytest.raises(ConfigError, match="kept for 30 days"):
        breakers.control.exposure(period="90d")


def test_the_command_and_the_doctor(breakers, clock, capsys):
    def findings():
        cli.main(["doctor", "--json"], breakers)
        found = json.loads(capsys.readouterr().out)
        return [each["name"] for each in found if each["check"] == "timeout"]

    for name, times, options in [("busy", 20, {}), ("quiet", 19, {}), ("ok", 20, {"timeout": 9})]:
        for _ in range(times):
            with view(name):
                breakers.get(name, **options).call(int)
    assert findings() == ["busy"]
    assert cli.main(["exposure", "busy"], breakers) == 0
    line = capsys.readouterr().out.splitlines()[1].split()
    assert line[:8] == ["view", "busy", "busy", "20", "20", "0%", "none", "-"]
    assert cli.main(["exposure", "bussy"], breakers) == 1
    capsys.readouterr()
    clock.advance(601)
    with view("busy"):
        breakers.get("busy", timeout=9).call(int)
    assert findings() == []


def test_an_incident_its_alerts_and_its_text_name_the_pages(make_registry, clock, webhook):  # noqa: F811
    breakers = make_registry(notify=webhook.notify)
    with view("long before"):
        breakers.get("a").call(boom)
    clock.advance(60)
    for _ in range(6):
        with view("checkout"):
            breakers.get("a").call(boom)
    with view("<!channel> product"):
        breakers.get("a", fallback=stand_in).call(boom)
    with view("unharmed"):
        breakers.get("b").call(int)
    (incident,) = breakers.control.incidents()
    assert [(each.caller, each.outcome) for each in incident.hurt] == [
        ("checkout", "500"),
        ("<!channel> product", "fallback"),
    ]
    for seconds in (60, 0, 0, 31):
        clock.advance(seconds)
        breakers.get("a").call(int)
    (incident,) = breakers.control.incidents()
    assert incident.ended
    assert "hurt: checkout (500), <!channel> product (fallback)" in incident.as_text()
    breakers.close()
    assert len(webhook.bodies) == 2
    for body in webhook.bodies:
        assert "checkout (500)" in body["message"]
        assert "product (fallback)" in body["message"]
        assert "<" not in body["message"]


def test_an_incident_pools_the_pages_past_its_limit(breakers):
    for number in range(40):
        with view(f"view {number:02}"):
            breakers.get("a").call(boom)
    (incident,) = breakers.control.incidents()
    assert len(incident.hurt) == 21
    assert [str(each) for each in incident.hurt[::20]] == ["view 00 (500)", "(others) (503)"]
