"""A Django project whose own database is under a pattern."""

import textwrap

import pytest

from tests.support.projects import script

pytestmark = pytest.mark.slow

PROJECT = """
import asyncio, django, sys
from django.conf import settings
from tests.django import settings as usual

given = {{name: value for name, value in vars(usual).items() if name.isupper()}}
given.pop("MAILERS")
settings.configure(**given | {{
    "ALLOWED_HOSTS": ["*"],
    "ROOT_URLCONF": "__main__",
    "SESSION_SAVE_EVERY_REQUEST": True,
    "DATABASES": {{"default": {database!r}}},
    "CIRCUIT_BREAKERS": {{"MAX_STORE_WAIT": 30, "OUTGOING": {{"postgresql://*": {{}}}}}},
}})
django.setup()
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from cb_core import Parked, park
from cb_django import breakers

urlpatterns = [
    path("admin/", admin.site.urls),
    path("users", lambda request: HttpResponse(User.objects.count())),
]
sys.argv, program = ["manage.py", "migrate"], sys.argv
call_command("migrate", verbosity=0)
connection.close()
sys.argv = program
assert not breakers.control.statuses()
User.objects.create_superuser("ann", password="secret")
NAME, ROOM = "postgresql://127.0.0.1:{database[PORT]}", "/admin/cb_django/circuitbreaker/"
"""


@pytest.fixture
def run(postgresql, request):
    name = f"d{abs(hash(request.node.name))}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGOPTIONS", f"-csearch_path={name}")
        postgresql.execute(f"CREATE SCHEMA {name}")

        def run(source, **more):
            project = PROJECT.format(database=postgresql.database | more)
            script(project + textwrap.dedent(source))

        yield run


@pytest.mark.parametrize("more", [{}, {"ATOMIC_REQUESTS": True, "OPTIONS": {"pool": True}}])
def test_an_operator_signs_in_and_releases_it_while_pages_get_the_503(run, more):
    run(
        """
        assert Client().get("/users").status_code == 200
        breakers.control.force_open(NAME)
        assert Client().get("/users").status_code == 503
        operator = Client()
        form = {"username": "ann", "password": "secret", "next": ROOM}
        page = operator.post("/admin/login/", form, follow=True)
        assert page.status_code == 200 and NAME in page.text
        operator.post(ROOM, {"row": f"release:{NAME}"}, follow=True)
        assert Client().get("/users").status_code == 200
        """,
        **more,
    )


def test_the_admin_works_under_asgi_too(run):
    run("""
        import httpx
        from django.core.asgi import get_asgi_application

        (signed_in := Client()).force_login(User.objects.get())
        breakers.control.force_open(NAME)

        async def statuses():
            transport = httpx.ASGITransport(get_asgi_application())
            cookies = {"sessionid": signed_in.cookies["sessionid"].value}
            async with httpx.AsyncClient(transport=transport, base_url="http://a") as client:
                page = await client.get("/users")
                client.cookies = cookies
                return page.status_code, (await client.get(ROOM)).status_code

        assert asyncio.run(statuses()) == (503, 200)
    """)


def test_calls_are_still_parked_in_it(run):
    run("""
        breakers.control.force_open("*")
        send = breakers.protect("shop", fallback=park(name="send"))(lambda: None)
        assert isinstance(send(), Parked) and len(breakers.control.parked("shop")) == 1
    """)
