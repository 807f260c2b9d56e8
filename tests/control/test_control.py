import pytest

from cb_core import CallRejected, ConfigError, SettingsChanged, StateChanged
from cb_core.stores.base import Record
from tests.support.calls import Down, boom, fail, rejection, state, succeed


def test_forcing_open_binds_this_process_at_once(breakers):
    call = breakers.protect("a")(lambda: "ran")
    call()
    breakers.control.force_open(" A ", reason="maintenance", actor="ops")
    assert "an operator forced it open (maintenance)" in str(rejection(breakers.get("a")))
    status = breakers.get("a").status()
    assert (status.state, status.mode, status.mode_actor) == ("open", "forced_open", "ops")
    breakers.control.release("a")
    assert call() == "ran"


def test_a_mode_ends_on_time(breakers, clock):
    breaker = breakers.get("a", failure_threshold=1)
    breakers.control.force_open("a", duration=" Off ")
    assert breakers.control.status("a").mode_ends_in is None
    breakers.control.force_open("a", duration="15m")
    clock.advance(899.5)
    assert rejection(breaker).retry_after == 0.5
    clock.advance(0.5)
    succeed(breaker)
    breakers.control.force_close("a", duration=0.25)
    fail(breaker, 3)
    clock.advance(0.25)
    fail(breaker)
    assert (state(breaker), breaker.status().mode) == ("open", "auto")


def test_forced_closed_counts_but_never_trips(breakers):
    breaker = breakers.get("a")
    fail(breaker, 5)
    breakers.control.force_close("a")
    fail(breaker, 50)
    assert (state(breaker), breaker.status().failures) == ("closed", 55)


def test_shadow_runs_the_circuit_and_refuses_nothing(breakers, events, clock):
    breaker = breakers.get("a", failure_threshold=1)
    breakers.control.shadow("a")
    fail(breaker)
    succeed(breaker, 3)
    status = breaker.status()
    assert (status.state, status.shadow_rejections, status.rejections) == ("open", 3, 0)
    assert [e.shadow for e in events if isinstance(e, CallRejected | StateChanged)] == [True] * 4
    clock.advance(5)
    succeed(breaker)
    assert state(breaker) == "closed"


def test_reset_closes_and_forgets_but_keeps_the_mode(breakers, events):
    breaker = breakers.get("a", failure_threshold=2)
    breakers.control.shadow("a")
    fail(breaker, 2)
    breakers.control.reset("a")
    assert (events[-1].new, events[-1].reason) == ("closed", "an operator reset it")
    status = breaker.status()
    assert (status.state, status.mode, status.last_error) == ("closed", "shadow", None)
    fail(breaker)
    assert state(breaker) == "closed"


def test_tuning_reaches_existing_decorators_and_keeps_state_and_listeners(breakers, events):
    call = breakers.protect("a", failure_threshold=10)(boom)
    for number in range(3):
        if number == 2:
            breakers.control.tune("a", failure_threshold="3")
        with pytest.raises(Down):
            call()
    assert events[-2].new == "open"  # The incident's start follows it.


def test_untune_gives_fields_back(breakers):
    control = breakers.control
    breakers.get("a", window=10)
    control.tune("a", window=20, failure_rate=None, failure_statuses="5xx")
    control.untune("a", "WINDOW")
    status = control.status("a")
    assert (status.policy.window, status.tuned) == (10, ("failure_rate", "failure_statuses"))
    control.untune("a")
    assert control.status("a").policy == status.declared


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.tune("a", window=5, failure_rate=50), "write 50%"),
        (lambda c: c.tune("a"), "nothing to tune"),
        (lambda c: c.untune("a", "windw"), "Unknown option windw; did you mean window"),
        (lambda c: c.force_open("a", duration=0), "Invalid duration=0"),
        (lambda c: c.force_open("a", reason="x" * 501), "the limit is 500"),
        (lambda c: c.reset(["a", "nothing*"]), "No breaker matches 'nothing"),
        (lambda c: c.force_open([]), "No breaker was named"),
    ],
)
def test_a_bad_change_saves_nothing(breakers, change, message):
    breakers.get("a")
    before = breakers.control.statuses()
    with pytest.raises(ConfigError, match=message):
        change(breakers.control)
    assert (breakers.control.statuses(), breakers.control.history()) == (before, [])


def test_patterns_and_lists_switch_several(breakers):
    for name in ("hooks/a", "hooks/b", "search"):
        breakers.get(name)
    assert breakers.control.force_open(["Hooks/*", "new"]) == ["hooks/a", "hooks/b", "new"]
    assert [s.name for s in breakers.control.statuses() if s.mode == "auto"] == ["search"]


def test_every_change_is_audited_and_announced(breakers, events, clock):
    breakers.control.force_open("a", actor="ops", reason="line\none", duration=60)
    clock.advance(61)
    fail(breakers.get("a", failure_threshold=1))
    breakers.control.tune("a", failure_rate="25%")
    history = breakers.control.history("a")
    assert [entry.action for entry in history].count("expire") == 1
    newest, transition, oldest = (entry for entry in history if entry.action != "expire")
    assert (oldest.action, oldest.actor, oldest.reason) == ("force_open", "ops", "line one")
    assert (transition.action, transition.actor) == ("open", "")
    assert (newest.actor, newest.details) == ("code", {"failure_rate": 0.25})
    assert (newest.at - oldest.at).total_seconds() == 61
    assert breakers.control.history("a", operators_only=True) == [newest, oldest]
    assert events[0] == SettingsChanged("a", "force_open", "ops", "line one", {"duration": 60})


def test_statuses_come_worst_first(breakers, clock):
    breakers.get("a calm")
    fail(breakers.get("b failing"))
    breakers.control.shadow("c shadow")
    fail(breakers.get("d half-open"), 5)
    clock.advance(5)
    fail(breakers.get("e open"), 5)
    assert [status.name[0] for status in breakers.control.statuses()] == list("edcba")


def test_remove_unlists_what_no_code_uses(breakers):
    control = breakers.control
    control.add("typo", window=5)
    control.force_open("used")
    breaker = breakers.get("used")
    control.remove("*")
    assert [(status.name, status.mode) for status in control.statuses()] == [("used", "auto")]
    succeed(breaker)
    assert [entry.action for entry in control.history("typo")] == ["remove", "add"]


@pytest.mark.parametrize("data", ['{"switched": "x"}', '{"since": null}', '{"edition": null}'])
def test_a_switch_repairs_an_odd_record(breakers, data):
    breakers._worker().store.write([Record("settings", "a", data)], [])
    breakers.control.force_open("a")
    assert breakers.get("a").status().mode == "forced_open"
