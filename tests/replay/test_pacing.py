"""Replays neither harm customers nor hammer the dependency."""

from itertools import pairwise

import pytest
import requests

from cb_core import Replayed, park
from cb_core.features.parking import Parking
from cb_core.features.parking.control_room import shortest_pause
from cb_core.operator.context import Operator
from cb_core.testing import override
from tests.support.calls import Down, boom, fail, state
from tests.support.mail import Mail

POISON = [f"bad{number}" for number in range(20)]


def refusal(status=429, retry_after=None):
    response = requests.Response()
    response.status_code = status
    if retry_after is not None:
        response.headers["Retry-After"] = str(retry_after)
    return response


def raised(response):
    raise requests.HTTPError(response=response)


def wrapped(response):
    raise Down from requests.HTTPError(response=response)


def returned(response):
    return response


class Api:
    """`answer(number)` gives the response with which to refuse a call, or None."""

    def __init__(self, breakers, clock, count, answer, how=raised, max_attempts=1):
        self.sent, self.attempts, self.refusals = [], [], []

        @breakers.protect("api", fallback=park(max_attempts=max_attempts))
        def send(number):
            self.attempts.append(clock.monotonic())
            if (response := answer(number)) is not None:
                self.refusals.append(clock.monotonic())
                return how(response)
            return self.sent.append(number)

        self.breakers, self.send = breakers, send
        self.park(*range(count))

    def park(self, *numbers):
        with override(self.breakers, "api", "open"):
            for number in numbers:
                self.send(number)


def keep_replaying(breakers, clock, seconds):
    until = clock.monotonic() + seconds
    while clock.monotonic() < until and breakers.control.replay().left:
        clock.advance(1)


@pytest.mark.parametrize(
    ("status", "how"), [(429, raised), (429, returned), (429, wrapped), (503, raised)]
)
def test_a_quota_kills_nothing_and_the_replayer_waits_each_time(breakers, clock, status, how):
    windows = {}

    def ten_in_two_seconds(number):
        window = clock.monotonic() // 2
        windows[window] = windows.get(window, 0) + 1
        return refusal(status, 2) if windows[window] > 10 else None

    api = Api(breakers, clock, 1000, ten_in_two_seconds, how)
    result = breakers.control.replay()
    assert (result.delivered, result.dead, result.left) == (1000, 0, 0)
    assert api.sent == list(range(1000))
    assert all(b - a > 1.999 for a, b in pairwise(api.attempts) if a in api.refusals)
    assert max(windows.values()) == 11, "one refusal in each window"
    assert clock.monotonic() < 400, "the quota allows it in 200 s"


def test_a_429_without_retry_after_is_waited_out_ever_longer(breakers, clock):
    api = Api(breakers, clock, 50, lambda _: refusal() if clock.monotonic() < 600 else None)
    keep_replaying(breakers, clock, 900)
    assert (len(api.sent), breakers.control.parked()) == (50, [])
    assert len(api.refusals) < 25


def test_a_calls_long_retry_after_binds_the_next_replayer_too(make_registry, clock, tmp_path):
    def answer(number):
        return refusal(429, 600) if clock.monotonic() < 600 else None

    first, second = (make_registry(park_store=f"sqlite:///{tmp_path}/p.db") for _ in range(2))
    Api(first, clock, 3, answer)
    assert "asked for a pause" in first.control.replay().refused["api"]
    api = Api(second, clock, 0, answer)
    result = second.control.replay()
    assert (result.left, api.attempts) == (3, [])
    assert "asked for a pause" in result.refused["api"]
    clock.advance(600)
    second.control.replay()
    assert api.sent == [0, 1, 2]


def test_a_spent_quota_is_tried_once_in_each_cool_down(breakers, clock):
    api = Api(breakers, clock, 200, lambda _: refusal(429, 3600))
    assert "asked for a pause" in breakers.control.replay().refused["api"]
    assert [round(b - a) for a, b in pairwise(api.attempts)] == [5, 10, 20, 40]
    for _ in range(60):
        clock.advance(10)
        breakers.get("api").call(str)  # A customer's success does not end this pause.
        breakers.control.replay()
    assert len(api.attempts) <= 5 + 10


def test_calls_that_are_always_asked_to_wait_hold_up_a_new_one_for_a_minute(breakers, clock):
    api = Api(breakers, clock, 10, lambda number: refusal() if number < 10 else None)
    keep_replaying(breakers, clock, 1200)
    api.park(10)
    keep_replaying(breakers, clock, 65)
    assert api.sent == [10]


