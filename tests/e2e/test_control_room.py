"""A Django shop and a Flask service on one Redis, and an operator with Chromium."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from cb_core import Registry
from tests.support.calls import Down, eventually, fail, succeed
from tests.support.projects import python
from tests.support.web import get, gunicorn

pytestmark = pytest.mark.slow

PROMISE = 1  # Seconds after which a rule binds every call.
SITE = "tests.e2e.site"

expect.set_options(timeout=30_000)


@pytest.fixture
def site(redis_url, tmp_path):
    env = {"SITE_STORE": redis_url, "SITE_DB": str(tmp_path / "db")}
    python("-m", SITE, **env)
    with ExitStack() as stack:
        shop, service = (
            stack.enter_context(gunicorn(f"{SITE}:{app}", "--workers=2", "--preload", env=env))
            for app in ("shop", "service")
        )
        worker = Registry(redis_url, service="batch", max_store_wait=30)
        stack.callback(worker.close)
        dashboards = {
            "admin": f"{shop}admin/cb_django/circuitbreaker/",
            "flask": f"{service}breakers/",
        }
        yield SimpleNamespace(
            urls=[shop, service], dashboards=dashboards, worker=worker, control=worker.control
        )


def enter(page, site, framework):
    page.goto(site.dashboards[framework])
    if framework == "admin":
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password:").fill("admin")
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(site.dashboards[framework])


def row(page, name):
    return page.locator(f'tr[data-key="{name}"]')


def test_a_rule_from_the_admin_sheds_its_share_in_both_services_and_ends_on_time(site, page):
    def shed():
        return [get(f"{url}calls/500").json() for url in site.urls]

    assert not any(count for counts in shed() for count in counts.values())
    enter(page, site, "admin")
    page.get_by_role("link", name="Load shedding").click()
    page.get_by_label("Share to refuse").fill("40%")
    page.get_by_label("Breakers", exact=True).fill("storage/*")
    preview = page.locator("#bb-preview")
    expect(preview).to_contain_text("1 breaker. It would refuse about")
    expect(preview).to_contain_text("billing, shop")
    page.get_by_label("Duration").fill("1h")
    page.get_by_role("button", name="Start shedding").click()
    expect(
        page.get_by_text("Shedding 40% of low and normal calls to storage/*").first
    ).to_be_visible()

    time.sleep(PROMISE)
    for counts in shed():
        assert (counts.pop("storage/images critical"), counts.pop("search low")) == (0, 0)
        assert [0.36 <= count / 500 <= 0.44 for count in counts.values()] == [True, True]

    page.get_by_role("link", name="Change", exact=True).click()
    page.get_by_label("Duration").fill("3s")
    page.get_by_role("button", name="Change the rule").click()
    expect(page.get_by_text("Now shedding 40%")).to_be_visible()
    time.sleep(3.1)
    assert not any(count for counts in shed() for count in counts.values())
    page.wait_for_load_state()
    page.mouse.move(1, 1)
    page.mouse.move(0, 0)
    expect(page.get_by_text("No rule is shedding load.")).to_be_visible()


@pytest.mark.parametrize("framework", ["admin", "flask"])
def test_an_incident_in_the_live_pages(site, page, framework):
    complaints, hosts = [], set()
    page.on(
        "console", lambda said: "Content Security" in said.text and complaints.append(said.text)
    )
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    payments = site.worker.get("payments", reset_timeout="100s")
    for name in ("mail", "payments"):
        succeed(site.worker.get(name))
    site.worker.close()
    enter(page, site, framework)

    # The overview keeps what the operator was doing.
    page.get_by_label("Tick mail").check()
    page.get_by_label("Reason").fill("half a sent")
    fail(payments, 5, Down("no route"))
    expect(row(page, "payments")).to_contain_text("Open")
    expect(page.locator("tr[data-key]").first).to_have_attribute(
        "data-key", "mail"
    )  # Under the pointer.
    page.wait_for_load_state()
    page.mouse.move(1, 1)
    page.mouse.move(0, 0)
    expect(page.locator("tr[data-key]").first).to_have_attribute("data-key", "payments")
    expect(row(page, "payments")).to_contain_text(re.compile(r"next probe in \d+ s"))
    page.keyboard.type("ence")
    expect(page.get_by_label("Reason")).to_have_value("half a sentence")
    expect(page.get_by_label("Tick mail")).to_be_checked()
    expect(page.locator(".bb-map")).to_contain_text("from batch")
    page.get_by_label("Ticked breakers").select_option(label="Force open")
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("list", name="Overrides")).to_contain_text("half a sentence")

    # One breaker's page.
    site.worker.close()
    row(page, "payments").get_by_role("link").click()
    page.get_by_role("link", name="Day", exact=True).click()
    page.wait_for_load_state()
    page.mouse.move(1, 1)
    page.mouse.move(0, 0)
    expect(page.locator(".bb-charts")).to_contain_text("5 failed")
    expect(page.locator("[data-live=failures]")).to_contain_text("Down")
    page.get_by_label("window", exact=True).fill("2m")
    page.evaluate("scrollTo(0, 0)")  # The pointer is over the header again.
    site.control.tune("payments", window="3m")
    expect(page.locator("[data-live=timeline]")).to_contain_text("window=3m")
    page.get_by_label("window", exact=True).press("Enter")
    expect(page.get_by_text("tuned window to 3m since you looked. Nothing was")).to_be_visible()
    page.get_by_role("button", name="Back to 1m").click()
    expect(page.get_by_text("Untuned: payments.")).to_be_visible()

    # Afterwards.
    page.get_by_role("link", name="Failures", exact=True).click()
    expect(page.get_by_role("row").filter(has_text="payments")).to_contain_text("tests.support")
    page.get_by_role("link", name="Availability", exact=True).click()
    expect(page.get_by_role("row").filter(has_text="payments")).to_contain_text("16.667%")
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert "\npayments," in download.value.path().read_text()
    assert (complaints, len(hosts)) == ([], 1)


def test_a_page_that_cannot_refresh_says_so(site, page):
    enter(page, site, "admin")
    page.context.clear_cookies()
    expect(page.locator("#bb-offline")).to_contain_text("has not been updated since")


@pytest.mark.parametrize("framework", ["admin", "flask"])
def test_the_switches_work_without_javascript(site, page, framework):
    site.control.add("mail")
    page = page.context.browser.new_context(java_script_enabled=False).new_page()
    enter(page, site, framework)
    row(page, "mail").get_by_role("button", name="Force open").click()
    page.get_by_role("link", name="Load shedding").click()
    page.get_by_label("Share to refuse").fill("40%")
    page.get_by_label("Share to refuse").press("Enter")
    expect(page.locator("#bb-preview")).to_contain_text("It would refuse")
    assert (site.control.status("mail").mode, site.control.rules()) == ("forced_open", [])
    page.get_by_role("button", name="Start shedding").click()
    eventually(site.control.rules)
    page.get_by_role("button", name="End").click()
    expect(page.get_by_text("No longer shedding")).to_be_visible()


def test_the_totals_of_eight_forked_workers_match_the_calls_made(redis_url, tmp_path):
    env = {"SITE_STORE": redis_url, "SITE_DB": str(tmp_path / "db")}
    with (
        gunicorn(f"{SITE}:service", "--workers=8", "--preload", env=env) as url,
        ThreadPoolExecutor(16) as visitors,
    ):
        assert all(response.ok for response in visitors.map(get, [f"{url}calls/300"] * 64))
    operator = Registry(redis_url)
    calls = {row.name: row.calls for row in operator.control.report()}
    operator.close()
    assert calls == {"storage/images": 64 * 300 * 3, "search": 64 * 300}
