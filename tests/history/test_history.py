import random
import sysconfig
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from cb_core import CircuitOpenError, ConfigError
from cb_core.circuit.counts import histogram_of, merged_histograms, quantile
from cb_core.features.history import Recorder, folding, layout
from cb_core.stores import MemoryStore
from cb_core.stores.base import Page, Revision
from tests.support.calls import Down, boom, fail, succeed
from tests.support.http import Canned
from tests.support.stores import FaultyStore

DAY = 86400


@pytest.fixture(autouse=True)
def midnight(clock):
    clock._began = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


def counted(breakers, name="a", **options):
    (row,) = breakers.control.report(name, **options)
    return row.calls, row.failed


def stored(store):
    return [page for partition in store._partitions.values() for page in partition.values()]


@pytest.mark.parametrize("is_fleet", [False, True])
def test_a_scripted_day(make_registry, clock, is_fleet):
    """One call a minute, on the minute."""
    store = FaultyStore(clock) if is_fleet else MemoryStore(clock)
    breakers = make_registry(store)
    policy = {"failure_threshold": 1, "reset_timeout": 150, "backoff": 1, "objective": "99%"}
    down = {*range(120, 130), *range(600, 601), *range(1000, 1003)}
    control = breakers.control

    @breakers.protect("a", fallback={CircuitOpenError: lambda *_: None}, **policy)
    def call(minute):
        if minute in down:
            boom()

    for minute in range(1440):
        if minute == 900:
            control.force_open("a", duration=20 * 60 - 1)
        if minute == 995:
            control.shadow("a")
        if minute == 1010:
            control.release("a")
        with suppress(Down):
            call(minute)
        if is_fleet and minute % 1440 in {*range(119, 135), *range(599, 605), *range(999, 1005)}:
            for _ in range(4):  # The verdict takes a few rounds, all at this same moment.
                breakers._worker().sync.run(bool)
                breakers.close()
        clock.advance(60)

    (row,) = control.report("a", period="1d", until="2030-01-01")
    # It opens at 120, is probed in vain at 123, 126 and 129, and closes at 132: 4 fail, 8 refused.
    # It opens at 600 and closes at 603: 1 fails, 2 are refused.
    # It is forced open from 900 to just before 920: 20 are refused.
    # In shadow mode 3 fail at 1000 to 1002, and none is refused.
    failures, refused = 4 + 1 + 3, 8 + 2 + 20
    assert (row.calls, row.failed) == (1440, failures + refused)
    assert row.availability == (1440 - 38) / 1440
    assert row.availability_with_fallbacks == (1440 - 8) / 1440
    assert row.minutes_open == pytest.approx(12 + 3 + 20, abs=0.05)
    assert row.minutes_forced_open == pytest.approx(20, abs=0.05)
    assert (row.incidents, row.mean_time_to_recover) == (2, pytest.approx((12 + 3) / 2 * 60, abs=1))
    assert row.minutes_allowed == 1440 * 0.01
    assert row.budget_left == pytest.approx(1 - 38 / 14.4)
    assert (row.since.isoformat(), row.until.day) == ("2030-01-01T00:00:00+00:00", 2)
    assert sum(group.count for group in control.failures("a")) == failures
    (morning,) = control.report("a", period="3h", until="2030-01-01 03:00")
    assert (morning.calls, morning.failed, morning.incidents) == (180, 12, 1)


@pytest.mark.parametrize(("objective", "seconds"), [("99.95%", 21.6 * 60), (0.99999, 25.92)])
def test_what_an_objective_allows_in_30_days(breakers, objective, seconds):
    breakers.get("a", objective=objective)
    (row,) = breakers.control.report()
    assert (60 * row.minutes_allowed, row.availability) == (pytest.approx(seconds), None)


def test_an_outage_that_is_going_on_or_was_reset_counts(breakers, clock):
    fail(breakers.get("a", failure_threshold=1, reset_timeout="1h"))
    clock.advance("10m")
    (row,) = breakers.control.report()
    assert (row.minutes_open, row.incidents, row.mean_time_to_recover) == (10, 1, None)
    breakers.control.reset("a")
    clock.advance("10m")
    (row,) = breakers.control.report()
    assert (row.minutes_open, row.incidents, row.mean_time_to_recover) == (10, 1, 600)


def test_a_call_and_its_retries_are_one_and_the_register_has_each_failure(breakers, clock):
    outcomes = [boom, boom, int, boom, boom, boom, boom]
    call = breakers.protect("a", retries=2, fallback={Down: str})(lambda: outcomes.pop(0)())
    call(), call()
    clock.sleep = lambda _: breakers.control.force_open("a")
    call()
    (row,), (group,) = breakers.control.report(), breakers.control.failures()
    assert (row.calls, row.failed, row.availability_with_fallbacks) == (3, 2, 1)
    assert (group.type, group.count) == ("Down", 6)
    assert group.place.startswith("tests.support.calls:") and group.place.endswith(" in boom")