def test_a_wait_holds_up_no_other_breaker_and_does_not_outlast_the_duration(mail, breakers, clock):
    Api(breakers, clock, 3, lambda _: refusal(429, 30))
    mail.park("ann", "bob")
    result = breakers.control.replay(duration=3)
    assert (mail.sent, list(result.refused)) == (["ann", "bob"], ["api"])
    assert clock.monotonic() <= 3


def test_a_call_that_always_gets_a_429_blocks_no_other(breakers, clock):
    api = Api(breakers, clock, 4, lambda number: refusal(429, 1) if number == 0 else None)
    result = breakers.control.replay()
    assert (api.sent, result.dead, result.left) == ([1, 2, 3], 0, 1)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("is_alone_at_first", [False, True])
def test_one_calls_long_wait_holds_up_the_others_only_for_a_cool_down(
    make_registry, clock, tmp_path, status, is_alone_at_first
):
    def run(count):
        breakers = make_registry(park_store=f"sqlite:///{tmp_path}/p.db")
        api = Api(breakers, clock, 0, lambda n: refusal(status, 3600) if n == "bad" else None)
        api.park(*count)
        breakers.control.replay()
        return len(api.sent), len(api.refusals)

    healthy = [] if is_alone_at_first else range(20)
    assert run(["bad", *healthy]) == (len(healthy), 1)
    assert run(range(20)) == run(range(20)) == (20, 0)
    assert clock.monotonic() < 6, "one cool-down"
    clock.advance(3600)
    assert run(range(20)) == (20, 1)


@pytest.mark.parametrize("seconds", [1, 3600])
@pytest.mark.parametrize("status", [429, 503])
def test_a_call_that_is_always_asked_to_wait_dies_only_of_age(breakers, clock, seconds, status):
    api = Api(breakers, clock, 1, lambda n: None if n else refusal(status, seconds), max_attempts=2)
    for number in range(1, 7):
        api.park(number)
        breakers.control.replay()
        assert api.sent[-1:] == [number]
        clock.advance(seconds)
    assert [call.state for call in breakers.control.parked()] == ["waiting"]
    clock.advance("7d")
    assert breakers.control.replay().dead == 1


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("seconds", [30, 3600])
def test_a_quota_with_long_waits_kills_nothing_and_is_not_hammered(
    breakers, clock, status, seconds
):
    windows = {}

    def ten_in_a_window(number):
        window = clock.monotonic() // seconds
        windows[window] = windows.get(window, 0) + 1
        return refusal(status, seconds) if windows[window] > 10 else None

    api = Api(breakers, clock, 50, ten_in_a_window)
    for _ in range(24):
        breakers.control.replay()
        clock.advance(seconds / 4)
    assert sorted(api.sent) == list(range(50))
    assert all(b - a >= 5 for a, b in pairwise(api.attempts) if a in api.refusals)
    assert len(api.refusals) < 40


def test_a_long_outage_with_retry_after_kills_nothing(breakers, clock):
    api = Api(breakers, clock, 3, lambda _: refusal(503, 600) if clock.monotonic() < 9000 else None)
    for _ in range(20):
        breakers.control.replay()
        clock.advance(601)
    assert sorted(api.sent) == [0, 1, 2]


@pytest.mark.parametrize("is_shared", [False, True])
def test_poison_in_a_quiet_spell_refuses_no_customer(make_registry, clock, tmp_path, is_shared):
    replayer = make_registry(f"sqlite:///{tmp_path}/b.db" if is_shared else "memory://")
    mail = Mail(replayer)
    web = Mail(make_registry(f"sqlite:///{tmp_path}/b.db")) if is_shared else mail
    mail.bad = set(POISON)
    mail.park(*POISON)
    for _ in range(30):
        replayer.control.replay()
        clock.advance(4)
    assert len(mail.keys) >= 20
    assert replayer.control.status("mail").failures > 0
    assert [web.send("customer") for _ in range(20)] == ["sent"] * 20
    actions = {entry.action for entry in replayer.control.history("mail")}
    assert actions == {"force_open", "release", "replay"}, "the circuit never moved"


def test_poison_opens_no_breaker_that_its_function_uses(breakers, clock):
    smtp = breakers.get("smtp", failure_threshold=2)

    @breakers.protect("mail", fallback=park)
    def send():
        smtp.call(boom)

    with override(breakers, "mail", "open"):
        send(), send(), send()
    assert breakers.control.replay().failed == 3
    assert state(smtp) == "closed"
    fail(smtp, 2)
    assert state(smtp) == "open"


