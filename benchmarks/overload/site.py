"""A Django site whose pages call one dependency, but for `/other`. The environment sets it up."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import circuitbreaker
import django
import interlock
import pybreaker
import requests
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connections
from django.http import HttpRequest, HttpResponse
from django.urls import path

from benchmarks.overload import sdks
from cb_core import find_rejection

CONTENDER, UPSTREAM, FOLDER = (os.environ[key] for key in ("CONTENDER", "UPSTREAM", "FOLDER"))
IS_OURS = CONTENDER == "breakerboard"

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{FOLDER}/site.db"}},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", *["cb_django"] * IS_OURS],
    MIDDLEWARE=["cb_django.middleware.CircuitBreakerMiddleware"] * IS_OURS,
    CIRCUIT_BREAKERS={"OUTGOING": {"*": {}}, **json.loads(os.environ["SETTINGS"])},
)
django.setup()
if IS_OURS:
    from cb_django import breakers

    call_command("migrate", verbosity=0)
    connections.close_all()

Work = Callable[[], object]


def run(work: Work) -> object:
    return work()


def peer() -> Any:
    """Return what runs a call to the dependency: a peer at its defaults, or nothing."""
    if CONTENDER == "circuitbreaker":
        return circuitbreaker.circuit(run)
    if CONTENDER == "pybreaker":
        return pybreaker.CircuitBreaker().call
    return interlock.CircuitBreaker(name="a").call if CONTENDER == "interlock-cb" else run


through_peer = peer()
SDKS = sdks.clients(UPSTREAM) if os.environ["USES_SDKS"] == "True" else {}
as_llm = breakers.protect("llm")(run) if IS_OURS and SDKS else run


def attempt(work: Work) -> HttpResponse:
    """Answer with the seconds that the work took, and the breaker of ours that refused it."""
    began, status, refuser = time.monotonic(), 200, ""
    try:
        through_peer(work)
    except Exception as error:
        rejection = find_rejection(error)
        status, refuser = 503, rejection.name if rejection else ""
    return HttpResponse(f"{time.monotonic() - began} {refuser}", status=status)


def get(request: HttpRequest, endpoint: str) -> HttpResponse:
    timeout = float(request.GET.get("timeout", 0)) or None
    url, headers = f"{UPSTREAM}/{endpoint}", {"Visit": request.headers["Visit"]}
    return attempt(lambda: requests.get(url, headers=headers, timeout=timeout).raise_for_status())


def sdk(request: HttpRequest, name: str) -> HttpResponse:
    return attempt(lambda: SDKS[name](request.headers["Visit"]))


def llm(request: HttpRequest) -> HttpResponse:
    return attempt(lambda: as_llm(lambda: SDKS["openai"](request.headers["Visit"])))


def busy(request: HttpRequest, level: str = "") -> HttpResponse:
    time.sleep(float(request.GET.get("seconds", 0.005)))
    return HttpResponse()


async def get_async(request: HttpRequest) -> HttpResponse:
    import httpx

    with suppress(httpx.HTTPError):
        async with httpx.AsyncClient(verify=False) as client:  # Loading certificates is slow.
            await client.get(f"{UPSTREAM}/a", headers={"Visit": request.headers["Visit"]})
            return HttpResponse()
    return HttpResponse(status=503)


async def starve(request: HttpRequest) -> HttpResponse:
    """Keep this worker's event loop busy from now on, as blocking code in a coroutine does."""

    def block() -> None:
        time.sleep(0.3)
        asyncio.get_running_loop().call_later(0.01, block)

    with suppress(FileExistsError):
        Path(FOLDER, "starved").touch(exist_ok=False)
        asyncio.get_running_loop().call_soon(block)
    return HttpResponse()


def incidents(request: HttpRequest) -> HttpResponse:
    return HttpResponse(str(len(breakers.control.incidents()) if IS_OURS else 0))


urlpatterns = [
    path("get/<endpoint>", get),
    path("get-async", get_async),
    path("sdk/<name>", sdk),
    path("llm", llm),
    path("other", busy),
    path("busy/<level>", busy),
    path("starve", starve),
    path("incidents", incidents),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
