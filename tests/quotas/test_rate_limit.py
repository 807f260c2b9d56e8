"""`rate_limit` in one worker, on the fake clock."""

import asyncio
import pickle

import pytest
import requests

from cb_core import ConfigError, Parked, RateLimitedError, RejectedError, park, priority
from cb_core.control_room import cli
from tests.quotas.fleet import CountingStore, TooMany
from tests.support.calls import Down


def passed(call, times):
    count = 0
    for _ in range(times):
        try:
            call()
            count += 1
        except RateLimitedError:
            pass
    return count


def limited(breakers, limit, **options):
    return breakers.protect("api", rate_limit=limit, **options)(lambda *args: "sent")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((text, "100/s") for text in ("100/s", " 100 PER Second ", "100 / 1s", "100 calls a sec")),
        *(("6000/min", "6000/m"), ("100/10s", "100/10s"), ("5 per 2 hours", "5/2h")),
        *(("10000/day", "10000/d"), ("3/15m", "3/15m"), (" Auto", "auto"), ("off", None)),
    ],
)
def test_it_is_read_as_people_type_it(breakers, given, meant):
    assert breakers.get("api", rate_limit=given).status().policy.rate_limit == meant


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *((each, "such as 100/s") for each in (100, "100", "", True, "fast")),
        *(("0/s", "allow some"), ("-1/s", "from 1"), ("0.5/s", "whole number")),
        *(("1,000/s", "comma"), ("5/100ms", "from 1s"), ("5/month", "30d")),
    ],
)
def test_a_mistake_is_named(breakers, given, words):
    with pytest.raises(ConfigError, match=f"rate_limit.*{words}"):
        breakers.get("api", rate_limit=given)


@pytest.mark.parametrize(("limit", "calls", "period"), [("10/m", 10, 60), ("300/h", 300, 3600)])
def test_all_of_it_can_be_used_at_once_and_again_a_period_later(
    breakers, clock, limit, calls, period
):
    call = limited(breakers, limit)
    assert passed(call, 2 * calls) == calls
    error = pytest.raises(RateLimitedError, call).value
    assert isinstance(error, RejectedError) and limit in str(error)
    assert error.retry_after == pytest.approx(period, rel=0.02)
    assert type(pickle.loads(pickle.dumps(error))) is RateLimitedError
    clock.advance(0.95 * period)
    assert passed(call, 5) == 0
    clock.advance(0.07 * period)
    assert passed(call, 2 * calls) == calls
    status = breakers.control.status("api")
    assert (status.state, status.failures, status.quota_used) == ("closed", 0, 1)


def test_every_kind_of_call_spends_it(breakers, mount, server):
    breaker = breakers.get("api", rate_limit="5/m")

    @breakers.protect("api")
    async def coroutine(): ...

    @breakers.protect("api")
    def generator():
        yield

    def block():
        with breaker:
            pass

    session = mount("api")
    calls = [block, lambda: breaker.call(str), lambda: asyncio.run(coroutine())]
    calls += [lambda: list(generator()), lambda: session.get(server.url + "/200")]
    assert [passed(call, 1) for call in calls * 2] == [1] * 5 + [0] * 5
    pytest.raises(requests.ConnectionError, calls[-1])


def test_a_call_waits_for_its_turn_up_to_max_wait(breakers, clock):
    call, began = limited(breakers, "2/10s", max_wait="12s"), clock.monotonic()
    times = [call() and clock.monotonic() - began for _ in range(5)]
    assert times == pytest.approx([0, 0, 10, 10, 20], abs=0.1)
    breakers.control.tune("api", max_wait="5s")
    assert passed(call, 3) == 1 and clock.monotonic() - began < 20.2
    assert breakers.control.status("api").mean_latency == 0


def test_it_does_not_wait_past_a_deadline(breakers, clock):
    call = limited(breakers, "1/10s", max_wait="1m", deadline="2s")
    assert passed(call, 2) == 1


def test_each_key_has_its_own(breakers):
    call = limited(breakers, "2/m", key=lambda tenant: tenant)
    assert [passed(lambda t=tenant: call(t), 5) for tenant in "ab"] == [2, 2]
    assert [each.quota_used for each in breakers.control.statuses()] == [None, 1, 1]


