"""A Django site and a Flask app in each guise, behind one WSGI callable that chooses by query."""

import inspect
import os
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import django
import flask
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import path

from benchmarks.speed.peers import peers
from benchmarks.speed.turns import FLOOR, OURS, RECORDED, UNRECORDED
from cb_core import Registry
from cb_core.incoming import workers
from cb_flask import CircuitBreakers, hooks

# Those of a new project.
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
FOLDER = os.environ["BENCHMARK_FOLDER"]

settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "cb_django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{FOLDER}/db"}},
    CIRCUIT_BREAKERS={"ROUTES": {"/page": "django page"}},
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for the benchmark only",
    STATIC_URL="/static/",
)
django.setup()

# A peer has no middleware, so it decorates the view.
decorators = {name: peer.decorate for name, peer in peers(Registry(), "view").items()}
decorators |= dict.fromkeys((FLOOR, OURS, RECORDED, UNRECORDED), lambda view: view)
urlpatterns = [
    path("page", lambda request: request.environ["view"]()),
]


class UnrecordedHandler(WSGIHandler):
    get_response = inspect.unwrap(WSGIHandler.get_response)


def django_site(name: str) -> Any:
    ours = ["cb_django.middleware.CircuitBreakerMiddleware"] if name == OURS else []
    settings.MIDDLEWARE = [*MIDDLEWARE, *ours]
    kind = WSGIHandler if name in (OURS, RECORDED) else UnrecordedHandler
    handler, view = kind(), decorators[name](lambda: HttpResponse("ok"))
    return lambda environ, start: handler({**environ, "view": view}, start)


def flask_app(name: str) -> Any:
    app = flask.Flask(name, instance_path=FOLDER)
    app.add_url_rule("/page", "page", decorators[name](lambda: "ok"))
    if name == OURS:
        app.config["CIRCUIT_BREAKERS_ROUTES"] = {"/page": "flask page"}
    if name in (OURS, RECORDED, UNRECORDED):
        CircuitBreakers(app)
    if name == UNRECORDED:
        leave_only_the_scoreboard(app)
    return app


def leave_only_the_scoreboard(app: flask.Flask) -> None:
    def begin(app: object) -> None:
        workers.begin_request(hooks._request().environ)

    def end(app: object, response: object) -> None:
        workers.end_request()

    flask.request_started.disconnect(hooks._begin_request, app)
    flask.request_finished.disconnect(hooks._end_request, app)
    app.teardown_request_funcs[None].remove(hooks._end_without_response)
    flask.request_started.connect(begin, app, weak=False)
    flask.request_finished.connect(end, app, weak=False)


APPS = {
    f"{kind}={name.replace(' ', '+')}": make(name)
    for kind, make in (("django", django_site), ("flask", flask_app))
    for name in decorators
}


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    if app := APPS.get(environ["QUERY_STRING"]):
        body: Iterable[bytes] = app(environ, start_response)
        return body
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]