def test_a_failure_is_placed_in_the_projects_own_code_and_scrubbed(breakers, mount, clock):
    mount("a", inner=Canned()).get("http://down.invalid/")
    clock.advance(7)
    with suppress(requests.RequestException):
        breakers.get("a").call(lambda: requests.get("no scheme?token=secret"))
    newest, oldest = breakers.control.failures()
    assert (newest.type, oldest.type) == ("InvalidURL", "HTTP 500")
    assert {group.place.partition(":")[0] for group in (newest, oldest)} == {__name__}
    assert (newest.last_seen - oldest.first_seen).seconds == 7
    assert "secret" not in newest.sample


@pytest.mark.parametrize("send", ["urllib.request.urlopen", "httpx.get", "httpx2.get"])
def test_a_packages_failure_is_placed_in_it_and_not_in_its_client_or_launcher(
    breakers, tmp_path, send
):
    def run_as(module, path, source, **names):
        names["__name__"] = module
        exec(compile(source, str(path), "exec"), names)
        return names

    source = f"def call(): import {send.rpartition('.')[0]}; {send}('no scheme')"
    call = run_as("sso.views", tmp_path / "site-packages/sso/views.py", source)["call"]
    launcher = Path(sysconfig.get_path("scripts"), "gunicorn")
    source = "def main():\n    with suppress(Exception): breaker.call(call)"
    names = {"breaker": breakers.get("a"), "call": call, "suppress": suppress}
    server = threading.Thread(target=run_as("__main__", launcher, source, **names)["main"])
    server.start()
    server.join()
    assert [group.place for group in breakers.control.failures()] == ["sso.views:1 in call"]


def test_the_register_stays_bounded_in_a_storm_and_loses_no_count(breakers, clock):
    breakers.control.force_close("a")
    for number in range(2000):
        fail(breakers.get("a"), error=type(f"Error{number % 700}", (Exception,), {})(number))
        clock.advance(0.05)
    groups = breakers.control.failures()
    assert (len(groups), sum(group.count for group in groups)) == (layout.GROUPS + 1, 2000)
    assert groups[0].sample == "Error599"


def test_history_is_rolled_up_and_pruned_by_the_workers_to_the_stated_size(make_registry, clock):
    store = MemoryStore(clock)
    breaker, dice = make_registry(store).get("a"), random.Random(1)
    for pause in [DAY] * 120 + [3600] * 100 + [60] * 200:
        for _ in range(50):
            breaker.call(clock.advance, 0.001 * dice.lognormvariate(0, 1))
        clock.advance(pause)
    assert 270 < len(stored(store)) < 310
    assert sum(len(page.data) for page in stored(store)) < 150_000


def test_hosts_without_number_are_pooled(make_registry, mount, clock):
    store = MemoryStore(clock)
    breakers = make_registry(store, max_breakers=5)
    session = mount(on=breakers, inner=Canned(), group="hooks")
    for number in range(300):
        session.get(f"http://host{number}.invalid/")
        clock.advance(0.1)
    calls = {row.name: row.calls for row in breakers.control.report() if row.calls}
    assert (len(calls), calls["hooks/*"]) == (6, 295)


@pytest.mark.parametrize("lands", [False, True])
def test_a_delta_whose_reply_was_lost_counts_once(make_registry, clock, monkeypatch, lands):
    store = MemoryStore(clock)
    worker, reader, write = make_registry(store), make_registry(store), store.write_pages

    def lossy(pages, expected=None):
        if lands:
            write(pages, expected)
        raise TimeoutError

    succeed(worker.get("a"), 3)
    clock.advance(6)
    with monkeypatch.context() as patch:
        patch.setattr(store, "write_pages", lossy)
        succeed(worker.get("a"))
    assert counted(reader) == (3 if lands else 0, 0)
    assert counted(worker) == (4, 0)


def test_a_write_that_a_client_repeats_after_a_fold_counts_once(make_registry, clock, monkeypatch):
    store = MemoryStore(clock)
    worker, write = make_registry(store), store.write_pages

    def repeating(pages, expected=None):
        monkeypatch.undo()
        write(pages, expected)
        folding.take_turn(store, clock.time(), 400)
        return write(pages, expected)

    succeed(worker.get("a"), 3)
    monkeypatch.setattr(store, "write_pages", repeating)
    assert counted(worker) == (3, 0)


def test_history_goes_on_in_a_flushed_store(make_registry, clock):
    store = MemoryStore(clock)
    worker = make_registry(store)
    for calls in (3, 2):
        succeed(worker.get("a"), calls)
        assert counted(worker) == (calls, 0)
        store.__init__(clock)


def test_no_round_handles_a_whole_backlog(make_registry, clock, monkeypatch):
    store, sizes = MemoryStore(clock), []
    worker, write = make_registry(store), store.write_pages
    monkeypatch.setattr(store, "write_pages", lambda *a: sizes.append(len(a[0])) or write(*a))
    for number in range(1000):
        succeed(worker.get(f"b{number}"))
    for _ in range(150):
        clock.advance(1)
        succeed(worker.get("a"))
    assert len(store.pages([layout.TOTALS])) == 1001
    assert max(sizes) < 400


