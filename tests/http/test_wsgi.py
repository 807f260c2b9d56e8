import gc
import io
import sys
from wsgiref.util import FileWrapper
from wsgiref.validate import validator

import flask
import pytest

from cb_core import ConfigError, RejectedError, priority
from cb_core.worker import ambient
from cb_core.wsgi import BreakerMiddleware
from tests.support.calls import Down, boom, fail, state
from tests.support.projects import script
from tests.support.wsgi import HEADERS, begin, call

ROUTES = {"/api/health": None, "/api/*": "api"}


def answering(status, body=(b"hi",)):
    def app(environ, start_response):
        start_response(status, HEADERS)
        return body

    return app


def streaming(*steps):
    def app(environ, start_response):
        start_response("200 OK", HEADERS)
        for step in steps:
            yield step() if callable(step) else step

    return app


@pytest.fixture
def wrap(breakers):
    """The middleware, checked both as an app and as a server."""
    return lambda app, routes=ROUTES: validator(BreakerMiddleware(validator(app), breakers, routes))


@pytest.fixture
def refused(breakers):
    breakers.control.force_open("pay", duration=90)
    return lambda *args: breakers.get("pay").call(boom)


def counts(breakers):
    status = breakers.get("api").status()
    return status.calls, status.failures, status.slots_in_use


@pytest.mark.parametrize(
    ("status", "expected"), [("200 OK", (1, 0)), ("404 No", (0, 0)), ("502 Bad", (1, 1))]
)
def test_a_5xx_counts_and_the_response_passes(breakers, wrap, status, expected):
    assert call(wrap(answering(status)), "/api/x") == (status, dict(HEADERS), b"hi")
    assert counts(breakers)[:2] == expected


def test_an_open_route_answers_503_without_running_the_app(breakers, wrap):
    app = wrap(boom)
    for _ in range(5):
        with pytest.raises(Down):
            call(app, "/api/x")
    assert state(breakers.get("api")) == "open"
    status, headers, body = call(app, "/api/x")
    assert (status[:3], headers["Retry-After"]) == ("503", "5")
    assert b"try again in 5 seconds" in body
    assert int(headers["Content-Length"]) == len(body)
    assert call(app, "/api/x", REQUEST_METHOD="HEAD")[2] == b""
    for path in ("/api/health", "/other", "/API/x"):
        with pytest.raises(Down):
            call(app, path)


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("", "html"),
        ("text/html, application/json;q=0.9", "html"),
        ("application/json;q=x", "html"),
        ("Application/JSON", "json"),
        ("text/html;q=0.1, application/json, */*", "json"),
    ],
)
def test_accept_chooses_the_form(refused, accept, kind):
    assert kind in call(BreakerMiddleware(refused), HTTP_ACCEPT=accept)[1]["Content-Type"]


def test_a_rejection_inside_the_app_is_a_503_and_no_failure_of_the_route(breakers, wrap, refused):
    def late(environ, start_response):
        start_response("200 OK", HEADERS)
        refused()

    for app in (refused, late, streaming(refused)):
        status, headers, _ = call(wrap(app), "/api/x")
        assert (status[:3], headers["Retry-After"]) == ("503", "90")
    assert counts(breakers) == (0, 0, 0)


def test_after_the_first_bytes_an_error_can_only_be_raised(breakers, wrap, refused):
    for error in (refused, boom):
        with pytest.raises(Exception, match=r"refused|down"):
            call(wrap(streaming(b"a", error)), "/api/x")
    assert counts(breakers) == (1, 1, 0)


def test_a_stream_is_not_buffered_and_keeps_its_slot_until_it_is_closed(breakers, wrap):
    breakers.control.tune("api", max_concurrent=1)
    closed = []

    class Body:
        def __iter__(self):
            yield b"first"
            pytest.fail("it was read ahead")

        def close(self):
            closed.append(True)

    app = wrap(answering("200 OK", Body()))
    body, _ = begin(app, "/api/x")
    assert next(body) == b"first"
    assert call(app, "/api/x")[0][:3] == "503"
    body.close()
    assert (closed, counts(breakers)) == ([True], (1, 0, 0))


def test_a_body_that_is_dropped_unread_gives_back_its_probe(breakers, clock):
    app = BreakerMiddleware(streaming(b"a"), breakers, ROUTES)
    fail(breakers.get("api"), 5)
    clock.advance(5)
    begin(app, "/api/x")
    gc.collect()
    assert (call(app, "/api/x")[0], state(breakers.get("api"))) == ("200 OK", "closed")


def test_an_empty_stream_write_and_exc_info_work(breakers, wrap):
    def writing(environ, start_response):
        start_response("200 OK", HEADERS)(b"a")
        return [b"b"]

    def correcting(environ, start_response):
        start_response("200 OK", HEADERS)
        try:
            boom()
        except Down:
            start_response("500 Oh", HEADERS, sys.exc_info())
        yield b"sorry"

    assert call(wrap(streaming()), "/api/x")[::2] == ("200 OK", b"")
    assert call(wrap(writing), "/api/x")[::2] == ("200 OK", b"ab")
    assert call(wrap(correcting), "/api/x")[::2] == ("500 Oh", b"sorry")
    assert counts(breakers) == (3, 1, 0)


