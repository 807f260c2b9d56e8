"""The control room does what an operator asked, and says what is so. In Chromium."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests.support import rooms, servers
from tests.support.web import get

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)

FRAMEWORKS = ["admin-redis", "flask-redis"]
in_both = pytest.mark.parametrize("room", FRAMEWORKS, indirect=True)
on_every_store = pytest.mark.parametrize(
    "room", [*FRAMEWORKS, "admin-postgresql", "admin-mariadb"], indirect=True
)
LONG_ERROR = "Max retries exceeded with url: /v1/charges, since the pool has no connection. " * 4


@pytest.fixture(scope="module")
def sites(redis_server, tmp_path_factory):
    """Start each site on first use. Those on Redis share their store."""
    started, redis = {}, f"{redis_server.url}?prefix={uuid4().hex[:12]}"
    with ExitStack() as stack:

        def site(name):
            framework, store = name.split("-")
            if name not in started:
                if store in ("postgresql", "mariadb"):
                    arguments = [stack.enter_context(getattr(servers, store)()).database]
                else:
                    arguments = [rooms.sqlite(tmp_path_factory.mktemp("room")), redis]
                is_themed = store == "themed"
                started[name] = stack.enter_context(
                    rooms.room(framework, *arguments, is_themed=is_themed)
                )
            return started[name]

        yield site


@pytest.fixture
def room(request, sites):
    room = sites(request.param)
    room.clear()
    return room


def row(page, key):
    return page.locator(f'tr[data-key="{key}"]')


def press(where, name):
    where.get_by_role("button", name=name, exact=True).click()


def said(page):
    return page.locator(".messagelist li, .bb-message")


def double_click(page, button):
    """Send a form twice at once, and then let the browser send it, as it does the last click."""
    fields = button.evaluate("button => [...new FormData(button.form, button)]")
    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    options = {"data": list(map(tuple, fields)), "cookies": cookies, "allow_redirects": False}
    url = page.url.partition("#")[0]
    with ThreadPoolExecutor(2) as pool:
        copies = [pool.submit(get, url, "POST", **options) for _ in range(2)]
        button.click()
        assert {copy.result().status_code for copy in copies} <= {302, 303}


@on_every_store
def test_a_double_click_makes_one_change_and_one_true_message(room, page):
    name = uuid4().hex
    room.add(name)
    page = page.context.browser.new_context(java_script_enabled=False).new_page()
    room.enter(page, f"?q={name}")
    double_click(page, row(page, name).get_by_role("button", name="Force open"))
    expect(said(page)).to_have_text([f"Forced open: {name}."])
    assert [entry["action"] for entry in room.history(name)].count("force_open") == 1

    page.goto(room.base + "shedding/")
    page.get_by_label("Share to refuse").fill("40%")
    double_click(page, page.get_by_role("button", name="Start shedding"))
    expect(said(page)).to_have_text([re.compile("^Shedding 40%")])
    assert len(room.rules()) == 1
    double_click(page, page.get_by_role("button", name="End"))
    expect(said(page)).to_have_text([re.compile("^No longer shedding")])

    room.park("ann")
    page.goto(room.base + "parked/")
    double_click(page, page.get_by_role("button", name="Replay now"))
    expect(said(page)).to_have_text(["Delivered 1 parked call; 0 left."])


@in_both
def test_so_does_a_real_one(room, page):
    room.enter(page, "shedding/")
    page.get_by_label("Share to refuse").fill("40%")
    # The click of a real mouse does not wait for the page that the one before it asked for.
    page.get_by_role("button", name="Start shedding").evaluate(
        "button => { button.click(); setTimeout(() => button.click(), 10); }"
    )
    expect(said(page)).to_have_text([re.compile("^Shedding 40%")])
    assert len(room.rules()) == 1


@on_every_store
def test_ticked_rows_are_switched_as_they_were_seen(room, page):
    names = [f"{uuid4().hex[:6]}/{letter}" for letter in "abc"]
    for name in names:
        room.add(name)
    switched, removed, calm = names
    room.enter(page)
    for name in names:
        page.get_by_label(f"Tick {name}").check()
    room.force_open(switched, actor="ann")
    room.remove(removed)
    expect(row(page, removed)).to_have_class("bb-outdated")
    expect(row(page, switched)).to_contain_text("Open")
    page.get_by_label("Ticked breakers").select_option(label="Shadow")
    press(page, "Apply")
    expect(said(page)).to_contain_text(f"ann has switched {switched} to forced open")
    expect(said(page)).to_contain_text(f"someone has removed {removed}")
    assert [room.status(name) and room.status(name)["mode"] for name in names] == [
        *("forced_open", None, "auto")
    ]
    press(page, "Apply")  # Now that they have been told.
    expect(said(page)).to_contain_text("Put in shadow mode")
    assert (room.status(calm)["mode"], room.status(removed)) == ("shadow", None)


@on_every_store
def test_a_rule_that_another_has_changed_or_ended(room, page):
    rule = room.shed(0.1)["id"]
    room.enter(page, f"shedding/?rule={rule}")
    room.reshed(rule, share=0.2, actor="ann")
    page.get_by_label("Share to refuse").fill("90%")
    page.get_by_label("Duration").fill("soon")
    press(page, "Change the rule")
    expect(said(page)).to_contain_text("Invalid duration")
    page.get_by_label("Duration").fill("")
    press(page, "Change the rule")
    expect(said(page)).to_contain_text(f"ann has changed the rule {rule} to 20% of")
    assert room.rules()[0]["share"] == 0.2
    press(page, "Change the rule")
    expect(said(page)).to_contain_text("Now shedding 90%")

    page.goto(f"{room.base}shedding/?rule={rule}")
    room.unshed(rule)
    expect(page.locator("#bb-offline")).to_contain_text("That rule has ended.")


@on_every_store
def test_parked_calls_are_requeued_and_discarded_as_they_were_listed(room, page):
    first, second = room.kill("bad1", "bad2")
    waiting, delivered = room.park("ann", "bob")
    room.enter(page, "parked/")
    for id in (first, waiting, delivered):
        page.get_by_label(f"Tick {id}").check()
    room.replay(ids=delivered)
    page.get_by_label("Ticked calls").select_option("requeue")
    press(page, "Apply")
    expect(said(page).first).to_have_text("Requeued 1 parked call.")
    expect(said(page).last).to_contain_text(f"{waiting[:8]} is waiting, not dead or flagged")
    expect(said(page).last).to_contain_text(f"{delivered[:8]} is not parked")
    expect(row(page, first).locator("[data-label='Failed replays']")).to_have_text("0")
    expect(row(page, first)).to_contain_text("the next replay")
    expect(row(page, second)).to_contain_text("never, unless requeued")

    (third,) = room.kill("bad3")
    press(page, "Discard the dead")
    expect(page.get_by_role("row")).to_contain_text(["Id", second[:8], third[:8]])
    (newly_dead,) = room.kill("bad4")
    room.requeue(ids=third)
    press(page, "Discard")
    expect(said(page).first).to_have_text("Discarded 1 parked call.")
    assert {call["id"] for call in room.parked()} == {first, waiting, third, newly_dead}


@in_both
def test_each_policy_conflict_is_shown_whatever_else_was_wrong(room, page):
    room.add("search")
    room.enter(page, "search/change/")
    room.tune("search", window="3m", ramp_up="9s")
    for field, text in {"window": "2m", "ramp_up": "5s", "jitter": "lots"}.items():
        page.get_by_label(field, exact=True).fill(text)
    press(page, "Save policy")
    for conflict in ("tuned window to 3m", "tuned ramp_up to 9s"):
        expect(page.locator(".bb-policy")).to_contain_text(conflict)
    room.tune("search", window="4m")
    page.get_by_label("jitter", exact=True).fill("")
    press(page, "Save policy")
    expect(said(page)).to_contain_text("tuned window to 4m")
    assert room.status("search")["policy"]["window"] == 240


@in_both
def test_back_to_changes_only_its_own_field(room, page):
    room.add("search", window="3m")
    room.enter(page, "search/change/")
    page.get_by_label("ramp_up", exact=True).fill("5s")
    press(page, "Back to 1m")
    expect(said(page).last).to_contain_text("Not saved: ramp_up=5s")
    assert room.status("search")["tuned"] == []


@in_both
def test_remove_deletes_only_the_tuning_that_it_listed(room, page):
    room.add("old", window="3m")
    other = page.context.browser.new_page()
    room.enter(page, "old/delete/")
    room.enter(other, "old/change/")
    expect(page.get_by_text("That deletes this tuning: window=3m.")).to_be_visible()
    room.tune("old", ramp_up="9s")
    press(page, "Remove")
    expect(page.get_by_text("That deletes this tuning: ramp_up=9s, window=3m.")).to_be_visible()
    assert room.status("old")["tuned"] == ["ramp_up", "window"]
    press(page, "Remove")
    expect(said(page)).to_have_text("Removed: old.")
    other.bring_to_front()
    expect(other.locator("#bb-offline")).to_contain_text("There is no breaker named 'old'")


@in_both
def test_what_is_typed_goes_with_whichever_button_it_fits(room, page):
    room.force_open(["one", "two"])
    room.enter(page)
    page.get_by_label("Reason").fill("it is back")
    page.get_by_label("Reason").press("Enter")  # It presses nothing.
    press(page.get_by_role("listitem").filter(has_text="one, by"), "Release")
    expect(said(page)).to_have_text("Released: one.")
    assert room.history("one")[0]["reason"] == "it is back"
    page.get_by_label("Duration").fill("15m")
    press(row(page, "two"), "Release")
    expect(said(page).first).to_have_text("Released: two.")


@in_both
def test_a_part_with_selected_text_says_that_it_is_paused(room, page):
    room.add("search")
    room.enter(page, "search/change/")
    facts, notice = page.locator("[data-live=facts]"), page.locator("#bb-offline")
    page.mouse.move(0, 0)
    facts.locator(".bb-summary").select_text()
    room.force_open("search")
    expect(notice).to_contain_text("paused while text is selected")
    expect(facts).to_have_class("bb-outdated")
    page.evaluate("getSelection().removeAllRanges()")
    expect(facts).to_contain_text("Every call is refused")
    expect(notice).to_be_hidden()
    page.get_by_label("Live").uncheck()
    expect(notice).to_contain_text("Live is switched off")
    page.context.clear_cookies()
    page.get_by_label("Live").check()
    expect(notice).to_contain_text("You are logged out")


@in_both
def test_the_forms_and_the_history_show_true_values(room, page):
    room.call(["plain"])
    room.call(["batch"], level="low")
    room.force_open("timed", duration=0.2)
    room.enter(page, "shedding/")
    page.get_by_label("normal").uncheck()
    expect(page.locator("#bb-preview .bb-name")).to_have_text(["batch"])

    page.goto(room.base + "add/")
    declared = page.get_by_role("row").filter(has=page.get_by_label("reset_timeout", exact=True))
    expect(declared).to_contain_text(re.compile("(100s|1m ?40s) from defaults"))

    page.goto(room.base + "timed/change/")
    ended = page.get_by_role("row").filter(has_text="Time ran out").first
    expect(page.locator(".bb-facts")).to_contain_text(ended.locator("td").first.inner_text())

    page.goto(room.base + "report/")
    page.get_by_role("textbox", name="Period").fill("soon")
    press(page, "CSV")
    expect(page.get_by_role("alert").filter(has_text="Invalid period=soon")).to_be_visible()
    expect(page.get_by_role("textbox", name="Period")).to_have_value("soon")


@pytest.mark.parametrize("framework", ["admin", "flask"])
def test_the_pages_after_a_restart_a_replay_and_the_loss_of_the_store(framework, page, tmp_path):
    with ExitStack() as store, ExitStack() as site:
        url = store.enter_context(servers.redis_server()).url
        with rooms.room("flask", rooms.sqlite(tmp_path), url) as old:
            old.break_broker()
            assert old.components()[0]["state"] == "restarting"
        room = site.enter_context(rooms.room(framework, rooms.sqlite(tmp_path), url))
        room.enter(page, "components/")
        expect(row(page, "broker")).to_contain_text("no worker has used it lately")

        room.take_orders(sent=20, parked=5)
        page.goto(room.base + "report/?name=mail")
        for label, figure in {"Calls": "25", "Available": "80%", "With fallbacks": "100%"}.items():
            expect(page.locator(f"[data-label='{label}']")).to_have_text(figure)

        page.goto(room.base + "shedding/")
        page.get_by_label("Share to refuse").fill("40%")
        page.get_by_label("Reason").fill("too slow")
        store.close()
        press(page, "Start shedding")
        expect(page.get_by_role("button", name="Send it again")).to_be_visible()
        expect(page.get_by_label("Share", exact=True)).to_have_value("40%")
        expect(page.get_by_label("Reason")).to_have_value("too slow")


@pytest.mark.parametrize("room", ["flask-redis"], indirect=True)
def test_a_page_says_which_parked_calls_it_cannot_see(room, page, sites):
    shop = sites("admin-redis")
    shop.park("ann")
    room.enter(page, "parked/")
    expect(page.get_by_text("cannot see the calls that the service shop parks in")).to_be_visible()
    expect(page.locator(".bb-summary .bb-closed")).to_have_count(0)


@pytest.mark.parametrize("room", [*FRAMEWORKS, "admin-themed"], indirect=True)
def test_five_open_breakers_of_150_are_on_the_first_screen(room, page):
    broken = [f"vendor-{number}.payments.example.com:443" for number in range(5)]
    room.call([f"healthy/{number}" for number in range(145)])
    room.call(broken, LONG_ERROR, 30)
    room.shadow([f"healthy/{number}" for number in range(4)])
    room.shed(0.1, breakers="healthy/*")
    room.park("ann")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="dark")
    room.enter(page)

    expect(page.locator(".bb-summary")).to_contain_text(re.compile(r"5 of 1\d\d broken"))
    expect(page.locator(".bb-map a.bb-map-open")).to_have_count(5)  # The fleet's verdict is in.
    page.get_by_label("Live").uncheck()  # So that no row is replaced while it is measured.
    expect(page.locator("#bb-offline")).to_be_visible()
    floor = page.locator(".bb-actions").bounding_box()["y"]
    for name in broken:
        expect(page.locator(".bb-summary")).to_contain_text(name)
        box = row(page, name).bounding_box()
        assert box["y"] + box["height"] <= floor <= 800
        assert row(page, name).get_by_role("link").bounding_box()["height"] < 24, "it is whole"
        expect(row(page, name).get_by_role("button")).to_have_count(1)
        expect(page.locator(".bb-map a.bb-map-open").filter(has_text=name)).to_have_count(1)
    assert row(page, "healthy/10").bounding_box()["height"] < 40, "one line"
    expect(page.locator(".bb-wide:has(#result_list)")).to_have_count(0)

    expect(page.get_by_role("button", name="Apply")).to_be_hidden()
    tick = page.get_by_label(f"Tick {broken[0]}")
    if "admin-interface" in page.content():  # Its pages stay light, so its boxes must too.
        expect(tick).to_have_css("color-scheme", "light")
    tick.check()
    expect(page.get_by_role("button", name="Apply")).to_be_in_viewport()
    page.set_viewport_size({"width": 780, "height": 800})
    expect(row(page, broken[0]).get_by_role("button")).to_be_in_viewport()
