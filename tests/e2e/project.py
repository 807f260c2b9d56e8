"""One Django project, with the ORM store, for every kind of server."""

import os
from collections import Counter

import django
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from cb_core import RejectedError
from cb_django import breakers

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    CIRCUIT_BREAKERS={"MAX_STORE_WAIT": 10},
    DATABASES={
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["PROJECT_DB"]}
    },
    INSTALLED_APPS=["cb_django"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for tests only",
)
django.setup()

payments = breakers.get("payments", failure_threshold=5, reset_timeout="1h")
failures = Counter()


def settle(permit, fails):
    """No worker fails more than three times, so only the fleet can reach five."""
    if fails and failures[os.getpid()] < 3:
        failures[os.getpid()] += 1
        permit.failure()
    elif fails:
        permit.ignore()


def pay(fails):
    try:
        with payments as permit:
            settle(permit, fails)
    except RejectedError:
        return f"{os.getpid()} refused"
    return f"{os.getpid()} ran"


async def pay_async(request, fails):
    try:
        async with payments as permit:
            settle(permit, fails)
    except RejectedError:
        return HttpResponse(f"{os.getpid()} refused")
    return HttpResponse(f"{os.getpid()} ran")


urlpatterns = [
    path("wsgi/<int:fails>", lambda request, fails: HttpResponse(pay(fails))),
    path("asgi/<int:fails>", pay_async),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()

if broker := os.environ.get("PROJECT_BROKER"):
    from celery import Celery

    tasks = Celery(broker=broker, backend=broker)
    tasks.task(name="pay")(pay)

if __name__ == "__main__":
    execute_from_command_line()
else:
    pay(False)  # So that a server which forks after loading does so with the sync thread running.