def test_a_call_makes_few_reports_and_statuses_stay_exact(make_registry, clock):
    store = MemoryStore(clock)
    worker = make_registry(store)
    for breaker in [worker.get(f"b{number}") for number in range(200)]:
        succeed(breaker, 2)
    clock.advance(6)
    succeed(worker.get("b0"))
    assert 0 < len(store.reports(0)) < 50
    assert len(store.changes(Revision()).records) < 50
    assert sorted(status.calls for status in worker.control.statuses()) == [2] * 199 + [3]


def test_forced_time_is_kept_though_its_operators_process_sends_nothing(make_registry, clock):
    store = MemoryStore(clock)
    operator = make_registry(store).control
    operator.force_open("a")
    clock.advance("2h")
    operator.release("a")
    assert make_registry(store).control.report("a")[0].minutes_forced_open == 120


def test_two_workers_that_fold_at_once_count_once(make_registry, clock, monkeypatch):
    store = MemoryStore(clock)
    worker, write = make_registry(store), store.write_pages
    succeed(worker.get("a"), 3)
    Recorder.of(worker._worker()).send()

    def overtaken(pages, expected=None):
        monkeypatch.undo()
        folding.take_turn(store, clock.time(), 400)
        return write(pages, expected)

    monkeypatch.setattr(store, "write_pages", overtaken)
    assert counted(worker) == (3, 0)


def test_of_workers_that_find_a_turn_due_only_one_reads_the_deltas(
    make_registry, clock, monkeypatch
):
    store, partitions = MemoryStore(clock), []
    worker, pages = make_registry(store), store.pages
    succeed(worker.get("a"))
    Recorder.of(worker._worker()).send()

    def racing(asked, *rest, **options):
        found = pages(asked, *rest, **options)
        partitions.extend(asked)
        if len(partitions) == 1:
            folding.take_turn(store, clock.time(), 400, unless_within=15)
        return found

    monkeypatch.setattr(store, "pages", racing)
    folding.take_turn(store, clock.time(), 400, unless_within=15)
    assert partitions.count(layout.DELTAS) == 1


def test_a_backlog_is_folded_in_turns_and_slows_the_senders(make_registry, clock):
    store = MemoryStore(clock)
    worker = make_registry(store)
    for _ in range(1000):
        succeed(worker.get("a"))
        Recorder.of(worker._worker()).send()
    turns = [folding.take_turn(store, clock.time() + 20 * number, 400) for number in range(1, 8)]
    assert (all(turn.has_more for turn in turns), turns[-1].pace) == (True, 2 * folding.PACE)
    assert counted(worker) == (1000, 0)


def test_a_store_without_history_still_serves_and_loses_nothing(make_registry, clock, caplog):
    store = FaultyStore(clock)
    store.history_error = OSError("no such table")
    breakers = make_registry(store)
    for _ in range(400):
        succeed(breakers.get("a"))
        clock.advance(60)
    assert not breakers._worker().sync.is_cut_off
    assert len(Recorder.of(breakers._worker())._sender.get().deltas["a"].minutes) <= 240
    assert caplog.text.count("Cannot record history") == 1
    store.history_error = None
    assert counted(breakers) == (400, 0)


@pytest.mark.parametrize(
    "junk", ["{", '{"counts": {"calls": "x"}, "a": 1, "failures": [1], "minutes": [1], "open": 1}']
)
def test_a_damaged_page_is_reported_and_replaced(make_registry, clock, caplog, junk):
    store = MemoryStore(clock)
    day = layout.DAYS.partition(layout.DAYS.number(clock.time()))
    store.write_pages([Page(partition, "a", junk, 2e9) for partition in (day, *layout.MIXED[1:])])
    breakers = make_registry(store)
    fail(breakers.get("a"))
    assert (counted(breakers), len(breakers.control.failures())) == ((1, 1), 1)
    assert "is damaged" in caplog.text


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=200), st.sampled_from([0.5, 0.99]))
def test_a_merged_quantile_is_within_six_percent(durations, share):
    merged = merged_histograms(histogram_of(part) for part in (durations[::2], durations[1::2]))
    exact = sorted(durations)[-int(-share * len(durations) // 1) - 1]
    assert quantile(merged, share) == pytest.approx(exact, rel=0.06)


def test_the_status_has_the_rate_and_the_latency_of_a_busy_breaker(breakers, clock):
    dice, call = random.Random(1), breakers.protect("a")(clock.advance)
    for _ in range(20_000):
        call(0.02 if dice.random() < 0.03 else 0.0005)
    status = breakers.get("a").status()
    assert (status.p50, status.p99) == pytest.approx((0.0005, 0.02), rel=0.06)
    assert status.calls_per_second == pytest.approx(20_000 / clock.monotonic(), rel=0.06)


@pytest.mark.parametrize(
    ("options", "why"),
    [({"period": "94d"}, "kept for 92 days"), ({"until": "31/01/2030"}, "such as 2030-01-31")],
)
def test_a_wrong_period_says_why(breakers, options, why):
    with pytest.raises(ConfigError, match=why):
        breakers.control.report(**options)
