"""A small project with `ReplicaRouter`, for scripts. Their first argument changes its settings."""

import json
import sys

import django
from django.conf import settings
from django.db import connection
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path

OURS = "cb_django.middleware.CircuitBreakerMiddleware"
DEFAULTS = {
    "SECRET_KEY": "for tests only",
    "ALLOWED_HOSTS": ["testserver"],
    "ROOT_URLCONF": __name__,
    "INSTALLED_APPS": [
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django.contrib.sessions",
        "cb_django",
    ],
    "MIDDLEWARE": [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        f"{__name__}.earlier_middleware",
        OURS,
    ],
    "DATABASE_ROUTERS": ["cb_django.db.ReplicaRouter"],
    "DEBUG_PROPAGATE_EXCEPTIONS": True,
}
settings.configure(**DEFAULTS | json.loads(sys.argv[1]))
django.setup()

from django.contrib.auth import login  # noqa: E402
from django.contrib.auth.models import Group, User  # noqa: E402
from django.test import Client  # noqa: E402


def earlier_middleware(get_response):
    def middleware(request):
        if "before" in request.GET:
            Group.objects.create(name=request.GET["before"])
        response = get_response(request)
        if "after" in request.GET:
            Group.objects.create(name=request.GET["after"])
        return response

    return middleware


def source():
    return Group.objects.earliest("id")._state.db


def in_a_view(work, client=None, method="GET", **options):
    """Return what `work` returns inside a request, by default a new visitor's."""
    return (client or Client()).generic(method, "/run", work=work, **options).result


def run(request):
    response = HttpResponse()
    response.result = request.META["work"]()
    return response


def sign_in(request):
    login(request, User.objects.create(username="ann"))
    return redirect("/me")


def create(request):
    return redirect(f"/groups/{Group.objects.create(name=request.POST['name']).name}")


def append(request):
    group = Group.objects.earliest("id")
    group.name += request.POST["text"]
    group.save()
    return HttpResponse(group.name)


def show(request, name):
    return HttpResponse(get_object_or_404(Group, name=name)._state.db)


async def create_async(request, name):
    before = await Group.objects.aearliest("id")
    await Group.objects.acreate(name=name)
    after = await Group.objects.aget(name=name)
    return HttpResponse(f"{before._state.db} {after._state.db}")


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


urlpatterns = [
    path("run", run),
    path("sign-in", sign_in),
    path("me", lambda request: HttpResponse(str(request.user))),
    path("create", create),
    path("append", append),
    path("groups/<name>", show),
    path("async/<name>", create_async),
]
