"""With Live on, a press does what the operator was aiming at, or says why not. In Chromium."""

import re
from contextlib import ExitStack
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests.support import rooms
from tests.support.calls import eventually
from tests.support.web import browser_page

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)

# The page's timer is dropped, and a test calls `refresh` in its place.
NO_TIMER = "{ const set = setTimeout; setTimeout = (f, ms) => f.name === 'refresh' || set(f, ms); }"
LONG_NAME = "webhooks/" + "customer0123456789" * 9


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page.context.browser


@pytest.fixture(scope="module", params=["admin", "flask"])
def site(request, redis_server, tmp_path_factory, browser):
    """Give the site, and the cookies of an operator."""
    database = rooms.sqlite(tmp_path_factory.mktemp("room"))
    store = f"{redis_server.url}?prefix={uuid4().hex[:12]}"
    with rooms.room(request.param, database, store) as room, browser.new_context() as context:
        room.enter(context.new_page())
        context.pages[0].close()
        yield room, context.cookies()


@pytest.fixture
def room(site):
    room, _ = site
    room.clear()
    room.add("mail")
    room.add("payments")
    return room


@pytest.fixture
def visit(site, room, browser):
    errors = []
    with ExitStack() as stack:

        def visit(path="", **options):
            context = stack.enter_context(browser.new_context(**options))
            context.add_cookies(site[1])
            context.add_init_script(NO_TIMER)
            page = context.new_page()
            page.on("pageerror", errors.append)
            page.goto(room.base + path)
            page.mouse.move(-1, -1)  # It starts in the corner, which is over Flask's page.
            return page

        yield visit
    assert not errors


def refresh(page):
    page.evaluate("refresh()")


def row(page, key):
    return page.locator(f'tr[data-key="{key}"]')


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def said(page):
    return page.locator(".messagelist li, .bb-message")


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def buttons(page):
    """Return what each button does, and where it is."""
    return page.locator("form button, button[form]").evaluate_all(
        "all => all.map(b => [b.value, b.getBoundingClientRect().x, b.getBoundingClientRect().y])"
    )


@pytest.mark.parametrize("is_pointing", [True, False])
def test_a_refresh_does_not_count_as_having_seen_a_switch(room, visit, is_pointing):
    page = visit("payments/change/")
    page.get_by_label("Reason").first.fill("it is fine")
    if is_pointing:
        button(page, "Force closed").hover()
    room.force_open("payments", actor="bob")
    refresh(page)
    expect(page.locator(".bb-summary")).to_contain_text("Every call is refused")
    button(page, "Force closed").click()
    expect(said(page)).to_contain_text("bob has switched payments to forced open")
    assert room.status("payments")["mode"] == "forced_open"
    button(page, "Force closed").click()
    expect(said(page)).to_have_text("Forced closed: payments.")
    assert room.history("payments")[0]["reason"] == "it is fine"


@pytest.mark.parametrize("pressed", ["Inject", "End the rehearsal"])
def test_nor_as_having_seen_a_rehearsal(room, visit, pressed):
    page = visit("payments/change/")
    page.get_by_label("Error", exact=True).fill("503")
    page.get_by_label("Lasts").fill("1m")
    room.inject("payments", error="TimeoutError", duration="5m", actor="bob")
    refresh(page)
    button(page, pressed).click()
    expect(said(page)).to_contain_text("bob has started a rehearsal on payments")
    assert "TimeoutError" in str(room.status("payments")["injection"])
    button(page, pressed).click()
    expect(said(page)).not_to_contain_text("bob")
    assert "TimeoutError" not in str(room.status("payments")["injection"])


@pytest.mark.parametrize("hand", ["mouse", "finger", "keyboard"])
def test_force_open_stays_as_another_presses_it(room, visit, hand):
    page = visit(has_touch=hand == "finger")
    target = button(row(page, "payments"), "Force open")
    {"mouse": target.hover, "keyboard": target.focus, "finger": target.wait_for}[hand]()
    before, point = buttons(page), middle(target)
    room.force_open("payments", actor="bob")
    refresh(page)
    assert buttons(page) == before
    expect(row(page, "payments").locator(".bb-state")).to_contain_text("Open")
    expect(page.locator(".bb-summary")).to_contain_text("broken")
    expect(button(page, "Show changes")).to_be_visible()
    if hand == "keyboard":
        page.keyboard.press("Enter")
    else:
        (page.mouse.click if hand == "mouse" else page.touchscreen.tap)(*point)
    expect(said(page)).to_contain_text("bob has switched payments")
    assert [room.status(name)["mode"] for name in ("mail", "payments")] == ["auto", "forced_open"]


def test_a_pointer_that_has_not_moved_since_the_last_press_still_counts(room, visit):
    page = visit()
    button(row(page, "mail"), "Force open").click()
    expect(said(page)).to_have_text("Forced open: mail.")
    page.wait_for_load_state()
    eventually(lambda: page.evaluate("document.getAnimations().length") == 0, 30)
    before = buttons(page)
    room.release("mail")
    refresh(page)
    assert buttons(page) == before


def test_reset_stays_as_the_circuit_closes(room, visit):
    room.call(["search"], "down", 30)
    page = visit()
    button(row(page, "search"), "Reset").hover()
    room.reset("search")
    eventually(lambda: refresh(page) or "Closed" in row(page, "search").inner_text(), 30)
    page.mouse.down()
    page.mouse.up()
    expect(said(page)).to_contain_text("Reset: search.")


