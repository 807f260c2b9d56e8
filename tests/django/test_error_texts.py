"""Recorded error texts are shown only to those who may see parked calls' arguments."""

import pytest

from cb_core import RESTART
from tests.django.conftest import TOKEN
from tests.support.calls import fail
from tests.support.mail import Resource

ADDRESS = "ada@example.com"


@pytest.fixture
def site_settings():
    return {"ERROR_TEXT": "on"}


@pytest.fixture
def pages(site):
    site.control.tune("payments", shared=False)  # So that there is no verdict to wait for.
    fail(site.breakers.get("payments"), 5, ValueError(f"no card for {ADDRESS}"))
    Resource(site.breakers, on={Exception: RESTART}).fail(ValueError(ADDRESS))
    (incident,) = site.control.incidents()
    return [
        *("", "payments/change/", "payments/history/", "failures/", "components/"),
        *("incidents/", f"incidents/?id={incident.id}"),
    ]


def test_only_the_permission_for_arguments_shows_them(site, pages):
    trusted = site.visitor("view", "arguments")
    for page in pages:
        assert ADDRESS in trusted.get(page).text, page
        for visitor in (site.viewer, site.operator):
            text = visitor.get(page).text
            assert "ValueError" in text, page
            assert ADDRESS not in text, page


def test_a_search_does_not_give_them_away(site, pages):
    trusted = site.visitor("view", "arguments")
    for page in ("?q=card", "failures/?q=card"):
        assert "ValueError" in trusted.get(page).text
        assert "ValueError" not in site.viewer.get(page).text


def test_a_monitor_gets_none(site, pages):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    text = site.nobody.client.get("/breakers/status.json", headers=headers).text
    assert '"ValueError"' in text
    assert ADDRESS not in text
