"""`ReplicaRouter`, in a project with SQLite files for a primary and two replicas."""

import json

import pytest

from tests.support.projects import script

PROJECT = """
import asyncio, json, pathlib, shutil, sys, django
from django.conf import settings
from django.core.management import call_command
sqlite = lambda name: {"ENGINE": "django.db.backends.sqlite3", "NAME": name}
settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "cb_django"],
    DATABASES={"default": sqlite("db"), "one": sqlite("one/db"), "two": sqlite("two/db")},
    DATABASE_ROUTERS=["cb_django.db.ReplicaRouter"],
    CIRCUIT_BREAKERS={"STORE": "memory://", "REPLICAS": json.loads(sys.argv[1])},
)
django.setup()
call_command("check")
"""
STORY = """
from django.contrib.auth.models import Group, User
from django.db import transaction
from cb_core.testing import inject
from cb_django import breakers
from cb_django.models import ParkedCall
call_command("migrate", verbosity=0)
Group.objects.create(name="tea")
source = lambda: Group.objects.get()._state.db
assert [source() for _ in range(8)] == ["default"] * 8  # Neither folder exists.
found = [(s.name, s.state, s.failures) for s in breakers.control.statuses()]
assert found == [("db/one", "open", 5), ("db/two", "open", 5)], found

pathlib.Path("two").mkdir()
shutil.copy("db", "two/db")
breakers.control.reset("db/two")
assert [source() for _ in range(3)] == ["two"] * 3
assert breakers.control.status("db/two").calls == 3
assert asyncio.run(Group.objects.aget())._state.db == "two"
assert ParkedCall.objects.db == "default"
with transaction.atomic():
    assert source() == "default"
group = Group.objects.get()
group.name = "coffee"
User.objects.create(username="ann").groups.add(group)
group.save()
assert [Group.objects.using(db).get().name for db in ("default", "two")] == ["coffee", "tea"]
for error in (503, "TimeoutError"):
    with inject(breakers, "db/two", error=error):
        assert source() == "default"
assert source() == "two"
breakers.control.force_open("db/two")
assert source() == "default"
"""


def test_reads_go_to_a_healthy_replica_and_all_else_to_the_primary(tmp_path):
    assert "no issues" in script(PROJECT + STORY, '["one", " two"]', cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("given", "message"), [("onee", "did you mean 'one'"), ([], "a list of aliases")]
)
def test_a_wrong_setting_fails_the_check(tmp_path, given, message):
    error = script(PROJECT, json.dumps(given), cwd=tmp_path, status=1).stderr
    assert "cb_django.E009" in error and message in error
