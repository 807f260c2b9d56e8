import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from flask import abort, copy_current_request_context, stream_with_context

from cb_core import ConfigError
from cb_core.worker import ambient
from cb_core.wsgi import BreakerMiddleware
from cb_flask import CircuitBreakers
from tests.support.calls import Down, boom


@pytest.fixture
def breakers():
    return CircuitBreakers()


@pytest.fixture(params=["view", "/do/*"])
def app(request, make_app, breakers):
    app = make_app(
        CIRCUIT_BREAKERS_STORE="memory://",
        CIRCUIT_BREAKERS_ROUTES={request.param: ("site", "low"), "typo": "site"},
        CIRCUIT_BREAKERS_BREAKERS={"site": {"max_concurrent": 1}},
    )
    breakers.init_app(app)
    breakers.control.force_open("payments")
    app.ran = []
    app.register_error_handler(KeyError, lambda error: ("handled", 400))
    app.add_url_rule("/free", "free", lambda: "free")
    ways = {
        "ok": ambient.ambient,
        "502": lambda: ("", 502),
        "abort": lambda: abort(503),
        "raise": boom,
        "gone": lambda: abort(404),
        "handled": lambda: {}["key"],
        "refused": lambda: breakers.get("payments").call(str),
        "exit": sys.exit,
        "stream": lambda: stream_with_context(step() for step in (lambda: "a", boom)),
    }

    @app.get("/do/<how>")
    def view(how):
        app.ran.append(how)
        return ways[how]()

    return app


def counts(breakers):
    status = breakers.get("site").status()
    return status.calls, status.failures, status.slots_in_use


@pytest.mark.parametrize(
    ("how", "status", "expected"),
    [
        ("ok", 200, (1, 0, 0)),
        ("502", 502, (1, 1, 0)),
        ("abort", 503, (1, 1, 0)),
        ("raise", 500, (1, 1, 0)),
        ("gone", 404, (0, 0, 0)),
        ("handled", 400, (0, 0, 0)),
        ("refused", 503, (0, 0, 0)),
    ],
)
def test_a_5xx_or_an_exception_counts(app, breakers, how, status, expected):
    assert app.test_client().get(f"/do/{how}").status_code == status
    assert counts(breakers) == expected


def test_an_open_route_answers_503_without_running_the_view(app, breakers, caplog):
    client = app.test_client()
    assert [client.get("/do/raise").status_code for _ in range(6)] == [500] * 5 + [503]
    assert (len(app.ran), client.get("/free").status_code) == (5, 200)
    assert breakers.get("site").status().last_error == "Down"
    assert caplog.text.count("'typo' fits no endpoint") == 1


def test_an_exception_that_leaves_flask_is_judged(app, breakers):
    app.testing = True
    for how, error in [("raise", Down), ("exit", SystemExit)]:
        with pytest.raises(error):
            app.test_client().get(f"/do/{how}")
    assert (counts(breakers), ambient.ambient()) == ((1, 1, 0), "normal")


def test_the_view_has_the_routes_priority(app):
    assert (app.test_client().get("/do/ok").text, ambient.ambient()) == ("low", "normal")


def test_a_stream_keeps_its_slot_and_counts_if_it_breaks(app, breakers):
    with app.test_client().get("/do/stream") as response:
        assert counts(breakers) == (0, 0, 1)
        with pytest.raises(Down):
            response.get_data()
    assert counts(breakers) == (1, 1, 0)


def test_the_extensions_503_is_no_failure_of_a_wsgi_route(app, breakers):
    app.wsgi_app = BreakerMiddleware(app.wsgi_app, breakers, {"/*": "outer"})
    assert app.test_client().get("/do/refused").status_code == 503
    assert breakers.get("outer").status().calls == 0


def test_a_wrong_route_stops_the_app_as_it_starts(make_app):
    with pytest.raises(ConfigError, match="must start with /"):
        CircuitBreakers(make_app(CIRCUIT_BREAKERS_ROUTES={"api/*": "a"}))


def test_no_pattern_closes_static_files_or_flask_logins_page(make_app):
    app = make_app(CIRCUIT_BREAKERS_ROUTES={"*": "site"})
    app.login_manager = SimpleNamespace(login_view="sign_in")
    for name in ("sign_in", "other"):
        app.add_url_rule(f"/{name}", name, lambda: "")
    CircuitBreakers(app).control.force_open("site")
    paths = ("/sign_in", "/static/missing.css", "/other")
    assert [app.test_client().get(path).status_code for path in paths] == [200, 404, 503]


def test_a_rejection_in_an_after_request_function_is_not_the_routes_failure(make_app, breakers):
    app = make_app(CIRCUIT_BREAKERS_STORE="memory://", CIRCUIT_BREAKERS_ROUTES={"/": "site"})
    breakers.init_app(app)
    breakers.control.force_open("payments")
    app.add_url_rule("/", "home", lambda: "home")
    app.after_request(breakers.protect("payments")(lambda response: response))
    assert [app.test_client().get("/").status_code for _ in range(2)] == [500, 500]
    assert breakers.control.status("site").failures == 0


def test_a_copy_of_the_context_that_ends_first_does_not_end_the_request(make_app, breakers):
    app = make_app(CIRCUIT_BREAKERS_STORE="memory://", CIRCUIT_BREAKERS_ROUTES={"/": "site"})
    breakers.init_app(app)

    @app.get("/")
    def view():
        with ThreadPoolExecutor() as pool:
            return pool.submit(copy_current_request_context(lambda: "done")).result()

    assert (app.test_client().get("/").text, counts(breakers)) == ("done", (1, 0, 0))
