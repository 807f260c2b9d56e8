"""`rate_limit="auto"`, on the fake clock."""

import time

import pytest
import requests

from cb_core import RateLimitedError
from cb_core.calls.admission import InjectedStatusError
from cb_core.features.quotas import headers
from cb_core.operator import wording
from cb_core.testing import inject
from tests.quotas.fleet import FixedWindow, Fleet, TokenBucket, TooMany

RATES = [60, 20, 20]  # Twice the quota.


@pytest.mark.parametrize("tells", [True, False], ids=["Retry-After", "no header"])
@pytest.mark.parametrize(
    ("kind", "seconds"), [(FixedWindow, 1), (FixedWindow, 5), (TokenBucket, 0.2), (TokenBucket, 2)]
)
def test_it_finds_the_quota(kind, seconds, tells):
    fleet = Fleet("auto", 3, dependency=kind(50, seconds, tells)).run(10, RATES).run(20, RATES)
    assert fleet.throttled < 0.05 * len(fleet.sent)
    assert len(fleet.sent) - fleet.throttled >= 0.85 * 50 * 20


def test_it_has_no_limit_before_a_429_and_none_once_they_have_ended():
    fleet = Fleet("auto", 3)
    assert fleet.run(3, RATES).served == fleet.asked and not fleet.store.pages(["quotas"])
    fleet.dependency = TokenBucket(50, 1)
    fleet.run(10, RATES)
    assert fleet.registries[0].control.status("api").quota_per_second == pytest.approx(50, rel=0.3)
    fleet.dependency = lambda now: None
    fleet.run(50, [each / 10 for each in RATES])
    assert fleet.run(3, RATES).served == fleet.asked
    assert fleet.registries[0].control.status("api").quota_per_second is None


def told_to_wait(fleet, seconds):
    def once(now):
        fleet.dependency = lambda now: None
        raise TooMany({"Retry-After": str(seconds)})

    fleet.run(2, [20, 20]).dependency = once
    pytest.raises(TooMany, fleet.calls[0])


def test_one_retry_after_pauses_every_worker():
    told_to_wait(fleet := Fleet("auto", 2), 30)
    assert fleet.run(1, [20, 20]).served[0, "normal"] == 0
    assert not fleet.run(27, [20, 20]).sent
    assert pytest.raises(RateLimitedError, fleet.calls[1]).value.retry_after == pytest.approx(
        2, abs=0.3
    )
    assert "refused for another" in wording.summary(fleet.registries[1].control.status("api"))
    assert len(fleet.run(6, [20, 20]).served) == 2


def test_a_429_to_the_very_first_call_shows_no_rate_to_keep_to():
    fleet = Fleet("auto", 1, dependency=TokenBucket(0, 0)).run(0, [1])
    fleet.dependency.tokens = 0
    pytest.raises(TooMany, fleet.calls[0])
    fleet.dependency = lambda now: None
    assert fleet.run(7, [9]).run(10, [9]).served == fleet.asked


def test_a_reset_ends_a_pause():
    told_to_wait(fleet := Fleet("auto", 2), 3000)
    fleet.registries[0].control.reset("api")
    assert fleet.run(1, [20, 20]).run(1, [20, 20]).served == fleet.asked


def test_a_response_that_says_none_remain_pauses_it_before_any_429(breakers, clock):
    response = requests.Response()
    response.status_code = 200
    response.headers.update({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "20"})
    call = breakers.protect("api", rate_limit="auto")(lambda: response)
    call()
    clock.advance(19)
    pytest.raises(RateLimitedError, call)
    clock.advance(1.1)
    call()


def test_a_rehearsed_429_limits_nothing(breakers):
    call = breakers.protect("api", rate_limit="auto")(lambda: "")
    with inject(breakers, "api", error=429):
        pytest.raises(InjectedStatusError, call)
    assert call() == "" and breakers.control.status("api").quota_per_second is None


@pytest.mark.parametrize(
    ("given", "wait", "per_second"),
    [
        ({"ratelimit": '"a";r=5;t=2, "b";r=0;t=30', "ratelimit-policy": '"a";q=100;w=10'}, 30, 10),
        (
            {"ratelimit": "limit=9, remaining=0, reset=3", "ratelimit-policy": "9;w=3, 90;w=60"},
            3,
            3,
        ),
        ({"ratelimit-remaining": "0", "ratelimit-reset": "7", "ratelimit-limit": "60"}, 7, 0),
        ({"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1m30s"}, 90, 0),
        ({"x-ratelimit-remaining": "1", "x-ratelimit-reset": "7"}, None, 0),
        ({"x-ratelimit-remaining": "0", "x-ratelimit-reset": "soon"}, None, 0),
        ({"ratelimit": "r=0;t=..", "ratelimit-policy": "5;w=0"}, None, 0),
    ],
)
def test_each_spelling_of_the_headers_is_read(given, wait, per_second):
    assert headers.read(given) == (wait, per_second)


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_reset_may_be_a_time(unit):
    given = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": f"{(time.time() + 900) * unit:.0f}"}
    assert 600 < headers.read(given).wait < 902
