"""`last_good` gives a result only to the visitor, site and language that it was made for."""

import itertools
import time

import flask
import flask_babel
import flask_login
import pytest
from django.core.cache.backends.locmem import LocMemCache
from flask_wtf.csrf import generate_csrf

from cb_core import CircuitOpenError, last_good

REFUSED = "refused"


class Member(flask_login.UserMixin):
    def __init__(self, name):
        self.id = name


@pytest.fixture
def members():
    return {"ann": "de", "bob": "de"}


@pytest.fixture
def shop(members):
    app = flask.Flask(__name__)
    app.secret_key = "for tests only"
    flask_login.LoginManager(app).user_loader(
        lambda name: Member(name) if name in members else None
    )
    flask_babel.Babel(app, locale_selector=lambda: members.get(flask_login.current_user.get_id()))
    app.register_error_handler(CircuitOpenError, lambda error: REFUSED)
    app.add_url_rule("/in/<name>", "in", lambda name: str(flask_login.login_user(Member(name))))
    app.add_url_rule("/out", "out", lambda: str(flask_login.logout_user()))
    return app


@pytest.fixture
def serve(shop, make_registry):
    """Protect a view, and return what starts the outage."""
    breakers = make_registry()

    def serve(view, **given):
        shop.add_url_rule("/", "page", breakers.protect("a", fallback=last_good(60, **given))(view))
        return lambda: breakers.control.force_open("a")

    return serve


def greet():
    return f"{flask_login.current_user.get_id()} {flask_babel.get_locale()}"


def signed_in(shop, name):
    client = shop.test_client()
    client.get(f"/in/{name}")
    return client


def test_each_member_gets_only_their_own_page(shop, serve, members):
    go_down = serve(greet)
    ann, bob = signed_in(shop, "ann"), signed_in(shop, "bob")
    ann.get("/"), bob.get("/")
    go_down()
    pages = [each.get("/").text for each in (ann, bob, shop.test_client())]
    assert pages == ["ann de", "bob de", REFUSED]


@pytest.mark.parametrize(
    "change",
    [
        lambda client, members: client.get("/out"),
        lambda client, members: client.get("/in/bob"),
        lambda client, members: members.clear(),
        lambda client, members: members.update(ann="fr"),
    ],
    ids=["signs out", "another signs in", "deleted", "new language"],
)
def test_a_page_does_not_outlast_its_member_or_language(shop, serve, members, change):
    go_down = serve(greet)
    ann = signed_in(shop, "ann")
    ann.get("/")
    go_down()
    assert ann.get("/").text == "ann de"
    change(ann, members)
    assert ann.get("/").text == REFUSED


def test_a_cookie_that_is_signed_anew_is_the_same_visitors(shop, serve, monkeypatch):
    go_down = serve(greet)
    shop.before_request(lambda: setattr(flask.session, "permanent", True))
    seconds = itertools.count(int(time.time()))
    monkeypatch.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda _: next(seconds))
    ann = signed_in(shop, "ann")
    ann.get("/")
    go_down()
    ann.set_cookie("_ga_1", "new on each page")
    assert ann.get("/").text == "ann de"


@pytest.mark.parametrize("other", ["/?q=coffee", "http://other.example/?q=tea"])
def test_a_view_that_reads_the_request_answers_only_the_same_one(shop, serve, other):
    go_down = serve(lambda: flask.request.url)
    client = shop.test_client()
    page = client.get("/?q=tea").text
    go_down()
    assert [client.get(url).text for url in ("/?q=tea", other)] == [page, REFUSED]


@pytest.mark.parametrize(
    "view",
    [
        lambda: flask.session.setdefault("basket", "7"),
        lambda: ("7", {"Set-Cookie": "basket=7"}),
        lambda: (flask.Response("7", headers={"Set-Cookie": "basket=7"}), 200),
        lambda: ("7", 200, [("Cache-Control", "No-Store")]),
    ],
)
def test_one_newcomers_page_is_not_the_next_ones(shop, serve, view):
    go_down = serve(view)
    assert shop.test_client().get("/").text == "7"
    go_down()
    assert shop.test_client().get("/").text == REFUSED


@pytest.mark.parametrize("shared", [False, True])
def test_a_csrf_token_reaches_no_other_browser_and_no_cache(shop, serve, shared, tmp_path):
    cache = LocMemCache(str(tmp_path), {})
    go_down = serve(lambda: generate_csrf(), shared=shared, cache=cache)
    client = shop.test_client()
    token = client.get("/").text
    go_down()
    assert [client.get("/").text, shop.test_client().get("/").text] == [token, REFUSED]
    assert not cache._cache


def test_a_job_follows_g_and_the_forced_locale(shop, breakers):
    read = breakers.protect("a", fallback=last_good(60))(lambda: flask.g.tenant)

    def job(tenant, locale):
        with shop.app_context(), flask_babel.force_locale(locale):
            flask.g.tenant = tenant
            return read()

    job("acme", "de"), job("acme", "it")
    breakers.control.force_open("a")
    assert job("acme", "de") == "acme"
    pytest.raises(CircuitOpenError, job, "acme", "fr")
    pytest.raises(CircuitOpenError, job, "other", "de")
