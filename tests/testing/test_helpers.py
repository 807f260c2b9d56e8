import asyncio
import sys

import flask
import pytest

from cb_core import RESTART, CircuitOpenError, ConfigError, Registry, last_good
from cb_core.testing import FakeClock, isolated, override
from cb_flask import CircuitBreakers
from tests.support.calls import fail, rejection, state, succeed
from tests.support.mail import Mail, Resource
from tests.support.slow import slow_params


def mode(breakers, name="a"):
    return breakers.get(name).status().mode


@pytest.mark.parametrize("word", ["forced_open", "open", " Force-Open ", "FORCED OPEN"])
def test_an_override_binds_at_once_and_ends_with_its_block(breakers, word):
    call = breakers.protect("a")(lambda: "ran")
    assert call() == call() == "ran"
    with override(breakers, " A ", word):
        pytest.raises(CircuitOpenError, call)
        assert breakers.control.status("a").mode == "forced_open"
    assert call() == "ran"


def test_it_leaves_the_store_and_other_registries_alone(make_registry, tmp_path):
    ours, theirs = (make_registry(f"sqlite:///{tmp_path}/b.db") for _ in range(2))
    with override(ours, "a", "open"):
        rejection(ours.get("a"))
        succeed(theirs.get("a"))
    assert theirs.control.history(operators_only=True) == []


def test_overrides_nest_over_the_operators_mode_and_outlast_an_error(breakers):
    breakers.control.shadow("a")
    with pytest.raises(KeyError), override(breakers, "*", "closed"):
        fail(breakers.get("made later"), times=20)
        with override(breakers, "a", "auto"):
            breakers.control.tune("a", window=5)
            assert mode(breakers) == "auto"
        assert mode(breakers) == "forced_closed"
        raise KeyError
    assert mode(breakers) == "shadow"


def test_it_decorates_functions_coroutines_and_classes(breakers):
    @override(breakers, "a", "shadow")
    async def later():
        await asyncio.sleep(0)
        return mode(breakers)

    @override(breakers, "a", "open")
    class Tests:
        def test_it(self):
            return mode(breakers)

        @staticmethod
        def test_static():
            return mode(breakers)

        def helper(self):
            return mode(breakers)

    assert (asyncio.run(later()), Tests().test_it()) == ("shadow", "forced_open")
    assert (Tests().test_static(), Tests().helper()) == ("forced_open", "auto")


def test_it_holds_for_an_app_that_is_made_inside_it():
    breakers, app = CircuitBreakers(), flask.Flask("shop")
    app.config["CIRCUIT_BREAKERS_STORE"] = "memory://"
    with override(breakers, "a", "open"):
        breaker = breakers.get("a")
        breakers.init_app(app)
        rejection(breaker)
    succeed(breaker)


def test_mistakes_are_named(breakers):
    with pytest.raises(ConfigError, match="expected auto, forced_open, forced_closed or shadow"):
        override(breakers, "a", "half_open")
    with pytest.raises(ConfigError, match="takes your breakers first"):
        override("a", "open", breakers)
    with pytest.raises(ConfigError, match="generator"):
        override(breakers, "a", "open")(lambda: (yield))
    breakers.get("payments")
    with pytest.warns(match="Did you mean 'payments'"), override(breakers, "paymnets", "open"):
        pass


def test_an_override_ends_while_calls_add_names(breakers, monkeypatch):
    monkeypatch.setattr("cb_core.testing.all_registries", lambda: [breakers])
    worker = breakers._worker()

    def add_a_name(frame, event, argument):
        """Do what another thread's call to a new host may do, wherever the lock is free."""
        if not frame.f_code.co_qualname.startswith(override.__exit__.__qualname__):
            return None
        worker.table.add(f"host-{len(worker.states)}")
        return add_a_name

    before = sys.gettrace()
    try:
        with override(breakers, breakers.get("a").name, "open"):
            sys.settrace(add_a_name)
    finally:
        sys.settrace(before)
    assert "host-5" in worker.states
    assert mode(breakers) == "auto"


@pytest.fixture(params=["memory", "sqlite", *slow_params("redis")])
def lasting(request, make_registry, tmp_path):
    urls = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/b.db"}
    return make_registry(urls.get(request.param) or request.getfixturevalue("redis_url"))


def test_all_that_a_test_did_is_undone(lasting):
    breaker, control = lasting.get("a", failure_threshold=2), lasting.control
    mail, resource = Mail(lasting), Resource(lasting, on={KeyError: RESTART})
    read = lasting.protect("read", fallback=last_good("1h"))(lambda: "kept")
    with isolated():
        fail(breaker, times=2)
        mail.park("ann"), resource.get(), read()
        control.tune("a", window=7), control.force_open("b"), control.shed("99%")
        control.stop("db")
    policy = breaker.status().policy
    assert (state(breaker), policy.window, policy.failure_threshold) == (
        "closed",
        60,
        2,
    )
    assert (mode(lasting, "b"), control.rules(), mail.queue()) == ("auto", [], [])
    assert (resource.get(), resource.log) == ("db2", ["start db1", "stop db1", "start db2"])
    with override(lasting, "read", "open"):
        pytest.raises(CircuitOpenError, read)


def test_what_was_switched_before_stays(lasting):
    lasting.control.force_open("a")
    for _ in range(2):
        with isolated():
            rejection(lasting.get("a"))
            lasting.control.force_open("b")
    assert (mode(lasting), mode(lasting, "b")) == ("forced_open", "auto")


def test_what_a_test_overwrote_comes_back(lasting):
    control = lasting.control
    (
        control.force_open("a", duration="1h", actor="ann", reason="outage"),
        control.tune("a", window=50),
    )
    for change in (control.release, control.force_open, control.remove):
        with isolated():
            control.tune("a", window=7, backoff=3), change("a")
        status = control.status("a")
        assert (status.mode, status.mode_actor, status.policy.window) == ("forced_open", "ann", 50)
        assert list(status.tuned) == ["window"] and 0 < status.mode_ends_in <= 3601


def test_a_registry_whose_thread_has_gone_idle_is_cleaned_too(make_registry, tmp_path):
    breakers = make_registry(f"sqlite:///{tmp_path}/b.db")
    with isolated():
        breakers.control.force_open("a")
        breakers._worker().sync.close()
    assert mode(breakers) == "auto"


def test_what_others_wrote_to_a_real_store_stays(make_registry, tmp_path):
    ours, theirs = (make_registry(f"sqlite:///{tmp_path}/b.db") for _ in range(2))
    theirs.control.tune("a", window=7)
    Mail(theirs).park("bob")
    mail = Mail(ours)
    with isolated():
        ours.control.tune("a", backoff=3)
        mail.park("ann")
    assert (list(ours.control.status("a").tuned), mail.queue()) == (["window"], ["bob"])


def test_a_clock_stands_in_for_the_systems_only_meanwhile():
    before = Registry().get("a", failure_threshold=1, reset_timeout="1h")
    with isolated(clock := FakeClock()):
        for breaker in (before, Registry().get("a", failure_threshold=1, reset_timeout="1h")):
            fail(breaker)
            clock.advance("2h")
            assert state(breaker) == "half_open"
    fail(before)
    clock.advance("2h")
    assert state(before) == "open"
