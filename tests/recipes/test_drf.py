"""The Django REST framework recipe, and what happens without it."""

import sys
from types import ModuleType

import django
import pytest
import requests
from django.urls import path

from cb_core import RejectedError
from tests.recipes.pages import recipe

DETAIL = "A service that this request depends on is unavailable."


@pytest.fixture
def get(settings, client, breakers, upstream):
    """Ask an API whose dependency has just opened its circuit."""
    from rest_framework.exceptions import NotFound
    from rest_framework.views import APIView

    @breakers.protect("rates", failure_threshold=1, reset_timeout=7.5)
    def rate():
        requests.get(upstream.url, timeout=30).raise_for_status()

    class Rates(APIView):
        authentication_classes = []

        def get(self, request, handling):
            try:
                rate()
            except RejectedError as error:
                if handling == "wrapped":
                    raise RuntimeError("an SDK's own error") from error
                if handling == "own":
                    raise NotFound from error
                if handling == "bug":
                    return {}["missing"]
                raise

    urls = ModuleType("urls")
    urls.urlpatterns = [path("<handling>", Rates.as_view())]
    settings.ROOT_URLCONF = urls
    settings.ADMINS = [("Ops", "ops@example.com")] if django.VERSION < (6,) else ["ops@example.com"]
    client.raise_request_exception = False
    upstream.answer(500)
    with pytest.raises(requests.HTTPError):
        rate()
    return lambda url, accept="application/json": client.get(url, headers={"Accept": accept})


@pytest.fixture
def handler(load, settings, monkeypatch):
    errors = load(recipe("integrations.md", "Django REST framework"), "shop.errors")
    monkeypatch.setitem(sys.modules, "shop", ModuleType("shop"))
    monkeypatch.setitem(sys.modules, "shop.errors", errors)
    settings.REST_FRAMEWORK = errors.REST_FRAMEWORK


@pytest.fixture
def no_middleware(settings):
    settings.MIDDLEWARE = []


@pytest.mark.usefixtures("handler", "no_middleware")
@pytest.mark.parametrize("url", ["/plain", "/wrapped"])
@pytest.mark.parametrize("accept", ["application/json", "*/*"])
def test_a_rejection_is_a_503_in_drfs_shape(get, url, accept, upstream, mailoutbox, caplog):
    response = get(url, accept)
    assert (response.status_code, response["Retry-After"]) == (503, "8")
    assert (response["Content-Type"], response.json()) == ("application/json", {"detail": DETAIL})
    assert [r.levelname for r in caplog.records if r.name == "django.request"] == ["WARNING"]
    assert (mailoutbox, upstream.hits) == ([], 1)


@pytest.mark.usefixtures("handler")
@pytest.mark.parametrize(("url", "status", "mails"), [("/own", 404, 0), ("/bug", 500, 1)])
def test_a_views_own_error_and_its_bug_are_left_alone(get, url, status, mails, mailoutbox):
    assert (get(url).status_code, len(mailoutbox)) == (status, mails)


@pytest.mark.parametrize(
    ("accept", "kind"), [("application/json", "application/problem+json"), ("*/*", "text/html")]
)
def test_without_the_recipe_the_middleware_answers(get, accept, kind, mailoutbox):
    response = get("/plain", accept)
    assert (response.status_code, response["Retry-After"], mailoutbox) == (503, "8", [])
    assert response["Content-Type"].startswith(kind)


@pytest.mark.usefixtures("no_middleware")
def test_with_neither_it_is_a_500_and_a_mail(get, mailoutbox):
    assert (get("/plain").status_code, len(mailoutbox)) == (500, 1)
