"""The cap on breakers that an adapter names at run time."""

import pytest
import requests

from cb_core import RejectedError
from tests.support.http import Canned, names


@pytest.mark.slow
def test_ten_thousand_hosts_stay_bounded_and_what_matters_is_kept(make_registry, clock):
    breakers = make_registry(max_breakers=50)
    adapter = breakers.adapter(inner=Canned(), failure_threshold=1, reset_timeout="1d")
    request = requests.Request("GET", "http://a/").prepare()

    def get(host):
        request.url = f"http://{host}/"
        return adapter.send(request)

    for host in ("down", "forced", "tuned"):
        get(host)
    breakers.control.force_open("forced:80")
    breakers.control.tune("tuned:80", window=5)
    for number in range(10_000):
        clock.advance(0.01)
        get(f"host{number}")
        if number % 1000 == 0:
            pytest.raises(RejectedError, get, "down")
    worker = breakers._worker()
    assert len(worker.states) == 50
    assert set(names(breakers)) == {*worker.states, "forced:80", "tuned:80"}
    pytest.raises(RejectedError, get, "forced")
    assert breakers.control.status("tuned:80").policy.window == 5
    assert len(worker.store.reports(0)) <= 50


def test_past_the_cap_requests_pass_but_switches_and_other_groups_hold(
    make_registry, mount, caplog
):
    breakers = make_registry(max_breakers=2)
    session = mount(on=breakers, inner=Canned(), failure_threshold=1)
    for host in ("down1", "down2", "down3", "down3", "down4"):
        assert session.get(f"http://{host}.invalid/").status_code == 500
    assert caplog.text.count("pass unprotected") == 1
    breakers.control.force_open("down3.invalid:80")
    with pytest.raises(RejectedError):
        session.get("http://down3.invalid/")
    mount(on=breakers, group="hooks", inner=Canned()).get("http://a.invalid/")
    assert "hooks/a.invalid:80" in names(breakers)


def test_a_breaker_is_not_dropped_during_its_call(make_registry, mount):
    inner = Canned()
    session = mount(on=make_registry(max_breakers=1), inner=inner, failure_threshold=1)
    inner.during = lambda: session.get("http://other.invalid/")
    session.get("http://down.invalid/")
    with pytest.raises(RejectedError):
        session.get("http://down.invalid/")


def kill(session, hosts):
    for host in hosts:
        session.get(f"http://down{host}.invalid/")


def test_dead_hosts_that_nobody_calls_make_room(make_registry, mount, clock):
    breakers = make_registry()
    session = mount(on=breakers, inner=Canned(), failure_threshold=1)
    kill(session, range(1060))
    clock.advance(61)
    kill(session, ["-payments"])
    with pytest.raises(RejectedError):
        kill(session, ["-payments"])
    assert "down-payments.invalid:80" in names(breakers)


def test_a_busier_name_takes_the_place_of_the_one_called_longest_ago(make_registry, mount, clock):
    breakers = make_registry(max_breakers=2)
    session = mount(on=breakers, inner=Canned(), failure_threshold=1)
    for host in (1, 2, "-payments", "-payments"):
        clock.advance(1)
        kill(session, [host])
    for host in ("-payments", 2):
        with pytest.raises(RejectedError):
            kill(session, [host])


def test_names_that_take_turns_do_not_push_one_another_out(make_registry, mount, clock):
    session = mount(on=make_registry(max_breakers=3), inner=Canned(), failure_threshold=2)
    refused = 0
    for host in [1, 2, 3, 4] * 3:
        clock.advance(0.1)
        try:
            kill(session, [host])
        except RejectedError:
            refused += 1
    assert refused == 3


def test_a_full_group_shows_while_it_is_full(make_registry, mount, clock):
    breakers = make_registry(max_breakers=2)
    kill(mount(on=breakers, group="hooks", inner=Canned()), range(3))
    (status,) = [status for status in breakers.control.statuses() if status.problem]
    assert (status.name, "max_breakers" in status.problem) == ("hooks/(unprotected)", True)


def test_a_forced_pattern_holds_in_a_full_group_and_stays_bounded(make_registry, mount):
    breakers = make_registry(max_breakers=2)
    session = mount(on=breakers, group="hooks", inner=Canned())
    kill(session, range(2))
    breakers.control.force_open("hooks/*")
    for host in range(2, 50):
        with pytest.raises(RejectedError):
            kill(session, [host])
    assert len(breakers._worker().states) <= 4


def test_a_host_with_its_own_entry_is_never_capped(make_registry, server):
    breakers = make_registry(max_breakers=1)
    breakers.adapter(inner=Canned()).send(requests.Request("GET", "http://down/").prepare())
    with breakers.instrument({"127.0.0.1": {"failure_threshold": 1}, "*": {}}):
        requests.get(f"{server.url}/500")
        with pytest.raises(RejectedError):
            requests.get(f"{server.url}/500")
