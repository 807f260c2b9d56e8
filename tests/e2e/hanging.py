"""A site whose one dependency hangs, in Flask, in Django and behind the WSGI middleware."""

import asyncio
import os
import socket

from cb_core import Registry

KIND, FOLDER = os.environ.get("KIND", "flask"), os.environ["INSTANCE"]
ADDRESS = ("127.0.0.1", int(os.environ["DEPENDENCY"]))
STORE = f"sqlite:///{FOLDER}/breakers.db"


def ask():
    with socket.create_connection(ADDRESS) as dependency:
        return dependency.recv(10)


async def ask_async():
    reader, _ = await asyncio.open_connection(*ADDRESS)
    return await reader.read(10)


def in_flask():
    from flask import Flask

    from cb_flask import CircuitBreakers

    app = Flask(__name__, instance_path=FOLDER)
    app.config.from_prefixed_env()
    protect = CircuitBreakers(app).protect("reports")
    app.get("/report")(protect(ask_async if KIND == "flask-async" else ask))
    app.get("/about")(lambda: "about")
    return app


def in_django():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "cb_django"],
        MIDDLEWARE=["cb_django.middleware.CircuitBreakerMiddleware"],
        CIRCUIT_BREAKERS={"STORE": STORE},
    )
    app = get_wsgi_application()
    from cb_django import breakers

    report = breakers.protect("reports")(ask)
    urlpatterns.append(path("report", lambda request: HttpResponse(report())))
    urlpatterns.append(path("about", lambda request: HttpResponse("about")))
    return app


def in_plain_wsgi():
    from cb_core.wsgi import BreakerMiddleware

    report = Registry(STORE).protect("reports")(ask)

    def app(environ, start_response):
        body = report() if environ["PATH_INFO"] == "/report" else b"about"
        start_response("200 OK", [])
        return [body]

    return BreakerMiddleware(app)


urlpatterns = []
app = {"django": in_django, "wsgi": in_plain_wsgi}.get(KIND, in_flask)()
