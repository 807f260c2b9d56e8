"""The cap on breakers that an adapter names at run time."""

import pytest
import requests

from cb_core import RejectedError
from tests.support.http import Canned, names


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
    worker = breakers._worker()
    assert {"down:80", "forced:80", "tuned:80"} <= set(worker.states)
    assert len(worker.states) == len(names(breakers)) == 50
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
