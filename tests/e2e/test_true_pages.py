"""The pages say what is so, in Chromium with Live on.

The test's own process supplies the workers, on the Redis that both sites use.
"""

import re
import time
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from cb_core import RESTART, Registry, RejectedError
from tests.e2e.test_operators import press, row, said
from tests.guards.test_adaptive import traffic
from tests.support import rooms
from tests.support.calls import eventually, fail, rejection, succeed
from tests.support.mail import Resource
from tests.support.web import browser_page

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)
REAL_TIME = SimpleNamespace(monotonic=time.monotonic, advance=time.sleep)


@pytest.fixture(scope="module", params=["admin", "flask"])
def site(request, redis_server, tmp_path_factory):
    store = f"{redis_server.url}?prefix={uuid4().hex[:12]}"
    database = rooms.sqlite(tmp_path_factory.mktemp("room"))
    with rooms.room(request.param, database, store) as room, browser_page() as page:
        room.enter(page)
        yield SimpleNamespace(room=room, page=page, store=store)


@pytest.fixture
def visit(site):
    site.room.clear()

    def visit(path=""):
        site.page.mouse.move(0, 0)
        site.page.goto(site.room.base + path)
        expect(site.page.get_by_label("Live", exact=True)).to_be_checked()
        return site.page

    return visit


@pytest.fixture
def start_worker(site):
    with ExitStack() as stack:

        def start(service="shop"):
            worker = Registry(site.store, service=service, max_store_wait=30)
            stack.callback(worker.close)
            return worker

        yield start


def green(page):
    return page.locator(".messagelist .success, .bb-message.success")


def test_enforce_ends_an_operators_shadow_mode_or_says_why_not(visit, start_worker):
    worker = start_worker()
    worker.control.shadow("trial", actor="ann")
    worker.control.force_close("forced", actor="bob")
    fail(trial := worker.get("trial", reset_timeout="1h"), 5)
    page = visit()
    for name in ("trial", "forced"):
        page.get_by_label(f"Tick {name}").check()
    page.get_by_label("Ticked breakers").select_option(label="Enforce")
    press(page, "Apply")
    expect(green(page)).to_have_text(["Enforced: trial."])
    expect(said(page).first).to_contain_text("forced is still in the mode Forced closed, by bob")
    eventually(lambda: trial.status().mode == "auto")
    assert rejection(trial)


def test_a_rule_for_every_call_shows_as_it_begins(visit, start_worker):
    worker = start_worker()
    succeed(worker.get("search"))
    worker.control.statuses()
    page = visit("search/change/")
    expect(page.locator(".bb-summary").first).to_contain_text("Calls go through")
    rule = worker.control.shed("100%", breakers="search")
    words = f"Letting 0% through: rule {rule.id} sheds 100% of low and normal calls"
    expect(page.locator(".bb-summary").first).to_contain_text(words)
    expect(row(visit(), "search")).to_contain_text(words)


def test_adaptive_control_and_a_rule_are_both_told_and_in_the_history(visit, start_worker):
    worker = start_worker()
    breaker = worker.get("tips", adaptive=True)
    worker.control.shed("40%", breakers="tips")

    def last_action():
        return worker.control.history("tips")[0].action

    traffic(breaker, REAL_TIME, 3, 0.01)
    overload = partial(traffic, breaker, REAL_TIME, 12, 0.01, capacity=10)
    eventually(lambda: overload() < 0.5 and last_action() == "limited", 90)
    page = visit("tips/change/")
    summary = page.locator(".bb-summary").first.inner_text()
    through, refused = re.search(r"Letting (\d+)%.* sheds 40%.* refuses (\d+)%", summary).groups()
    assert int(through) == pytest.approx(0.6 * (100 - int(refused)), abs=1.5)
    expect(page.get_by_text("Began limiting").first).to_be_visible()
    eventually(lambda: traffic(breaker, REAL_TIME, 1, 0.01) and last_action() == "unlimited", 90)
    expect(page.get_by_text("Stopped limiting").first).to_be_visible()


def test_tuning_adaptive_on_shows_failure_rate_as_off(site, visit):
    site.room.add("search")
    page = visit("search/change/")
    failure_rate = page.get_by_role("row").filter(has=page.locator("#policy_failure_rate"))
    expect(failure_rate).to_contain_text("50% built in")
    page.locator("#policy_adaptive").fill("on")
    press(page, "Save policy")
    expect(failure_rate).to_contain_text("off from adaptive=on")


def test_an_incident_ends_on_a_page_that_was_left_open(visit, start_worker, monkeypatch):
    worker, name = start_worker(), uuid4().hex
    fail(breaker := worker.get(name, reset_timeout="1h"), 5)
    eventually(lambda: rejection(breaker) and worker.control.incidents(name))
    page = visit(f"incidents/?name={name}")
    expect(page.get_by_text("Ongoing")).to_be_visible()
    monkeypatch.setattr("cb_core.features.incidents.record.QUIET_SECONDS", 1)
    worker.control.reset(name)
    eventually(lambda: succeed(breaker) or worker.control.incidents(name)[0].ended, 90)
    expect(page.get_by_text("Recovered", exact=True)).to_be_visible()


def test_restarted_workers_are_not_counted(visit, start_worker):
    name = uuid4().hex

    def start_two():
        workers = [start_worker(), start_worker()]
        for worker in workers:
            for _ in range(5):
                with suppress(RejectedError, OSError), worker.get(name, reset_timeout="1h"):
                    raise OSError
            worker.control.statuses()
        return workers

    for worker in start_two():
        worker.close()
    start_two()
    expect(row(visit(), name)).to_contain_text("open in 2 of 2 workers")


def test_the_child_of_a_stopped_component_is_stopped(visit, start_worker):
    worker = start_worker()
    pool = Resource(worker, "pool", on={OSError: RESTART})
    Resource(worker, "cursor", parent=pool.component, on={OSError: RESTART}).get()
    worker.control.components()
    page = visit("components/")
    worker.control.stop("pool")
    expect(row(page, "cursor")).to_contain_text("Stoppedit needs pool, which is stopped")
    press(row(page, "cursor"), "Restart")
    expect(said(page)).to_contain_text(["cursor cannot run yet: it needs pool, which is stopped."])
    expect(green(page)).to_have_count(0)


@pytest.mark.parametrize("kind", ["flagged", "failing"])
def test_a_replay_that_delivers_nothing_is_not_green(site, visit, kind):
    (id,) = site.room.park("bad")
    if kind == "flagged":
        site.room.lose_function(id)
    for _ in range(2):  # The second finds it flagged, or failed, already.
        page = visit("parked/")
        press(page, "Replay now")
        expect(said(page)).to_contain_text(["Delivered 0 parked calls"])
        expect(said(page)).to_contain_text(["has no function" if kind == "flagged" else "1 failed"])
        expect(green(page)).to_have_count(0)


def test_a_preview_lists_the_idle_breakers_that_the_rule_would_hit(visit, start_worker):
    worker = start_worker("batch")
    worker.protect("idle/low", priority="low")(lambda: None)
    worker.protect("idle/critical", priority="critical")(lambda: None)
    worker.control.statuses()
    page = visit("shedding/?breakers=idle/*")
    listed = page.locator("#bb-preview tbody th")
    expect(listed).to_have_text(["idle/low"])
    page.get_by_label("Calling services").fill("another")
    expect(listed).to_have_count(0)
