import django
import pytest
from asgiref.sync import async_to_sync

from cb_core import ConfigError
from cb_django.middleware import CircuitBreakerMiddleware


@pytest.fixture
def forced(breakers):
    breakers.control.force_open("payments", duration=90, reason="a private matter")


def test_a_healthy_request_passes(client):
    assert client.get("/pay/").content == b"paid"


@pytest.mark.parametrize("url", ["/pay/", "/pay-async/", "/sdk/"])
@pytest.mark.parametrize("protocol", ["wsgi", "asgi"])
def test_a_rejection_is_a_503(client, async_client, forced, url, protocol):
    response = client.get(url) if protocol == "wsgi" else async_to_sync(async_client.get)(url)
    assert (response.status_code, response["Cache-Control"]) == (503, "no-store")
    assert 1 <= int(response["Retry-After"]) <= 90
    assert b"private" not in response.content
    assert b"payments" not in response.content


def test_the_middleware_needs_no_thread_under_asgi():
    assert CircuitBreakerMiddleware.sync_capable
    assert CircuitBreakerMiddleware.async_capable


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", "text/html; charset=utf-8"),
        ("image/png", "text/html; charset=utf-8"),
        ("text/html, application/json;q=0.9", "text/html; charset=utf-8"),
        ("Application/JSON", "application/problem+json"),
        ("application/problem+json", "application/problem+json"),
        ("application/json, text/plain, */*", "application/problem+json"),
    ],
)
def test_accept_chooses_the_form(client, forced, accept, kind):
    response = client.get("/pay/", headers={"Accept": accept})
    assert response["Content-Type"] == kind
    if "json" in kind:
        assert response.json()["retry_after"] == int(response["Retry-After"])


def test_a_project_overrides_the_template(client, forced, settings, tmp_path):
    (tmp_path / "breakerboard").mkdir()
    (tmp_path / "breakerboard/503.html").write_text("{{ rejection.name }} {{ request.path }}")
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    assert client.get("/pay/").content == b"payments /pay/"


def test_a_503_mails_nobody_and_a_bug_still_does(client, forced, settings, mailoutbox):
    address = "ops@example.com"
    settings.ADMINS = [address if django.VERSION >= (6,) else ("Ops", address)]
    client.raise_request_exception = False
    assert (client.get("/pay/").status_code, len(mailoutbox)) == (503, 0)
    assert (client.get("/bug/").status_code, len(mailoutbox)) == (500, 1)


def test_a_view_may_choose_its_own_status(client, forced):
    assert client.get("/gone/").status_code == 404


def test_wrong_settings_stop_the_server_as_it_starts(settings):
    settings.CIRCUIT_BREAKERS = {"DEFAULTS": {"windw": 1}}
    with pytest.raises(ConfigError, match="did you mean window"):
        CircuitBreakerMiddleware(print)