def test_an_operator_sets_changes_and_lifts_it(breakers):
    call = breakers.protect("api")(lambda: "")
    for limit, more in [("3/m", 3), ("5/m", 2), ("2/m", 0), ("off", 20)]:
        breakers.control.tune("api", rate_limit=limit)
        assert passed(call, 20) == more


def test_shadow_mode_only_counts(breakers, clock):
    call, began = limited(breakers, "3/m", shadow=True, max_wait="5s"), clock.monotonic()
    assert passed(call, 10) == 10 and clock.monotonic() == began
    assert breakers.control.status("api").shadow_rejections == 7


def test_a_call_inside_one_of_its_own_breaker_is_not_charged_twice(breakers):
    inner = limited(breakers, "6/m")
    once, twice = breakers.protect("api")(inner), breakers.protect("api")(lambda: inner() + inner())
    assert passed(once, 2) + passed(twice, 5) == 2 + 2


def test_a_retry_spends_it_and_the_caller_gets_the_last_failure(breakers):
    tries = []

    @breakers.protect("api", rate_limit="2/m", retries=5)
    def call():
        tries.append(1)
        raise Down

    pytest.raises(Down, call)
    assert len(tries) == 2


def test_calls_over_it_are_parked_and_their_replays_keep_to_it(breakers, clock):
    sent = []
    fallback = park(name="send", order_by=None)
    send = breakers.protect("api", rate_limit="4/10s", fallback=fallback)(
        lambda n: sent.append((n, clock.monotonic()))
    )
    assert [isinstance(send(n), Parked) for n in range(16)] == [False] * 4 + [True] * 12
    done = breakers.control.replay()
    assert (done.delivered, done.failed, done.left) == (12, 0, 0)
    assert [n for n, _ in sent] == list(range(16))
    assert all(later - at >= 10 for (_, at), (_, later) in zip(sent, sent[4:], strict=False))


def test_low_calls_leave_some_for_those_that_have_been_coming(breakers):
    call = limited(breakers, "20/m")
    assert passed(call, 4) == 4
    with priority("low"):
        assert passed(call, 50) == 12
    assert passed(call, 10) == 4


def test_a_restart_gives_no_fresh_burst_and_loses_no_permit(make_registry, tmp_path):
    def job(calls):
        breakers = make_registry(f"sqlite:///{tmp_path}/breakers.db")
        count = passed(limited(breakers, "100/m"), calls)
        breakers.close()
        return count

    assert [job(1), job(60), job(60), job(1)] == [1, 60, 39, 0]


def test_a_breaker_without_it_never_reads_a_quota(make_registry, clock):
    breakers = make_registry(store := CountingStore(clock))
    assert passed(breakers.protect("api")(lambda: ""), 100) == 100 and store.trips == 0


def test_without_a_store_from_the_start_it_is_still_a_limit(make_registry, clock, caplog):
    (store := CountingStore(clock)).is_down = True
    assert passed(limited(make_registry(store), "10/m"), 30) == 10
    assert caplog.text.count("each worker keeps to its share") == 1


def test_it_is_shown(breakers, capsys):
    passed(limited(breakers, "8/m"), 2)
    cli.main(["list"], breakers)
    assert "Quota: 25% of 8/m in use." in capsys.readouterr().out


class TestA429:
    @pytest.fixture(params=["response", "exception"])
    def call(self, request, breakers, mount, server):
        session = mount("api")

        @breakers.protect("api")
        def raising(status):
            if status == 429:
                raise TooMany({})

        def call(status):
            if request.param == "response":
                return session.get(f"{server.url}/{status}")
            return pytest.raises(TooMany, raising, status) if status == 429 else raising(status)

        return call

    def test_is_counted_apart_and_is_not_available(self, call, breakers, capsys):
        for status in [200, 429] * 30:
            call(status)
        status, [report] = breakers.control.status("api"), breakers.control.report("api")
        assert (status.state, status.failures, status.throttled) == ("closed", 0, 30)
        assert (report.availability, report.throttled) == (0.5, 30)
        cli.main(["list"], breakers)
        assert "answered 50% of calls with 429" in capsys.readouterr().out

    def test_that_is_a_failure_counts_once(self, call, breakers):
        breakers.control.tune("api", failure_statuses="429")
        call(200), call(429)
        [report] = breakers.control.report("api")
        assert (report.calls, report.failed, report.throttled) == (2, 1, 0)
