import html
import re

import pytest
from flask import Flask

import cb_django
from cb_flask import CircuitBreakers
from tests.incidents.test_incidents import outage

NAME = "<script>pay"


@pytest.fixture(params=[pytest.param("django", marks=pytest.mark.django_db), "flask"])
def site(request):
    """Breakers, and a function that gets the page with a query."""
    if request.param == "django":
        client = request.getfixturevalue("admin_client")
        url = "/admin/cb_django/circuitbreaker/incidents/"
        yield cb_django.breakers, lambda query="": client.get(url + query).content.decode()
        return
    app = Flask("shop")
    app.secret_key = "for tests only"
    breakers = CircuitBreakers(app)
    app.register_blueprint(breakers.dashboard(lambda permission: permission == "view"))
    with app.app_context():
        yield breakers, lambda query="": app.test_client().get(f"/breakers/incidents/{query}").text
    breakers.close()


class StoppedClock:
    def advance(self, seconds):
        pass


def test_the_list_leads_to_an_incident_with_its_chart_and_text(site, monkeypatch):
    breakers, get = site
    assert "No incidents in this time." in get()
    outage(breakers, StoppedClock(), NAME)
    assert "Ongoing" in get()
    monkeypatch.setattr("cb_core.features.incidents.record.QUIET_SECONDS", 0)
    listed = get()
    assert "Recovered" in listed
    assert re.findall(r'class="bb-number">(\d+)<', listed) == ["5", "7", "3", "1"]

    page = get(re.search(r"\?id=\w+", listed)[0])
    (incident,) = breakers.control.incidents()
    assert html.unescape(re.search("<pre>(.*)</pre>", page, re.S)[1]) == incident.as_text()
    assert "5 failed, 7 refused, 3 saved by fallbacks" in page
    assert '<rect class="bb-refused"' in page
    assert NAME not in listed + page


def test_a_wrong_id_or_period_gets_a_message(site):
    _, get = site
    assert "There is no such incident." in get("?id=%00<b>")
    page = get("?period=lately")
    assert ("Invalid period" in page, "No incidents" in page) == (True, False)
