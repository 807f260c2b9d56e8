"""The extension beside an app's own error handling, and that of other extensions."""

import logging

import flask
import flask_restful
import flask_restx
import pytest

from cb_core import RejectedError
from cb_flask import CircuitBreakers
from tests.support.calls import Down, boom


@pytest.fixture
def app(make_app):
    return make_app(CIRCUIT_BREAKERS_STORE="memory://")


@pytest.fixture
def breakers():
    return CircuitBreakers()


@pytest.fixture
def view(breakers):
    def refused():
        breakers.control.force_open("payments", duration=90)
        breakers.get("payments").call(boom)

    def view(how):
        if how == "refused":
            refused()
        if how == "wrapped":
            try:
                refused()
            except RejectedError as error:
                raise RuntimeError("an SDK's error") from error
        if how == "gone":
            flask.abort(404)
        boom()

    return view


def is_our_503(response):
    return response.status_code == 503 and 1 <= int(response.headers["Retry-After"]) <= 90


def test_no_method_of_the_app_is_replaced(app, breakers):
    before = dict(vars(flask.Flask))
    app.config.update(CIRCUIT_BREAKERS_ROUTES={"*": "site"}, SECRET_KEY="for tests only")
    breakers.init_app(app)
    app.register_blueprint(breakers.dashboard(bool))
    app.test_client().get("/breakers/")
    assert [name for name in vars(app) if callable(getattr(flask.Flask, name, None))] == []
    assert (type(app), dict(vars(flask.Flask))) == (flask.Flask, before)


@pytest.mark.parametrize("has_handlers", [False, True])
@pytest.mark.parametrize(
    "config",
    [{}, {"TESTING": True}, {"DEBUG": True}, {"TRAP_HTTP_EXCEPTIONS": True}],
    ids=lambda config: "".join(config),
)
def test_other_errors_end_as_they_do_without_the_extension(make_app, caplog, config, has_handlers):
    def outcomes(extend):
        app = make_app(
            CIRCUIT_BREAKERS_STORE="memory://", CIRCUIT_BREAKERS_ROUTES={"*": "site"}, **config
        )
        extend(app)
        views = {
            "folder/": lambda: "ok",
            "teapot": lambda: flask.abort(418),
            "response": lambda: flask.abort(flask.redirect("/elsewhere")),
            "key": lambda: flask.request.args["missing"],
            "bug": boom,
        }
        for path, view in views.items():
            app.add_url_rule(f"/{path}", path, view)
        if has_handlers:
            app.register_error_handler(404, lambda error: ("not here", 404))
            app.register_error_handler(500, lambda error: (repr(error.original_exception), 500))
        signalled = []
        with flask.got_request_exception.connected_to(
            lambda _, exception: signalled.append(type(exception)), app
        ):
            for path in [*views, "folder", "missing"]:
                caplog.clear()
                try:
                    response = app.test_client().get(f"/{path}")
                except Exception as error:
                    yield type(error)
                else:
                    yield response.status_code, response.location, response.text
                yield [record.exc_info[0] for record in caplog.records], [*signalled]

    assert list(outcomes(CircuitBreakers)) == list(outcomes(lambda app: None))


@pytest.mark.parametrize("how", ["refused", "wrapped"])
@pytest.mark.parametrize("owner", ["app", "blueprint", "parent"])
def test_a_handler_for_every_exception_does_not_take_a_rejection(app, breakers, view, owner, how):
    breakers.init_app(app)
    parent, child = flask.Blueprint("parent", __name__), flask.Blueprint("child", __name__)
    child.get("/<how>")(view)
    scope = {"app": app, "blueprint": child, "parent": parent}[owner]
    scope.register_error_handler(Exception, lambda error: ("sorry", 500))
    parent.register_blueprint(child)
    app.register_blueprint(parent)
    assert is_our_503(app.test_client().get(f"/{how}"))
    assert app.test_client().get("/bug").text == "sorry"


