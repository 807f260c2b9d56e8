from functools import partial
from wsgiref.simple_server import demo_app

import flask
import pytest
from flask_wtf import CSRFProtect
from werkzeug.middleware.proxy_fix import ProxyFix

from cb_core import ConfigError, Registry
from cb_core.wsgi import BreakerMiddleware
from cb_flask import CircuitBreakers
from tests.support.pages import hidden
from tests.support.wsgi import call


@pytest.fixture
def client_with(make_app):
    def client_with(authorize, **options):
        app = make_app(SECRET_KEY="for tests only", TESTING=True)
        app.register_blueprint(CircuitBreakers(app).dashboard(authorize), **options)
        return app.test_client()

    return client_with


def test_it_cannot_be_registered_without_authorisation_or_a_secret(make_app):
    breakers = CircuitBreakers(app := make_app())
    for authorize in (None, True):
        with pytest.raises(ConfigError, match="needs authorize="):
            breakers.dashboard(authorize)
    with pytest.raises(ConfigError, match="SECRET_KEY"):
        app.register_blueprint(breakers.dashboard(bool))


def test_authorize_may_redirect_abort_or_be_async(client_with):
    async def nobody(permission):
        return False

    def viewer(permission):
        return permission == "view" or flask.abort(403)

    assert client_with(lambda _: flask.redirect("/login")).get("/breakers/").location == "/login"
    assert client_with(nobody).get("/breakers/").status_code == 403
    page = client_with(viewer).get("/breakers/")
    assert (page.status_code, "Add circuit" in page.text) == (200, False)
    assert client_with(lambda _: flask.redirect("/")).get("/breakers/metrics").status_code == 403


def test_an_object_is_not_taken_for_a_yes(client_with):
    with pytest.raises(ConfigError, match="not object"):
        client_with(lambda _: object()).get("/breakers/")


def test_it_works_under_another_prefix_with_a_strict_policy(client_with):
    client = client_with(bool, url_prefix="/ops", name="ops")
    page = client.get("/ops/")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    form = {"name": "/a//b", "breakerboard_csrf": hidden(page, "breakerboard_csrf")}
    assert "Added: /a//b." in client.post("/ops/add/", data=form, follow_redirects=True).text
    assert (
        client.application.extensions["circuit_breakers"].control.history()[0].actor == "dashboard"
    )


def test_it_works_beside_flask_wtf(client_with):
    client = client_with(bool)
    CSRFProtect(client.application)
    page = client.get("/breakers/")
    form = {name: hidden(page, name) for name in ("csrf_token", "breakerboard_csrf")}
    added = client.post("/breakers/add/", data={**form, "name": "a"})
    assert added.status_code == flask.redirect("/").status_code  # 302, or 303 from Flask 3.2.


def test_the_wsgi_middleware_cannot_close_it(client_with):
    client, breakers = client_with(bool), Registry()
    app = client.application
    app.wsgi_app = BreakerMiddleware(app.wsgi_app, breakers, {"/*": "site"})
    breakers.control.force_open("site")
    statuses = [client.get(path).status_code for path in ("/breakers/", "/breakers", "/other")]
    assert statuses == [200, 308, 503]


def test_it_stays_open_behind_other_middleware(client_with):
    def logged(app):
        return lambda environ, start_response: app(environ, start_response)

    client, breakers = client_with(bool), Registry()
    stack = ProxyFix(logged(partial(lambda app, *request: app(*request), client.application)))
    app = BreakerMiddleware(stack, breakers, {"/*": "site"})
    breakers.control.force_open("site")
    assert [call(app, path)[0][:3] for path in ("/breakers/", "/other")] == ["200", "503"]


def test_only_the_paths_of_operators_pages_in_this_process_stay_open(client_with):
    breakers = Registry()
    app = BreakerMiddleware(demo_app, breakers, {"/*": "site"})
    breakers.control.force_open("site")
    dashboard = client_with(bool)
    assert [call(app, path)[0][:3] for path in ("/breakers/", "/admin/")] == ["200"] * 2
    assert [call(app, path)[0][:3] for path in ("/", "/breakers/x", "/administer")] == ["503"] * 3
    assert dashboard.get("/breakers/").status_code == 200


@pytest.mark.parametrize("key", ["MONITOR_TOKEN", "MONITER_TOKEN"])
def test_a_wrong_token_is_refused_and_not_shown(make_app, key):
    with pytest.raises(ConfigError, match="MONITOR_TOKEN") as caught:
        CircuitBreakers(make_app(**{f"CIRCUIT_BREAKERS_{key}": "hunter2"}))
    assert "hunter2" not in str(caught.value)
