"""A pattern's `shadow` is for the requests that it catches, whoever else uses their breaker."""

from contextlib import closing

import pytest

from cb_core import BulkheadFullError, ConfigError, RejectedError
from tests.clients import drivers
from tests.support import http
from tests.support.http import names

SHADOW = {"*": {"shadow": True}}


@pytest.fixture
def caught():
    """A client without a breaker of its own."""
    with closing(drivers.Requests()) as client:
        yield client


def fail(client, server):
    assert [client.send(f"{server.url}/500").status for _ in range(5)] == [500] * 5


@pytest.mark.parametrize("kind", drivers.MOUNTED)
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"shadow": False}])
def test_a_client_with_its_own_breaker_is_refused_and_the_others_are_not(
    breakers, server, caught, kind, is_first, options
):
    with breakers.instrument(SHADOW), closing(kind(breakers, **options)) as own:
        for client in (own, caught) if is_first else (caught, own):
            client.send(f"{server.url}/healthy")
        fail(own, server)
        for _ in range(2):
            pytest.raises(RejectedError, own.send, f"{server.url}/500")
            assert caught.send(f"{server.url}/500").status == 500
    status = breakers.control.status(server.name)
    assert (status.mode, status.rejections, status.shadow_rejections) == ("auto", 2, 2)


def test_a_function_that_shares_the_patterns_breaker_is_refused(breakers, server, caught):
    charge = breakers.protect("payments")(lambda: "paid")
    with breakers.instrument({"*": {"breaker": "payments", "shadow": True}}):
        fail(caught, server)
        assert breakers.get("payments").status().mode == "shadow"  # Looking changes nothing.
        pytest.raises(RejectedError, charge)
        assert caught.send(f"{server.url}/200").status == 200


def test_two_patterns_can_share_a_breaker(breakers, server, caught):
    with (
        http.serve() as other,
        breakers.instrument({server.name: "a", "*": {"breaker": "a", "shadow": True}}),
    ):
        fail(caught, server)
        pytest.raises(RejectedError, caught.send, f"{server.url}/200")
        assert caught.send(f"{other.url}/200").status == 200


def test_a_full_bulkhead_refuses_only_the_enforcing_client(breakers, server, caught):
    with (
        breakers.instrument(SHADOW),
        closing(drivers.Requests(breakers, max_concurrent=1)) as own,
        own.stream(f"{server.url}/drip-events"),
    ):
        assert caught.send(f"{server.url}/200").status == 200
        pytest.raises(BulkheadFullError, own.send, f"{server.url}/200")


def test_an_operator_still_decides_for_both(breakers, server, caught):
    url = f"{server.url}/500"
    with breakers.instrument(SHADOW), closing(drivers.Requests(breakers)) as own:
        fail(own, server)
        breakers.control.shadow(server.name)
        assert [client.send(url).status for client in (own, caught)] == [500, 500]
        breakers.control.force_open(server.name)
        pytest.raises(RejectedError, caught.send, url)
        breakers.control.release(server.name)
        assert caught.send(url).status == 500
        breakers.control.tune(server.name, shadow="off")
        pytest.raises(RejectedError, caught.send, url)


def test_a_breakers_own_settings_win_over_the_pattern(make_registry, server, caught):
    breakers = make_registry(breakers={server.name: {"shadow": False}})
    with breakers.instrument(SHADOW):
        fail(caught, server)
        pytest.raises(RejectedError, caught.send, f"{server.url}/200")


@pytest.mark.parametrize("word", ["shadow", " Shadow "])
def test_the_word_shadow_watches_each_host(breakers, server, caught, word):
    with breakers.instrument({"*": word}):
        fail(caught, server)
        assert caught.send(f"{server.url}/200").status == 200
    assert [(s.name, s.mode) for s in breakers.control.statuses()] == [(server.name, "shadow")]


@pytest.mark.parametrize("word", ["off", "OFF ", "none", "false", False])
def test_the_word_off_leaves_them_alone(breakers, server, caught, word):
    with breakers.instrument({"*": word}):
        fail(caught, server)
        assert caught.send(f"{server.url}/200").status == 200
    assert names(breakers) == []


@pytest.mark.parametrize("word", ["on", "Enforce", "auto", "true", True])
def test_a_word_for_on_is_not_taken_for_a_name(breakers, word):
    with pytest.raises(ConfigError, match=r"a breaker for each host, give \{\}"):
        breakers.instrument({"*": word}).__exit__()