@pytest.mark.parametrize("body", [[b"hi"], FileWrapper(io.BytesIO(b"hi"))])
def test_a_list_or_a_file_goes_to_the_server_as_it_is(breakers, body):
    app = BreakerMiddleware(answering("200 OK", body), breakers, ROUTES)
    assert begin(app, "/api/x", **{"wsgi.file_wrapper": FileWrapper})[0] is body
    assert counts(breakers) == (1, 0, 0)


def test_a_path_is_matched_as_text(breakers, wrap):
    call(wrap(answering("200 OK"), {"/thé/*": "api"}), "/thé/vert".encode().decode("latin-1"))
    assert counts(breakers) == (1, 0, 0)


@pytest.mark.parametrize("target", [("api", " LOW "), {"Breaker": "api", "priority": "low"}])
def test_calls_inside_a_route_have_its_priority(wrap, target):
    def level():
        return ambient.ambient().encode()

    def nested():
        with priority("critical"):
            return level()

    app = wrap(streaming(level, nested, level), {"/*": target})
    assert (call(app)[2], level()) == (b"lowcriticallow", b"normal")


def test_around_flask_a_rejection_is_a_503_and_a_bug_is_still_a_500(breakers, wrap, refused):
    app = flask.Flask("plain")
    app.add_url_rule("/api/ok", "ok", lambda: "ok")
    app.add_url_rule("/api/refused", "refused", refused)

    @app.get("/api/bug")
    def bug():
        try:
            refused()
        except Exception:
            return {}["a bug"]

    statuses = [call(wrap(app), f"/api/{path}")[0][:3] for path in ("ok", "refused", "bug")]
    assert (statuses, counts(breakers)) == (["200", "503", "500"], (2, 1, 0))


@pytest.mark.parametrize(("answer", "expected"), [(500, "503"), (502, "502")])
def test_a_rejection_that_flasks_handler_takes_is_no_failure(
    breakers, wrap, refused, answer, expected
):
    app = flask.Flask("plain")
    app.add_url_rule("/api/refused", "refused", refused)
    app.register_error_handler(Exception, lambda error: ("sorry", answer))
    assert (call(wrap(app), "/api/refused")[0][:3], counts(breakers)) == (expected, (0, 0, 0))


def test_a_500_of_a_view_that_caught_the_rejection_stands(breakers, wrap, refused):
    app = flask.Flask("plain")

    @app.get("/api/caught")
    def caught():
        pytest.raises(RejectedError, refused)
        return "sorry", 500

    assert (call(wrap(app), "/api/caught")[0][:3], counts(breakers)) == ("500", (1, 1, 0))


def test_around_plain_django_a_rejection_is_a_503():
    done = script(
        """
        import sys, wsgiref.util
        from cb_core import CircuitOpenError
        from cb_core.wsgi import BreakerMiddleware

        app = BreakerMiddleware(lambda *args: django_app(*args))
        assert not {"django", "flask"} & set(sys.modules)
        from django.conf import settings
        from django.core.wsgi import get_wsgi_application
        from django.urls import path

        def view(request):
            raise CircuitOpenError("pay")

        async def async_view(request):
            view(request)

        settings.configure(ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"])
        urlpatterns = [path("sync", view), path("async", async_view)]
        django_app = get_wsgi_application()
        for url in ("/sync", "/async"):
            wsgiref.util.setup_testing_defaults(environ := {"PATH_INFO": url})
            app(environ, lambda status, headers: print(status[:3]))
        """
    )
    assert done.stdout.split() == ["503", "503"]


@pytest.mark.parametrize(
    ("routes", "why"),
    [
        (["/a"], "must be a dict"),
        ({"api/*": "a"}, "must start with /"),
        ({"/a/<int:id>": "a"}, r"Only \* is special"),
        ({"/a/*": "a", "/a/health": None}, r"never match, since '/a/\*' comes before it"),
        ({"": "a"}, "A pattern is a path"),
        ({"checkout": "a"}, "knows no view's name"),
        ({"/a": 5}, "must be text.*in the route '/a'"),
        ({"/a": {"priority": "low"}}, "breaker is missing"),
        ({"/a": {"breaker": "a", "timeout": 1}}, "belongs in the breaker's own settings"),
        ({"/a": ("a", "urgent")}, "expected low, normal or critical"),
    ],
)
def test_a_wrong_route_says_why(breakers, routes, why):
    with pytest.raises(ConfigError, match=why):
        BreakerMiddleware(boom, breakers, routes)


def test_wrong_arguments_say_why(breakers):
    with pytest.raises(ConfigError, match="first argument is the WSGI app"):
        BreakerMiddleware(breakers, boom)
    with pytest.raises(ConfigError, match="Routes need breakers"):
        BreakerMiddleware(boom, routes=ROUTES)
