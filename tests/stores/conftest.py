import copy
from contextlib import ExitStack, contextmanager

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections

from cb_core.stores import MemoryStore
from cb_core.stores.redis import RedisStore
from cb_core.stores.sqlite import SQLiteStore
from cb_django.store import OrmStore
from tests.support import servers
from tests.support.slow import slow_params


@pytest.fixture(scope="session")
def databases(tmp_path_factory, django_db_blocker):
    """Start and migrate a database on first use, and give its settings."""
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path_factory.mktemp("orm") / "db"}
    started = {}
    with ExitStack() as stack:

        def settings_of(name):
            if name not in started:
                given = (
                    sqlite
                    if name == "sqlite"
                    else stack.enter_context(getattr(servers, name)()).database
                )
                started[name] = connections.configure_settings({"default": given})["default"]
                with django_db_blocker.unblock(), alias_for(started[name]) as alias:
                    call_command("migrate", "cb_django", database=alias, verbosity=0)
            return started[name]

        yield settings_of


@contextmanager
def alias_for(settings):
    connections.settings["other"] = copy.deepcopy(settings)
    try:
        yield "other"
    finally:
        connections["other"].close()
        del connections["other"], connections.settings["other"]


@contextmanager
def empty_database(request, name):
    settings = request.getfixturevalue("databases")(name)
    with request.getfixturevalue("django_db_blocker").unblock(), alias_for(settings) as alias:
        for model in apps.get_app_config("cb_django").get_models():
            model._base_manager.using(alias).all().delete()
        yield alias


@pytest.fixture(params=["sqlite", *slow_params("postgresql", "mariadb")])
def alias(request):
    with empty_database(request, request.param) as alias:
        yield alias


@pytest.fixture(
    params=[
        "memory",
        "sqlite",
        "orm-sqlite",
        *slow_params("orm-postgresql", "orm-mariadb", "redis"),
    ]
)
def connect(request, tmp_path, clock):
    """Give a function that connects to one empty store, as a new process would."""
    if request.param == "memory":
        shared = MemoryStore(clock)
        yield lambda: shared
    elif request.param == "sqlite":
        yield lambda: SQLiteStore(tmp_path / "breakers.db", clock)
    elif request.param == "redis":
        made, url = [], request.getfixturevalue("redis_url")
        yield lambda: made.append(RedisStore(url)) or made[-1]
        for store in made:
            store.close()
    else:
        made = []
        with empty_database(request, request.param.removeprefix("orm-")) as alias:
            yield lambda: made.append(OrmStore(alias)) or made[-1]
            for store in made:
                store.close()
