"""Valid but less usual projects. Whatever Django's own admin accepts must work in ours."""

import textwrap

import pytest

from tests.support.projects import script

SETTINGS = """
from tests.django.settings import *

ALLOWED_HOSTS = ["testserver"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
CIRCUIT_BREAKERS = {"MAX_STORE_WAIT": 30}
INSTALLED_APPS = [*INSTALLED_APPS, "people"]
AUTH_USER_MODEL = "people.User"
MIGRATION_MODULES = dict.fromkeys(["admin", "auth", "contenttypes", "sessions"])
"""
MODELS = """
import uuid
from django.contrib.auth.models import AbstractBaseUser, PermissionsMixin
from django.db import models

class Phone:
    def __init__(self, digits):
        self.digits = digits

    def __str__(self):
        return self.digits

class PhoneField(models.CharField):
    def from_db_value(self, value, *args):
        return Phone(value)

    def get_prep_value(self, value):
        return str(value)

class User(AbstractBaseUser, PermissionsMixin):
    USERNAME_FIELD = "login"
    is_staff = True
    {}
"""
VISIT = """
import django
django.setup()
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.db import connections
from django.test import Client
from cb_django import breakers
from people.models import User

call_command("migrate", run_syncdb=True, database=list(connections)[-1], verbosity=0)
client = Client()
client.force_login(User.objects.create(is_superuser=True))
assert client.get("/admin/auth/group/add/").status_code == 200, "Django's own admin works"
base = "/admin/cb_django/circuitbreaker/"
done = client.post(base + "payments/change/", {"action": "force_open"}, follow=True)
assert done.status_code == 200
for page in ("", "add/", "shedding/", "parked/", "failures/", "report/", "payments/history/"):
    assert client.get(base + page).status_code == 200, page
status = breakers.control.status("payments")
print(status.mode, status.mode_actor, [entry.object_id for entry in LogEntry.objects.all()])
"""
REPLICA = """
class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return list(DATABASES)[-1]

DATABASE_ROUTERS = [Router()]
database = DATABASES["default"]
"""
ANN = "login = models.CharField(max_length=20, unique=True, default='ann')"

SETUPS = {
    "number": ("login = models.IntegerField(unique=True, default=1007)", "", "1007"),
    "zero": ("login = models.IntegerField(unique=True, default=0)", "", "0"),
    "phone": ("login = PhoneField(max_length=20, unique=True, default='+4420')", "", "+4420"),
    "uuid key": (
        "login = models.UUIDField(primary_key=True, default=uuid.UUID(int=0))",
        "",
        "00000000-0000-0000-0000-000000000000",
    ),
    "no name": ("login = models.EmailField(unique=True, null=True)", "", "user 1"),
    "long name": ("login = models.TextField(unique=True, default='a' * 600)", "", "a" * 500),
    "replica": (ANN, REPLICA + "DATABASES = {'replica': {**database}, 'default': database}", "ann"),
    "empty default": (
        ANN,
        REPLICA + "DATABASES = {'default': {}, 'replica': {**database}, 'primary': database}",
        "ann",
    ),
    "naive and local": (
        ANN,
        "USE_TZ, USE_THOUSAND_SEPARATOR, LANGUAGE_CODE = False, True, 'de'\n"
        "APPEND_SLASH, CSRF_USE_SESSIONS, STATIC_URL = False, True, '//cdn.test/'\n"
        "DATABASES['default']['ATOMIC_REQUESTS'] = True\n"
        "MIDDLEWARE = [*MIDDLEWARE, 'django.contrib.auth.middleware.LoginRequiredMiddleware']",
        "ann",
    ),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_switch_is_made_and_logged(tmp_path, setup):
    field, settings, actor = SETUPS[setup]
    (tmp_path / "people").mkdir()
    (tmp_path / "people/__init__.py").touch()
    (tmp_path / "people/models.py").write_text(MODELS.format(field))
    (tmp_path / "settings.py").write_text(SETTINGS + textwrap.dedent(settings))
    done = script(VISIT, cwd=tmp_path, DJANGO_SETTINGS_MODULE="settings")
    assert (done.stdout, done.stderr) == (f"forced_open {actor} ['payments']\n", "")


@pytest.mark.django_db
def test_a_fault_in_the_admins_log_does_not_deny_the_switch(
    admin_client, breakers, settings, caplog
):
    class Router:
        def db_for_write(self, model, **hints):
            if model._meta.app_label == "admin":
                raise LookupError("no tenant")

    settings.DATABASE_ROUTERS = [Router()]
    url = "/admin/cb_django/circuitbreaker/payments/change/"
    assert admin_client.post(url, {"action": "force_open"}).status_code == 302
    assert breakers.control.status("payments").mode == "forced_open"
    assert "Cannot add to the admin's log: LookupError" in caplog.text