def test_news_is_told_at_once_and_shown_when_asked_for_or_when_the_pointer_leaves(room, visit):
    page = visit()
    page.get_by_label("Reason").fill("over")
    row(page, "mail").hover()
    room.force_open("new", actor="bob")
    room.inject("payments", error=503, duration="1m")
    refresh(page)
    expect(row(page, "new")).to_have_count(0)
    expect(page.locator(".bb-summary")).to_contain_text(re.compile(r"broken\s+new"))
    expect(page.locator("#bb-offline")).to_contain_text("Rehearsal on payments")
    button(page, "Show changes").click()
    expect(page.locator("#bb-offline")).to_be_hidden()
    button(row(page, "new"), "Release").click()
    expect(said(page)).to_have_text("Released: new.")
    assert room.history("new")[0]["reason"] == "over"

    page.wait_for_load_state()
    page.mouse.move(1, 1)
    page.mouse.move(0, 0)
    room.force_open("payments")
    refresh(page)
    expect(page.locator("tr[data-key]").first).to_have_attribute("data-key", "payments")
    expect(page.locator("#bb-offline")).to_be_hidden()


def test_the_buttons_of_the_other_pages_stay_too(room, visit):
    rule = room.shed(0.1, breakers="storage/*")["id"]
    room.park("ann")
    room.break_broker()
    pages = [visit(path, has_touch=True) for path in ("shedding/", "parked/", "components/")]
    before = [buttons(page) for page in pages]
    room.shed(0.5, breakers="storage/*")
    room.unshed(rule)
    room.kill("bad")
    room.stop("broker")
    for page, old in zip(pages, before, strict=True):
        refresh(page)
        assert buttons(page) == old
        button(page, "Show changes").click()
        assert buttons(page) != old
    room.restart("broker")


@pytest.mark.parametrize("has_script", [True, False])
def test_a_double_click_is_one_switch_even_if_the_next_page_comes_between(room, visit, has_script):
    page = visit("?q=payments", java_script_enabled=has_script)
    # The slowest machine must not turn this into two separate clicks.
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0})
    button(row(page, "payments"), "Force open").click()
    expect(said(page)).to_have_text("Forced open: payments.")
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    page.mouse.click(*middle(button(row(page, "payments"), "Release")))
    page.wait_for_timeout(300)
    assert (sent, room.status("payments")["mode"]) == ([], "forced_open")


def test_a_press_after_the_session_ended_is_told_and_its_reason_is_kept(room, visit):
    page = visit()
    page.get_by_label("Reason").fill("maintenance")
    if room.framework == "admin":
        page.context.clear_cookies(name="sessionid")
    else:
        page.request.get(f"{room.url}logout")
    button(row(page, "payments"), "Force open").click()
    if room.framework == "flask":
        page.get_by_role("link", name="Log in").click()
    expect(said(page)).to_contain_text("Nothing was changed, because you were logged out")
    if room.framework == "admin":
        room.enter(page)
    expect(page.get_by_label("Reason")).to_have_value("maintenance")

    page.context.clear_cookies()
    refresh(page)
    told = []
    page.on("dialog", lambda dialog: (told.append(dialog.message), dialog.dismiss()))
    button(row(page, "payments"), "Force open").click()
    assert "Nothing was changed" in told[0]
    assert room.status("payments")["mode"] == "auto"


def test_a_reason_outlasts_a_search_but_not_its_switch(room, visit):
    page = visit()
    page.get_by_label("Reason").fill("maintenance")
    page.get_by_label("Duration").fill("15m")
    page.get_by_role("searchbox", name="Search by name").fill("pay")
    button(page, "Search").click()
    expect(row(page, "mail")).to_have_count(0)
    expect(page.get_by_label("Duration")).to_have_value("15m")
    button(row(page, "payments"), "Force open").click()
    expect(row(page, "payments")).to_contain_text("maintenance")
    page.wait_for_load_state()
    expect(page.get_by_label("Reason")).to_have_value("")


def test_tick_all_keeps_the_focus(room, visit):
    page = visit()
    page.get_by_label("Tick all").press("Space")
    room.force_open("payments")
    refresh(page)
    expect(row(page, "payments").locator(".bb-state")).to_contain_text("Open")
    expect(page.get_by_label("Tick all")).to_be_focused()
    expect(page.get_by_label("Tick payments")).to_be_checked()


def test_the_pages_are_readable_in_the_dark_at_1280_pixels_with_a_long_name(room, visit):
    room.call([LONG_NAME], "down", 30)
    room.inject("payments", error=503, duration="1m")
    page = visit(color_scheme="dark", viewport={"width": 1280, "height": 800})
    expect(page.locator(".bb-alert a")).to_have_css("color", "rgb(61, 43, 0)")
    for path in ("", "report/", "incidents/"):
        eventually(lambda path=path: LONG_NAME in page.goto(room.base + path).text(), 30)
        expect(page.locator(".bb-wide:has(table)")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_more_ticked_breakers_than_django_allows_fields(room, visit):
    names = [f"host/{number}" for number in range(1010)]
    room.force_close(names)
    page = visit("?q=host/&all=1")
    page.locator("#bb-all").check()
    page.locator("[name=action]").select_option("shadow")
    page.locator(".bb-bulk button").click()
    expect(said(page)).to_contain_text("Put in shadow mode")
    assert [status["mode"] for status in room.statuses("host/*")] == ["shadow"] * len(names)
