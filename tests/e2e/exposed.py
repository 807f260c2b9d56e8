"""The same dozen views in Django and in Flask. Run as a program, it prepares the database."""

import os
from contextlib import suppress

import django
import flask
import httpx
import requests
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path, re_path

import cb_django
from cb_flask import CircuitBreakers
from tests.django import settings as base

HOST, STORE = os.environ["EXPOSED_HOST"], os.environ["EXPOSED_STORE"]
OPTIONS = {
    "STORE": STORE,
    "MAX_STORE_WAIT": 10,
    "ALLOW_INJECTION": True,
    "DEFAULTS": {"reset_timeout": "100s"},
    "OUTGOING": {f"{HOST}/200/{name}": {"breaker": name} for name in ("payments", "reviews")},
}


def get(name, **options):
    response = requests.get(f"http://{HOST}/200/{name}", **options)
    response.raise_for_status()
    return response.text


def views_of(breakers):
    def anything(error):
        return "stand-in"

    def find():
        return "found"

    search = breakers.protect("search")(find)
    search_with_timeout = breakers.protect("search", timeout=60)(find)
    search_with_fallback = breakers.protect("search", timeout=60, fallback=anything)(find)
    reviews = breakers.protect("summary", timeout=60, fallback={Exception: anything})(
        lambda: get("reviews")
    )

    def catching():
        with suppress(requests.RequestException):
            return get("reviews", timeout=60)
        return "no reviews"

    def own_502():
        with suppress(requests.RequestException):
            return get("payments", timeout=60)
        return 502

    return {
        "about": lambda: "calls nothing",
        "checkout": lambda: get("payments"),
        "refund": lambda: get("payments", timeout=60),
        "invoice": lambda: httpx.get(f"http://{HOST}/200/payments").text,
        "webhook": own_502,
        "product": catching,
        "compare": lambda: catching() + catching(),
        "home": reviews,
        "search": search,
        "suggest": search_with_timeout,
        "related": search_with_fallback,
        "<b>cart": lambda: reviews() + get("payments", timeout=60),
    }


def answer(view):
    result = view()
    return ("", result) if isinstance(result, int) else (result, 200)


def make_flask():
    app = flask.Flask(__name__)
    app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in OPTIONS.items()})
    app.config.update(SECRET_KEY=base.SECRET_KEY)
    breakers = CircuitBreakers(app)
    app.register_blueprint(breakers.dashboard(lambda permission: "flo"))
    for number, (name, view) in enumerate(views_of(breakers).items()):
        app.get(f"/{number}/<token>", endpoint=name)(lambda token, view=view: answer(view))
    return app


urlpatterns = []


def make_django():
    shared = ("SECRET_KEY", "STATIC_URL", "TEMPLATES", "PASSWORD_HASHERS", "MIDDLEWARE")
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["EXPOSED_DB"]}
    settings.configure(
        **{key: getattr(base, key) for key in (*shared, "INSTALLED_APPS")},
        ALLOWED_HOSTS=["127.0.0.1"],
        CIRCUIT_BREAKERS=OPTIONS,
        DATABASES={"default": database},
        ROOT_URLCONF=__name__,
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.staticfiles.views import serve

    def respond(request, token, view):
        text, status = answer(view)
        return HttpResponse(text, status=status)

    for number, (name, view) in enumerate(views_of(cb_django.breakers).items()):
        urlpatterns.append(path(f"{number}/<token>", respond, {"view": view}, name))
    urlpatterns.append(path("admin/", admin.site.urls))
    urlpatterns.append(re_path("^static/(?P<path>.*)", serve, {"insecure": True}))
    return get_wsgi_application()


if __name__ == "__main__":
    make_django()
    from django.contrib.auth.models import User

    call_command("migrate", verbosity=0)
    User.objects.create_superuser("admin", password="admin")
