"""A Django shop and a Flask service on one store, each with the control room.

Run as a program, it prepares the shop's database. Both serve pages under a strict
Content-Security-Policy, unless the admin has its theme, which needs inline styles.
"""

import os
from collections import Counter

import django
import flask
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import include, path, re_path

import cb_django
from cb_core import LoadShedError, priority
from cb_flask import CircuitBreakers
from tests.django import settings as base

STORE, IS_THEMED = os.environ["SITE_STORE"], bool(os.environ.get("SITE_THEME"))
TOKEN = "a token for the monitor"


def strict(get_response):
    def middleware(request):
        response = get_response(request)
        if not IS_THEMED:
            response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware


settings.configure(
    **{
        key: getattr(base, key)
        for key in ("SECRET_KEY", "STATIC_URL", "TEMPLATES", "PASSWORD_HASHERS")
    },
    ALLOWED_HOSTS=["127.0.0.1"],
    CIRCUIT_BREAKERS={
        "STORE": STORE,
        "SERVICE": "shop",
        "MAX_STORE_WAIT": 10,
        "MONITOR_TOKEN": TOKEN,
        "ALLOW_INJECTION": bool(os.environ.get("SITE_INJECTION")),
    },
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SITE_DB"]}},
    INSTALLED_APPS=[
        *(["admin_interface", "colorfield"] if IS_THEMED else []),
        *base.INSTALLED_APPS,
    ],
    MIDDLEWARE=[f"{__name__}.strict", *base.MIDDLEWARE],
    ROOT_URLCONF=__name__,
    TIME_ZONE="UTC",
)
django.setup()

from django.contrib import admin  # noqa: E402
from django.contrib.staticfiles.views import serve  # noqa: E402


def make_calls(breakers, times):
    """Make each kind of call, and count those that were shed."""
    shed = Counter()
    for _ in range(times):
        for name, level in [
            ("storage/images", "low"),
            ("storage/images", "normal"),
            ("storage/images", "critical"),
            ("search", "low"),
        ]:
            try:
                with priority(level):
                    breakers.get(name).call(int)
                shed[f"{name} {level}"] += 0
            except LoadShedError:
                shed[f"{name} {level}"] += 1
    return shed


def quote(breakers):
    breaker = breakers.get("quotes", reset_timeout=1, fallback={Exception: lambda error: "cached"})
    return {"worker": os.getpid(), "quote": breaker.call(lambda: "live")}


urlpatterns = [
    path("quote", lambda _: JsonResponse(quote(cb_django.breakers))),
    path("admin/", admin.site.urls),
    path("breakers/", include("cb_django.urls")),
    path("calls/<int:times>", lambda _, times: JsonResponse(make_calls(cb_django.breakers, times))),
    re_path("^static/(?P<path>.*)", serve, {"insecure": True}),
]
shop = get_wsgi_application()

service = flask.Flask(__name__)
service.config.update(
    SECRET_KEY=base.SECRET_KEY,
    CIRCUIT_BREAKERS_STORE=STORE,
    CIRCUIT_BREAKERS_SERVICE="billing",
    CIRCUIT_BREAKERS_MAX_STORE_WAIT=10,
)
extension = CircuitBreakers(service)
service.register_blueprint(extension.dashboard(lambda permission: "flo"))
service.get("/calls/<int:times>")(lambda times: make_calls(extension, times))
service.get("/quote", endpoint="quote")(lambda: quote(extension))

if __name__ == "__main__":
    from django.contrib.auth.models import User

    call_command("migrate", verbosity=0)
    User.objects.create_superuser("admin", password="admin")
