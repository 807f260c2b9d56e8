"""A dozen views on gunicorn, before and after a rehearsal: in Chromium, and as JSON."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from cb_core import Registry
from tests.support.calls import eventually
from tests.support.projects import python
from tests.support.web import get, gunicorn

pytestmark = pytest.mark.slow

SITE = "tests.e2e.exposed"
# The view, the breaker, the timeout, and the outcomes of a failure and of a refusal.
BEFORE = """
    checkout  payments  none  -  -
    search    search    none  -  -
    compare   reviews   yes   -  -
    <b>cart   payments  yes   -  -
    invoice   payments  yes   -  -
    product   reviews   yes   -  -
    refund    payments  yes   -  -
    suggest   search    yes   -  -
    webhook   payments  yes   -  -
    <b>cart   reviews   yes   -  -
    <b>cart   summary   yes   -  -
    home      reviews   yes   -  -
    home      summary   yes   -  -
    related   search    yes   -  -
"""
AFTER = """
    checkout  payments  none  500       503
    search    search    none  500       503
    <b>cart   payments  yes   500       503
    invoice   payments  yes   500       503
    refund    payments  yes   500       503
    related   search    yes   500       fallback
    suggest   search    yes   500       503
    webhook   payments  yes   502       502
    compare   reviews   yes   handled   handled
    product   reviews   yes   handled   handled
    <b>cart   reviews   yes   fallback  fallback
    <b>cart   summary   yes   fallback  -
    home      reviews   yes   fallback  fallback
    home      summary   yes   fallback  -
"""


def rows_of(table):
    return [line.split() for line in table.strip().splitlines()]


def from_json(rows):
    return [
        [
            *(row["caller"], row["name"], "yes" if row["has_timeout"] else "none"),
            *(row["when_failed"] or "-", row["when_refused"] or "-"),
        ]
        for row in rows
    ]


def from_page(page):
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator(".bb tbody tr").all()]
    return [
        [row[0].split("\n")[0], row[1], *(cell.replace("not seen", "-") for cell in row[4:7])]
        for row in rows
    ]


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_the_report_matches_the_table(framework, server, page, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    env = {"EXPOSED_HOST": server.name, "EXPOSED_STORE": store, "EXPOSED_DB": f"{tmp_path}/db"}
    if framework == "django":
        python("-m", SITE, **env)
    with (
        gunicorn(f"{SITE}:make_{framework}()", env=env) as url,
        closing(Registry(store, max_store_wait=30)) as onlooker,
    ):
        control = onlooker.control
        room = url + ("admin/cb_django/circuitbreaker/" if framework == "django" else "breakers/")

        def visit_all():
            return [get(f"{url}{number}/secret-token").status_code for number in range(12)]

        def check(table):
            page.goto(f"{room}exposure/")
            assert from_page(page) == rows_of(table)
            assert from_json(page.request.get(f"{page.url}?format=json").json()) == rows_of(table)
            cli = "from cb_core.control_room.cli import main; main()"
            printed = python("-c", cli, "--store", store, "exposure", "--json").stdout
            assert from_json(json.loads(printed)) == rows_of(table)

        assert visit_all() == [200] * 12
        page.goto(room)
        if framework == "django":
            page.get_by_label("Username").fill("admin")
            page.get_by_label("Password:").fill("admin")
            page.get_by_role("button", name="Log in").click()
            page.wait_for_url(room)
        check(BEFORE)

        dependencies = ["payments", "reviews", "search"]
        control.force_close([*dependencies, "summary"])  # So that every view meets a failure.
        control.inject(dependencies, error="ConnectionError", duration="10m")
        eventually(lambda: visit_all().count(200) == 4)
        visit_all()
        control.release(dependencies)
        eventually(lambda: visit_all().count(503) == 6)
        visit_all()
        check(AFTER)

        page.goto(room)
        expect(page.locator(".bb-map-caller")).to_have_count(11)
        expect(page.locator(".bb-map-caller").filter(has_text="<b>cart")).to_have_count(1)
        (incident,) = eventually(lambda: control.incidents("search"))
        page.goto(f"{room}incidents/?id={incident.id}")
        expect(page.locator("pre")).to_contain_text("related (500), search (500), suggest (500)")
    assert b"secret-token" not in b"".join(f.read_bytes() for f in tmp_path.glob("store.db*"))