def test_calls_that_another_breaker_refuses_pause_the_replay_and_do_not_die(breakers, clock):
    @breakers.protect("mail", fallback=park(max_attempts=1))
    def send(number):
        breakers.get("smtp").call(str)

    with override(breakers, "mail", "open"):
        for number in range(8):
            send(number)
    clock.advance(1)
    send("customer")
    with override(breakers, "smtp", "open"):
        result = breakers.control.replay()
    assert (result.failed, result.dead, list(result.refused)) == (5, 0, ["mail"])


def test_an_outage_is_not_hammered_and_the_backlog_drains_after_it(breakers, clock):
    mail = Mail(breakers, park(max_attempts=2))
    mail.send("before")
    mail.park(*range(200))
    mail.is_down = True
    assert "failed" in breakers.control.replay().refused["mail"]
    assert len(mail.keys) == 1 + 5
    keep_replaying(breakers, clock, 600)
    assert len(mail.keys) < 80
    mail.is_down = False
    keep_replaying(breakers, clock, 65)
    assert (len(mail.sent), breakers.control.parked()) == (201, [])


def test_a_customers_success_or_an_operator_ends_the_pause(mail, breakers, clock):
    receipts = mail.park(*range(20))
    mail.is_down = True
    breakers.control.replay()
    mail.is_down = False
    assert breakers.control.replay().delivered == 0
    clock.advance(1)
    mail.send("customer")
    assert breakers.control.replay(limit=1).delivered == 1

    for asked in ({"actor": "ann", "limit": 1}, {"ids": receipts[0].id}):
        mail.is_down = True
        assert breakers.control.replay().refused
        mail.is_down = False
        assert breakers.control.replay(**asked).delivered == 1


def test_a_watcher_is_told_when_a_pause_ends(breakers, clock):
    mail = Mail(breakers, reset_timeout=0.25)
    mail.park(*range(6))
    mail.is_down = True
    breakers.control.replay()
    assert shortest_pause(Operator.of(breakers), since=0) == pytest.approx(0.25)
    clock.advance(1)
    assert shortest_pause(Operator.of(breakers), since=1) == 0
    assert shortest_pause(Operator.of(breakers), since=0.5) == float("inf")


def test_a_new_call_does_not_wait_behind_poison(mail, breakers, clock):
    mail.bad = set(POISON)
    mail.park(*POISON)
    keep_replaying(breakers, clock, 300)
    mail.park("ann")
    keep_replaying(breakers, clock, 65)
    assert mail.sent == ["ann"]


def test_nor_does_it_when_each_replay_is_a_new_process(make_registry, clock, tmp_path):
    def start():
        mail = Mail(make_registry(f"sqlite:///{tmp_path}/b.db"))
        mail.bad = set(POISON)
        return mail

    start().park(*POISON)
    for _ in range(4):
        start().control.replay()
    mail = start()
    mail.park("ann")
    mail.control.replay()
    assert mail.sent == ["ann"]


def test_looking_past_failed_calls_does_not_use_up_a_pass(mail, breakers, clock, monkeypatch):
    mail.bad.update(POISON)
    mail.park(*POISON)
    while any(not call.attempts for call in breakers.control.parked("mail")):
        clock.advance(600)
        breakers.control.replay()
    clock.advance(600)
    mail.bad.clear()
    store = Parking.of(breakers._worker()).queue.store
    line = store.line
    monkeypatch.setattr(store, "line", lambda *args: clock.advance(1) or line(*args))  # It is far.
    assert breakers.control.replay(duration=10).delivered >= 9


def test_poison_leaves_the_probe_to_customers(breakers, clock):
    mail = Mail(breakers, failure_threshold=5)
    mail.bad = set(POISON)
    mail.park(*POISON)
    fail(breakers.get("mail"), 5)
    clock.advance(5)
    for _ in range(3):
        breakers.control.replay()
    assert (len(mail.keys), state(breakers.get("mail"))) == (1, "half_open")
    assert (mail.send("customer"), state(breakers.get("mail"))) == ("sent", "closed")


def test_a_call_that_has_failed_probes_only_once_no_customer_is_refused(mail, breakers, clock):
    mail.bad = {"ann"}
    mail.park("ann")
    breakers.control.replay()
    mail.bad = set()
    fail(breakers.get("mail"), 5)
    mail.control.discard(ids=mail.send("customer").id)
    clock.advance(5)
    result = breakers.control.replay()
    assert (mail.sent, "probe" in result.refused["mail"]) == ([], True)
    clock.advance(70)
    assert breakers.control.replay() == Replayed(delivered=1)
    assert state(breakers.get("mail")) == "closed"
