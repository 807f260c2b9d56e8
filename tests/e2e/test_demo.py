"""The example project under gunicorn: four preloaded workers each for Django and Flask."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from example_project import demo as program
from tests.support.calls import eventually
from tests.support.projects import python
from tests.support.web import from_every_worker, get

pytestmark = pytest.mark.slow

PROMISE = 1  # Seconds after which a switch binds every call.


def log_in(page, demo):
    page.goto(demo.admin)
    page.get_by_label("Username").fill(demo.username)
    page.get_by_label("Password:").fill(demo.password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(demo.admin)


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def statuses(url):
    return list(from_every_worker(url).values())


@pytest.mark.parametrize("theme", ["admin_interface", "stock"])
def test_a_switch_in_the_admin_reaches_every_worker(start_demo, page, theme):
    demo = start_demo("--no-traffic", *(["--stock-admin"] if theme == "stock" else []))
    checkout = demo.shop + "checkout/"
    assert statuses(checkout) == [{200}] * 4
    log_in(page, demo)
    assert ("admin-interface" in page.content()) == (theme == "admin_interface")

    page.get_by_label("Reason").fill("provider maintenance")
    row(page, "payments").get_by_role("button", name="Force open").click()
    expect(row(page, "payments")).to_contain_text("by admin, until released: provider maintenance")
    time.sleep(PROMISE)
    assert statuses(checkout) == [{503}] * 4

    page.get_by_label("Tick all").check()
    page.get_by_label("Ticked breakers").select_option(label="Release")
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_text("Released: checkout page, delivery, mail, payments")).to_be_visible()
    time.sleep(PROMISE)
    assert statuses(checkout) == [{200}] * 4


def test_a_switch_from_the_flask_command_reaches_every_worker(start_demo):
    demo = start_demo("--no-traffic")
    assert statuses(demo.flask) == [{200}] * 4
    for switch, status in [("force-open", 503), ("release", 200)]:
        python("-m", "flask", "-A", "example_project.service", "breakers", switch, "*", **demo.env)
        time.sleep(PROMISE)
        assert statuses(demo.flask) == [{status}] * 4


def test_an_outage_from_the_first_failure_to_the_recovery(start_demo, page):
    demo = start_demo()
    log_in(page, demo)

    def admin_says(text):
        page.goto(demo.admin)
        return text in row(page, "recommendations").locator(".bb-state .bb-badge").inner_text()

    def press(button):
        page.goto(demo.shop)
        page.get_by_role("button", name=button).click()

    assert statuses(demo.shop) == [{200}] * 4
    press("Make it fail")
    # After a rejection, so without having waited for the upstream.
    eventually(lambda: "from the fallback, after CircuitOpenError" in get(demo.shop).text, 90)
    eventually(lambda: admin_says("Open"), 90)
    expect(row(page, "recommendations")).to_contain_text("HTTPError (HTTP 500, Internal")

    assert "Delivery: 4.90" in get(demo.shop).text  # The last good price.

    press("Heal it")
    eventually(lambda: admin_says("Closed"), 90)
    eventually(lambda: "Recommended for you" in get(demo.shop).text)


def test_the_hang_of_the_tutorial_leaves_the_other_pages_alive(start_demo, page):
    demo = start_demo("--no-traffic")
    log_in(page, demo)
    assert "A fine Sencha" in get(demo.shop + "reviews/").text
    get(f"{demo.upstream}/mode/hanging", "POST")
    with ThreadPoolExecutor(6) as visitors:
        visits = [visitors.submit(get, demo.shop + "reviews/") for _ in range(6)]
        # A third gets through if the call before them was slow, and has only just returned.
        eventually(lambda: sum(visit.done() for visit in visits) >= 3)
        assert {visit.result().status_code for visit in visits if visit.done()} == {503}
        assert "The tea shop" in get(demo.shop).text
        page.goto(demo.admin)
        expect(row(page, "reviews")).to_contain_text(" calls are stuck", timeout=30_000)
        get(f"{demo.upstream}/mode/healthy", "POST")
    assert "A fine Sencha" in get(demo.shop + "reviews/").text


def test_visitors_keep_coming_while_the_earlier_ones_wait():
    stop = threading.Event()
    with program.listen(0) as listener, ExitStack() as stack:
        stack.callback(stop.set)
        listener.settimeout(20)
        arguments = (program.url(listener), program.FRONT_PAGE_VISITS, stop)
        threading.Thread(target=program.send_visitors, args=arguments).start()
        unanswered = [stack.enter_context(listener.accept()[0]) for _ in range(6)]
        assert all(visit.recv(5) == b"GET /" for visit in unanswered)


def test_the_overload_of_the_tutorial_limits_recommendations(start_demo):
    demo = start_demo()

    def recommendations():
        command = ["-m", "example_project.manage", "breakers", "show", "recommendations", "--json"]
        return json.loads(python(*command, **demo.env).stdout)

    assert get(demo.shop).ok
    eventually(lambda: recommendations()["calls"] > 60, 90)  # It has learned what is usual.
    get(f"{demo.upstream}/mode/overloaded", "POST")
    eventually(lambda: recommendations()["admitted"] < 0.9, 90)


def test_confirmations_are_parked_in_an_outage_and_delivered_afterwards(start_demo, page):
    demo = start_demo("--no-traffic")
    log_in(page, demo)
    assert "on its way" in get(demo.shop + "order/").text
    page.goto(demo.shop)
    page.get_by_role("button", name="Make it fail").click()
    for _ in range(12):
        assert "confirmation is parked" in get(demo.shop + "order/").text
    page.goto(demo.admin + "parked/")
    page.get_by_role("link", name="suppliers.confirm").first.click()
    expect(page.get_by_text("total=Decimal('19.90')")).to_be_visible()

    page.goto(demo.shop)
    expect(page.get_by_text("1 delivered, 12 parked")).to_be_visible()
    page.get_by_role("button", name="Heal it").click()
    page.goto(demo.admin + "parked/")
    page.mouse.move(0, 0)  # Rows do not go from under the pointer.
    expect(page.get_by_text("No call is parked")).to_be_visible(timeout=90_000)  # By itself.
    page.goto(demo.shop)
    expect(page.get_by_text("13 delivered, 0 parked")).to_be_visible()


def test_ctrl_c_stops_everything(start_demo):
    demo = start_demo()
    assert get(demo.shop).ok
    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait(60) == 0
    for url in (demo.shop, demo.flask, demo.upstream):
        with socket.socket() as probe, pytest.raises(ConnectionRefusedError):
            probe.connect(("127.0.0.1", urlsplit(url).port))