def test_a_handler_that_names_the_error_is_obeyed(app, breakers, view):
    async def busy(error):
        return "busy", 429

    breakers.init_app(app)
    app.register_error_handler(RejectedError, busy)
    for name, kind in [("all", Exception), ("sdk", RuntimeError), ("own", RejectedError)]:
        blueprint = flask.Blueprint(name, __name__, url_prefix=f"/{name}")
        blueprint.get("/<how>")(view)
        answer = name, 500 if kind is Exception else 200
        blueprint.register_error_handler(kind, lambda error, answer=answer: answer)
        app.register_blueprint(blueprint)
    paths = ["/all/refused", "/all/wrapped", "/sdk/wrapped", "/own/refused", "/own/wrapped"]
    answers = [app.test_client().get(path).text for path in paths]
    assert answers == ["busy", "busy", "sdk", "own", "own"]


def test_a_route_judges_an_exception_that_a_handler_took(app, breakers, view):
    app.config["CIRCUIT_BREAKERS_ROUTES"] = {"/ignored/*": "lenient", "*": "site"}
    app.config["CIRCUIT_BREAKERS_BREAKERS"] = {"lenient": {"ignore": Down}}
    breakers.init_app(app)
    app.get("/<how>")(app.get("/ignored/<how>")(view))
    app.register_error_handler(Down, lambda error: ("sorry", 500))
    app.register_error_handler(RejectedError, lambda error: ("busy", 503))
    paths = ["/ignored/bug", "/refused", "/bug"]
    assert [app.test_client().get(path).status_code for path in paths] == [500, 503, 500]
    assert breakers.get("lenient").status().failures == 0
    site = breakers.get("site").status()
    assert (site.failures, site.last_error) == (1, "Down")


def test_a_route_frees_its_slot_when_the_apps_own_hooks_raise(app, breakers):
    app.config["CIRCUIT_BREAKERS_ROUTES"] = {"*": "site"}
    app.config["CIRCUIT_BREAKERS_BREAKERS"] = {"site": {"max_concurrent": 1}}
    breakers.init_app(app)
    app.get("/")(lambda: "ok")
    app.after_request(boom)
    app.teardown_request(boom)
    with pytest.raises(Exception, match=r"down|teardown"):
        app.test_client().get("/")
    status = breakers.get("site").status()
    assert (status.failures, status.slots_in_use) == (1, 0)


def add_api(library, app, view):
    class Orders(library.Resource):
        def get(self, how):
            return view(how)

    api = library.Api(app)
    api.add_resource(Orders, "/orders/<how>")
    return api


@pytest.mark.parametrize("testing", [False, True], ids=["serving", "testing"])
@pytest.mark.parametrize("api_first", [False, True], ids=["api last", "api first"])
@pytest.mark.parametrize("library", [flask_restx, flask_restful], ids=["restx", "restful"])
def test_under_a_rest_extension_a_rejection_is_a_503(
    app, breakers, view, caplog, library, api_first, testing
):
    app.config.update(CIRCUIT_BREAKERS_ROUTES={"/orders/*": "site"}, TESTING=testing)
    steps = [lambda: breakers.init_app(app), lambda: add_api(library, app, view)]
    for step in reversed(steps) if api_first else steps:
        step()
    app.before_request(lambda: view("refused") if "early" in flask.request.args else None)
    app.after_request(lambda response: response.headers.add("Seen", "yes") or response)
    client = app.test_client()
    for path in ("refused", "wrapped", "gone?early"):
        response = client.get(f"/orders/{path}", headers={"Accept": "application/json"})
        assert is_our_503(response)
        assert (response.json["status"], response.headers["Seen"]) == (503, "yes")
    assert client.get("/orders/gone").status_code == 404
    assert breakers.get("site").status().failures == 0
    breakers.control.force_open("site", duration=90)
    assert is_our_503(client.get("/orders/gone"))
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("catches_all", [False, True])
def test_under_restx_a_bug_is_still_a_logged_500(app, breakers, view, caplog, catches_all):
    breakers.init_app(app)
    api = add_api(flask_restx, app, view)
    if catches_all:
        api.errorhandler(Exception)(lambda error: ({"message": "sorry"}, 500))
    assert is_our_503(app.test_client().get("/orders/refused"))
    assert app.test_client().get("/orders/bug").status_code == 500
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [Down]


