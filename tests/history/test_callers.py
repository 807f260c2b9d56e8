"""Reports count callers. Each expected figure is worked out beside it."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest

from cb_core import ComponentUnavailableError, park
from cb_core.wsgi import BreakerMiddleware
from tests.support.calls import Down, fail, succeed
from tests.support.mail import Mail, Resource
from tests.support.wsgi import call


@pytest.fixture(autouse=True)
def shortly_before_midnight(clock):
    clock._began = datetime(2030, 1, 1, 23, 50, tzinfo=UTC).timestamp()


def figures(breakers, name, **period):
    (row,) = breakers.control.report(name, **period)
    return row.calls, row.failed, row.availability, row.availability_with_fallbacks


@pytest.mark.parametrize("retries", [0, 1])
def test_a_replay_is_not_a_caller(breakers, clock, retries):
    mail = Mail(breakers, {Down: park}, retries=retries, failure_threshold=50)
    for number in range(25):
        mail.is_down = number >= 20
        mail.send(f"order {number}")
    for _ in range(3):
        assert breakers.control.replay(actor="ann").failed
        clock.advance(1)
    mail.is_down = False
    assert breakers.control.replay(actor="ann").delivered == 5
    assert figures(breakers, "mail") == (25, 5, 20 / 25, 25 / 25)


def test_nor_is_a_replay_that_is_refused(breakers):
    mail = Mail(breakers)
    mail.park("ann")
    rule = breakers.control.shed(1)
    assert breakers.control.replay().refused
    breakers.control.unshed(rule.id)
    assert breakers.control.replay().delivered == 1
    assert figures(breakers, "mail") == (1, 1, 0, 1)


@pytest.mark.parametrize(("fallback", "with_fallbacks"), [(None, 10 / 20), (park, 20 / 20)])
def test_callers_that_a_component_refused_are_counted(breakers, fallback, with_fallbacks):
    db = Resource(breakers, on={})

    @breakers.protect("orders", fallback=fallback)
    def order():
        db.get()

    for number in range(20):
        if number == 10:
            breakers.control.stop("db")
        with suppress(ComponentUnavailableError):
            order()
    breakers.control.replay()
    breakers.control.restart("db")
    breakers.control.replay()
    assert figures(breakers, "orders") == (20, 10, 10 / 20, with_fallbacks)
    assert breakers.control.status("orders").state == "closed", "it is no evidence"


def test_a_routes_503_for_an_inner_breaker_across_midnight_and_in_another_zone(breakers, clock):
    def view(environ, start_response):
        succeed(breakers.get("payments"))
        start_response("200 OK", [])
        return [b""]

    app = BreakerMiddleware(view, breakers, {"/*": "site"})

    def visit(times):
        return [call(app, "/")[0][:3] for _ in range(times)]

    assert visit(6) == ["200"] * 6  # 23:50
    clock.advance(300)
    breakers.control.force_open("payments", duration="15m")
    assert visit(2) == ["503"] * 2  # 23:55
    clock.advance(600)
    assert visit(3) == ["503"] * 3  # 00:05
    clock.advance(600)
    assert visit(9) == ["200"] * 9  # 00:15
    clock.advance(3600)

    for name in ("site", "payments"):
        assert figures(breakers, name) == (20, 5, 15 / 20, 15 / 20)
    # Midnight UTC is 09:00 in Tokyo, and 19:00 the day before in New York.
    for until in ("2030-01-01", "2030-01-02T09:00+09:00", "2030-01-01T19:00-05:00"):
        day = {"period": "1d", "until": until}
        assert figures(breakers, "site", **day) == (8, 2, 6 / 8, 6 / 8)
        assert breakers.control.report("payments", **day)[0].minutes_open == pytest.approx(5)
    hour = {"period": "1h", "until": "2030-01-02T06:30+05:30"}  # 00:00 to 01:00 UTC.
    assert figures(breakers, "site", **hour) == (12, 3, 9 / 12, 9 / 12)
    assert breakers.control.report("payments", **hour)[0].minutes_open == pytest.approx(10)


def test_an_error_that_is_ignored_is_still_no_call(breakers):
    succeed(breaker := breakers.get("a", ignore=Down))
    fail(breaker)
    assert figures(breakers, "a") == (1, 0, 1, 1)
