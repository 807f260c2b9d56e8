from types import SimpleNamespace

import flask
import pytest
from django.contrib.auth.models import Permission
from django.test import Client

import cb_django
import tests.django.urls  # noqa: F401  (It declares "payments".)
from cb_flask import CircuitBreakers
from tests.support.pages import hidden
from tests.support.stores import FaultyStore

TOKEN = "a token for the monitor"


@pytest.fixture(autouse=True)
def breakers(settings):
    """Give the project's breakers, on a new store."""
    settings.CIRCUIT_BREAKERS = {}
    yield cb_django.breakers
    cb_django.breakers._catalog.functions.clear()
    cb_django.breakers._catalog.components.clear()


@pytest.fixture
def staff(django_user_model):
    def log_in(*permissions):
        user = django_user_model.objects.create_user("-".join(["u", *permissions]), is_staff=True)
        codes = [f"{permission}_circuitbreaker" for permission in permissions]
        codes += ["view_parked_arguments"] * ("arguments" in permissions)
        codes += ["inject_faults"] * ("inject" in permissions)
        user.user_permissions.set(Permission.objects.filter(codename__in=codes))
        client = Client()
        client.force_login(user)
        return client

    return log_in


class Visitor:
    def __init__(self, client, base, field, follow):
        self.client, self.base, self.field, self.follow = client, base, field, follow

    def get(self, path="", **options):
        return self.client.get(self.base + path, **options)

    def post(self, path, form, *, token=True):
        sent = {self.field: hidden(self.get(), self.field)} if token else {}
        return self.client.post(self.base + path, data={**form, **sent}, **self.follow)


@pytest.fixture
def store():
    return FaultyStore()


@pytest.fixture
def site_settings():
    return {}


@pytest.fixture(params=["admin", "flask"])
def site(request, store, settings, breakers, staff, site_settings):
    """Give the breakers, and visitors by what they may do."""
    given = {"MAX_STORE_WAIT": 30, "MONITOR_TOKEN": TOKEN, "ROUTES": {"*": "site"}, **site_settings}
    if request.param == "admin":
        settings.CIRCUIT_BREAKERS = {"TEST_STORE": store, **given}

        def visitor(*may):
            client = staff(*may) if may else Client()
            client.handler.enforce_csrf_checks = True
            base = "/admin/cb_django/circuitbreaker/"
            return Visitor(client, base, "csrfmiddlewaretoken", {"follow": True})

    else:
        app = flask.Flask(__name__)
        app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in given.items()})
        app.config.update(CIRCUIT_BREAKERS_STORE=store, SECRET_KEY="for tests only")
        app.config.update(CIRCUIT_BREAKERS_PARK_STORE=store)
        breakers = CircuitBreakers(app)
        breakers.get("payments")
        cookie = lambda name: flask.request.cookies.get(name, False)  # noqa: E731
        app.register_blueprint(breakers.dashboard(cookie))

        def visitor(*may):
            client = app.test_client()
            for permission in may:
                client.set_cookie(permission, "-".join(["u", *may]))
            return Visitor(client, "/breakers/", "breakerboard_csrf", {"follow_redirects": True})

    yield SimpleNamespace(
        breakers=breakers,
        control=breakers.control,
        visitor=visitor,
        nobody=visitor(),
        viewer=visitor("view"),
        operator=visitor("view", "change", "add", "delete"),
    )
    breakers.close()