def test_restxs_own_handler_for_a_rejection_is_obeyed(app, breakers, view):
    breakers.init_app(app)
    add_api(flask_restx, app, view).errorhandler(RejectedError)(lambda error: ({}, 429))
    assert app.test_client().get("/orders/refused").status_code == 429


def test_an_app_without_the_extension_is_left_alone(make_app, app, breakers, view, caplog):
    breakers.init_app(app)
    app.test_client().get("/")
    add_api(flask_restx, other := make_app(), view)
    assert other.test_client().get("/orders/refused").status_code == 500
    assert "refused the call" in caplog.text


@pytest.mark.parametrize(
    ("owner", "how", "kind"),
    [
        ("app", "wrapped", RuntimeError),
        ("blueprint", "wrapped", RuntimeError),
        ("blueprint", "refused", RejectedError),
    ],
)
@pytest.mark.parametrize("answer", [202, 500, "raise"])
def test_a_handler_for_every_exception_runs_and_only_its_500_is_replaced(
    app, breakers, view, owner, how, kind, answer
):
    seen = []

    def handler(error):
        seen.append(error)
        if answer == "raise":
            raise error
        return "its own", answer

    breakers.init_app(app)
    blueprint = flask.Blueprint("api", __name__)
    blueprint.get("/<how>")(view)
    (app if owner == "app" else blueprint).register_error_handler(Exception, handler)
    app.register_blueprint(blueprint)
    response = app.test_client().get(f"/{how}")
    assert [isinstance(error, kind) for error in seen].count(True) == 1
    assert response.status_code == 202 if answer == 202 else is_our_503(response)


def test_a_blueprint_that_passes_on_an_sdks_error_is_offered_the_rejection(app, breakers, view):
    def handler(error):
        if not isinstance(error, RejectedError):
            raise error
        return "queued", 202

    breakers.init_app(app)
    blueprint = flask.Blueprint("api", __name__)
    blueprint.get("/<how>")(view)
    blueprint.register_error_handler(Exception, handler)
    app.register_blueprint(blueprint)
    assert app.test_client().get("/wrapped").status_code == 202


@pytest.mark.parametrize("how", ["refused", "wrapped"])
@pytest.mark.parametrize("raises", ["the same", "another"])
@pytest.mark.parametrize("library", [None, flask_restx, flask_restful])
def test_a_rejection_handler_that_raises_runs_once_and_the_500_keeps_its_headers(
    app, breakers, view, caplog, library, raises, how
):
    seen = []

    @app.errorhandler(RejectedError)
    def handler(error):
        seen.append(error)
        if raises == "another":
            view("refused")
        raise error

    breakers.init_app(app)
    if library:
        add_api(library, app, view)
    else:
        app.get("/orders/<how>")(view)
    app.after_request(lambda response: response.headers.add("Seen", "yes") or response)
    response = app.test_client().get(f"/orders/{how}")
    assert (response.status_code, response.headers.get("Seen"), len(seen)) == (500, "yes", 1)
    assert len([record for record in caplog.records if record.exc_info]) == 1


def test_a_rejection_that_the_app_logs_itself_stays_in_the_log(app, breakers, view, caplog):
    @app.get("/")
    def careful():
        try:
            view("refused")
        except RejectedError:
            app.logger.exception("no payment")
        return "its own", 500

    breakers.init_app(app)
    assert app.test_client().get("/").text == "its own"
    assert "no payment" in caplog.text
