"""The control room in the admin, and in Flask behind Flask-Login and Flask-WTF.

A test sets the scene by posting to /drive, which runs in one of the site's own workers.
Run as a program, it prepares the database.
"""

import json
import os
from contextlib import suppress

import django
import flask
import flask_login
import pymysql
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path, re_path
from django.views.decorators.csrf import csrf_exempt
from flask_wtf import CSRFProtect

import cb_django
from cb_core import RESTART, RejectedError, park, priority
from cb_core.features.parking import Parking
from cb_core.operator.exports import as_json
from cb_flask import CircuitBreakers
from tests.django import settings as base

pymysql.install_as_MySQLdb()
STORE = os.environ.get("ROOM_STORE")  # Without it, the admin keeps its breakers in the database.
THEME = ["admin_interface", "colorfield"] if os.environ.get("ROOM_THEME") else []
OPTIONS = {"MAX_STORE_WAIT": 10, "ALLOW_INJECTION": True, "DEFAULTS": {"reset_timeout": "100s"}}
OPTIONS |= {"STORE": STORE} if STORE else {}

settings.configure(
    **{
        key: getattr(base, key)
        for key in ("SECRET_KEY", "STATIC_URL", "TEMPLATES", "PASSWORD_HASHERS", "MIDDLEWARE")
    },
    ALLOWED_HOSTS=["127.0.0.1"],
    CIRCUIT_BREAKERS={**OPTIONS, "SERVICE": "shop"},
    DATABASES={"default": json.loads(os.environ["ROOM_DATABASE"])},
    INSTALLED_APPS=[*THEME, *base.INSTALLED_APPS],
    ROOT_URLCONF=__name__,
    TIME_ZONE="Asia/Tokyo",
)
django.setup()

from django.contrib import admin  # noqa: E402
from django.contrib.staticfiles.views import serve  # noqa: E402


class Scene:
    """What a test can do, besides calling the methods of `control`."""

    def __init__(self, breakers):
        self.breakers, self.control = breakers, breakers.control
        self.broker = breakers.supervise("broker", start=object, on={OSError: RESTART})

        @breakers.protect("mail", fallback=park(name="send", max_attempts=1))
        def send(to):
            if to.startswith("bad"):
                raise OSError(f"no mailbox for {to}")

        self.send = send

    def drive(self, body):
        method, args, options = json.loads(body)
        return as_json(
            (getattr(self, method, None) or getattr(self.control, method))(*args, **options)
        )

    def clear(self):
        for rule in self.control.rules():
            self.control.unshed(rule.id)
        self.control.discard(state="all")
        self.control.reset("*")
        self.control.remove("*")

    def call(self, names, error=None, times=1, level="normal"):
        for name in names * times:
            with suppress(OSError, RejectedError), priority(level), self.breakers.get(name):
                if error:
                    raise ConnectionError(error)
        self.control.statuses()  # It publishes.

    def park(self, *addresses):
        self.control.force_open("mail")
        ids = [self.send(to).id for to in addresses]
        self.control.release("mail")
        return ids

    def lose_function(self, id):
        """Make a parked call one whose function a deploy has removed."""
        store = Parking.of(self.breakers._worker()).queue.store
        row = store.get(id)
        store.delete([id])
        store.add(row._replace(call=row.call.replace('"send"', '"removed"')))

    def kill(self, *addresses):
        """Make dead calls. A failure counts against a call only if another has succeeded."""
        ids = self.park(*addresses)
        self.send("good")
        self.control.replay(ids=ids)
        return ids

    def take_orders(self, sent, parked):
        """All in one worker, which then sends its history."""
        for _ in range(sent):
            self.send("good")
        self.park(*["good"] * parked)
        self.control.replay()
        self.control.report()

    def break_broker(self):
        with suppress(OSError, RejectedError), self.broker.use():
            raise OSError("the connection was lost")
        self.control.components()


shop_scene = Scene(cb_django.breakers)
urlpatterns = [
    path("admin/", admin.site.urls),
    path("drive", csrf_exempt(lambda request: HttpResponse(shop_scene.drive(request.body)))),
    path("refused", lambda request: cb_django.breakers.get("payments").call(HttpResponse)),
    re_path("^static/(?P<path>.*)", serve, {"insecure": True}),
]
shop = get_wsgi_application()


class User(flask_login.UserMixin):
    id = "admin"


def make_service():
    app = flask.Flask(__name__)
    app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in OPTIONS.items()})
    app.config.update(SECRET_KEY=base.SECRET_KEY, CIRCUIT_BREAKERS_SERVICE="billing")
    app.config.update(CIRCUIT_BREAKERS_PARK_STORE=STORE)
    logins, csrf, breakers = flask_login.LoginManager(app), CSRFProtect(app), CircuitBreakers(app)
    logins.login_view = "log_in"
    logins.user_loader(lambda id: User())

    @app.get("/login")
    def log_in():
        if "user" not in flask.request.args:
            return '<a href="?user=admin">Log in</a>'
        flask_login.login_user(User())
        return flask.redirect("/breakers/")

    @app.get("/logout")
    def log_out():
        flask_login.logout_user()
        return ""

    def operator(permission):
        return flask_login.current_user.get_id() or logins.unauthorized()

    app.register_blueprint(breakers.dashboard(operator))
    scene = Scene(breakers)
    app.post("/drive")(csrf.exempt(lambda: scene.drive(flask.request.data)))
    return app


if __name__ == "__main__":
    from django.contrib.auth.models import User as Staff

    call_command("migrate", verbosity=0)
    Staff.objects.create_superuser("admin", password="admin")
