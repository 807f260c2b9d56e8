"""A rehearsal from the admin, in four workers that allow it and a service that does not."""

import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from cb_core import Registry
from tests.support.calls import eventually
from tests.support.projects import python
from tests.support.web import get, gunicorn

pytestmark = pytest.mark.slow

SITE = "tests.e2e.site"
PROMISE = 1  # Seconds after which an injection binds every call.
LASTS = 20


def quotes_of_every_worker(url, workers):
    seen = {}

    def ask():
        answer = get(f"{url}quote").json()
        seen.setdefault(answer["worker"], set()).add(answer["quote"])
        return len(seen) == workers

    eventually(ask, 90)
    return set.union(*seen.values())


def inject(page, shop, error):
    page.goto(f"{shop}admin/cb_django/circuitbreaker/quotes/change/")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password:").fill("admin")
    page.get_by_role("button", name="Log in").click()
    form = page.get_by_role("form", name="Rehearsal")
    form.get_by_label("Error").fill(error)
    form.get_by_label("Lasts").fill(f"{LASTS}s")
    form.get_by_role("button", name="Inject").click()
    expect(page.get_by_text("Rehearsal on quotes")).to_be_visible()
    page.wait_for_load_state()
    page.mouse.move(1, 1)
    page.mouse.move(0, 0)  # The banner does not go while that would move a button under it.


def test_it_reaches_every_worker_that_allows_it_and_ends_on_time(redis_url, tmp_path, page):
    env = {"SITE_STORE": redis_url, "SITE_DB": str(tmp_path / "db")}
    python("-m", SITE, **env)
    allowing = {**env, "SITE_INJECTION": "on"}
    with (
        gunicorn(f"{SITE}:shop", "--workers=4", "--preload", env=allowing) as shop,
        gunicorn(f"{SITE}:service", env=env) as service,
        closing(Registry(redis_url, max_store_wait=30)) as onlooker,
    ):
        control = onlooker.control
        assert quotes_of_every_worker(shop, 4) == quotes_of_every_worker(service, 1) == {"live"}
        eventually(lambda: control.status("quotes"))
        control.force_close("quotes")  # At first, so that no open circuit explains a fallback.
        inject(page, shop, "ConnectionError")
        ends_at = time.monotonic() + control.status("quotes").injection_ends_in
        time.sleep(PROMISE)
        assert quotes_of_every_worker(shop, 4) == {"cached"}
        assert quotes_of_every_worker(service, 1) == {"live"}

        control.release("quotes")
        eventually(lambda: get(f"{shop}quote") and control.status("quotes").state == "open")
        eventually(lambda: [each.injected for each in control.incidents("quotes")] == [True])
        assert quotes_of_every_worker(service, 1) == {"live"}

        control.force_close("quotes")  # Likewise.
        time.sleep(max(0, ends_at - time.monotonic()) + PROMISE)
        assert quotes_of_every_worker(shop, 4) == {"live"}
        expect(page.get_by_text("Rehearsal on quotes")).to_be_hidden()
