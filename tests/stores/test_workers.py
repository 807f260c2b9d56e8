"""Workers and an operator on every store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cb_core import LoadShedError, StoreError
from cb_core.stores.base import JournalEntry, Record, Report, Revision
from tests.support.calls import eventually, fail, rejection, state, succeed


@pytest.fixture
def start(connect, make_registry):
    # In this order, so that the registries close before their database goes.
    return lambda **arguments: make_registry(connect(), **arguments)


def overwrite(store, kind, name, data):
    stored = {(r.kind, r.name): r.version for r in store.changes(Revision()).records}
    assert store.write([Record(kind, name, data, stored.get((kind, name), 0))], [])


def test_a_switch_binds_every_call_that_starts_a_second_later(start, clock):
    call = start().protect("a", fallback=lambda _: "refused")(lambda: "ran")
    operator = start().control
    for _ in range(3):
        assert call() == "ran"
        operator.force_open("a")
        clock.advance(1)
        assert call() == "refused"
        operator.release("a")
        clock.advance(1)


def test_settings_survive_a_restart_and_bind_the_first_call(start):
    before = start()
    before.control.force_open("a", duration="1h", reason="maintenance")
    before.control.tune("a", failure_rate=None, failure_statuses="429")
    before.close()
    after = start().get("a")
    assert rejection(after).retry_after == pytest.approx(3600, abs=60)
    policy = after.status().policy
    assert (policy.failure_rate, policy.failure_statuses) == (None, {429})


def test_a_breaker_that_was_never_called_is_listed_with_its_policy(start):
    worker = start()
    worker.get("never called", window=7)
    succeed(worker.get("called"))
    operator = start().control
    assert eventually(lambda: operator.status("never called")).policy.window == 7


def test_the_operator_sees_a_trip_and_new_workers_change_nothing(start):
    worker = start(service="shop", host="web1")
    fail(worker.get("a", reset_timeout="1h"), 5)
    worker.close()
    before = start().control.status("a")
    assert (before.state, before.last_error) == ("open", "Down")
    assert [(w.host, w.service, w.state) for w in before.workers] == [("web1", "shop", "open")]
    for newcomer in (start(), start()):
        newcomer.get("a", reset_timeout="1h")
        newcomer.close()
    after = start().control.status("a")
    assert (after.state, after.since.timestamp()) == (
        "open",
        pytest.approx(before.since.timestamp(), abs=1),
    )
    assert 3500 < after.retry_after < before.retry_after + 1


def test_a_reset_reaches_idle_workers_once(start, clock):
    worker, operator = start(), start().control
    breaker = worker.get("a", reset_timeout="1h")
    fail(breaker, 5)
    worker.close()
    operator.reset("a")
    assert operator.status("a").state == "closed"
    clock.advance(1)
    fail(breaker, 5)
    operator.tune("a", window=30)
    clock.advance(1)
    assert state(breaker) == "open"


def test_operators_at_once_do_not_undo_each_other(start):
    fields = ["window", "ramp_up", "slow_call", "hung_after"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda field: start().control.tune("a", **{field: 9}), fields))
    assert start().control.status("a").tuned == tuple(sorted(fields))


def test_the_latest_declaration_is_the_one_listed(start):
    old, new = start(), start()
    old.get("a", window=1)
    old.close()
    new.get("a", window=2)
    new.close()
    old.close()
    assert start().control.status("a").policy.window == 2


@pytest.mark.parametrize(
    "data",
    ["{not json", "[]", '{"mode": "sideways"}', '{"until": NaN}', '{"tuning": []}'],
)
def test_a_damaged_record_is_reported_skipped_and_repaired(start, connect, caplog, data):
    overwrite(connect(), "settings", "bad", data)
    breakers = start()
    breakers.control.force_open("good")
    rejection(breakers.get("good"))
    succeed(breakers.get("bad"))
    assert "damaged" in breakers.control.status("bad").problem
    assert caplog.text.count("Breaker 'bad': The stored settings record is damaged") == 1
    breakers.control.force_open("bad")
    assert breakers.control.status("bad").problem is None


def test_an_unreadable_field_costs_neither_the_mode_nor_the_other_fields(start, connect):
    data = '{"mode": "forced_open", "tuning": {"window": -1, "ramp_up": 5}}'
    overwrite(connect(), "settings", "a", data)
    breakers = start()
    breakers.control.reset("a")
    rejection(breakers.get("a"))
    status = breakers.control.status("a")
    assert (status.tuned, "cannot read window" in status.problem) == (("ramp_up",), True)
    breakers.control.untune("a", "window")
    assert breakers.control.status("a").problem is None


def test_damaged_reports_and_history_are_reported_and_skipped(start, connect, caplog):
    reports = [Report("a", "w", '{"state": 1}', 1e11), Report("*", "w", "{}", 1e11)]
    connect().publish(reports, [JournalEntry("x", "a", 1.0, True, "?")])
    control = start().control
    control.shadow("a")
    assert (len(control.statuses()), len(control.history())) == (1, 1)
    assert "a stored report is damaged" in caplog.text
    assert "a stored history entry is damaged" in caplog.text


def test_what_a_later_release_wrote_is_obeyed_as_far_as_known_and_kept(start, connect):
    store = connect()
    overwrite(store, "settings", "a", '{"mode": "forced_open", "new": 1, "tuning": {"newer": 2}}')
    overwrite(store, "another kind", "*", "?")
    breakers = start()
    rejection(breakers.get("a"))
    breakers.control.tune("a", window=5)
    breakers.close()
    (data,) = [r.data for r in store.changes(Revision()).records if r.kind == "settings"]
    assert '"new": 1' in data
    assert '"newer": 2' in data


def test_the_history_adds_up_eight_workers_that_fold_at_once(start):
    def work(number):
        worker = start(clock=None, defaults={"failure_threshold": None, "failure_rate": None})
        for _ in range(3):
            succeed(worker.get("a"), 100 + number)
            fail(worker.get("a"), 2)
            eventually(lambda: tolerating_busy(worker.control.failures))
        worker.close()

    def tolerating_busy(read):
        with suppress(StoreError):
            return read()

    with ThreadPoolExecutor(8) as workers:
        list(workers.map(work, range(8)))
    control = start(clock=None).control
    for period in ("1h", "1d", "30d"):
        (row,) = control.report("a", period=period)
        assert (row.calls, row.failed) == (3 * (8 * 102 + sum(range(8))), 3 * 8 * 2)
    assert [group.count for group in control.failures()] == [48]


def test_a_rule_binds_another_worker_a_second_later(start, clock):
    breaker, operator = start().get("a"), start().control
    succeed(breaker)
    rule = operator.shed(1, duration="1h")
    clock.advance(1)
    assert isinstance(rejection(breaker), LoadShedError)
    operator.unshed(rule.id)
    clock.advance(1)
    succeed(breaker)
