import copy
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

import psycopg
import pymysql
import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from cb_core.stores import MemoryStore, open_store
from cb_core.stores.redis import RedisStore
from cb_core.stores.sqlite import SQLiteStore
from cb_django.store import OrmStore
from tests.support.slow import slow_params


def execute(url, *statements):
    """Return the last statement's rows, if it has any."""
    parts = urlsplit(url)
    if parts.scheme.startswith("postgres"):
        connection = psycopg.connect(f"postgresql://{url.partition('://')[2]}", autocommit=True)
    else:
        where = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
        connection = pymysql.connect(**where, user="root", autocommit=True, ssl_disabled=True)
    with connection, connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.description and list(cursor.fetchall())


def empty_url(request, name):
    """Return the URL of a database that has no tables, and that the ORM's tests do not use."""
    server = request.getfixturevalue("server_of")("pgbouncer" if name == "psycopg2" else name)
    if not hasattr(server, "by_url"):
        letters = "COLLATE utf8mb4_general_ci" if name == "mariadb" else ""
        execute(server.url, f"CREATE DATABASE by_url {letters}")
        server.by_url = f"{server.url.rpartition('/')[0]}/by_url"
    tables = [model._meta.db_table for model in apps.get_app_config("cb_django").get_models()]
    execute(server.by_url, f"DROP TABLE IF EXISTS django_migrations, {', '.join(set(tables))}")
    return server.by_url.replace("://", "+psycopg2://") if name == "psycopg2" else server.by_url


@pytest.fixture(scope="session")
def databases(server_of, tmp_path_factory, django_db_blocker):
    """Migrate a database on first use, and give its settings."""
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path_factory.mktemp("orm") / "db"}

    @cache
    def settings_of(name):
        given = sqlite if name == "sqlite" else server_of(name).database
        settings = connections.configure_settings({"default": given})["default"]
        with django_db_blocker.unblock(), alias_for(settings) as alias:
            call_command("migrate", "cb_django", database=alias, verbosity=0)
        return settings

    return settings_of


@contextmanager
def alias_for(settings):
    connections.settings["other"] = copy.deepcopy(settings)
    try:
        yield "other"
    finally:
        connections["other"].close()
        del connections["other"], connections.settings["other"]


def migrate_as_released(alias, migration):
    """Apply the migrations one at a time, as a release did before they were squashed."""
    executor = MigrationExecutor(connections[alias])
    executor.loader.replace_migrations = False
    executor.loader.build_graph()
    return executor.migrate([("cb_django", migration)]).apps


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
        *slow_params("url-postgresql", "url-pgbouncer", "url-psycopg2", "url-mariadb"),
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
    elif request.param.startswith("url-"):
        made, url = [], empty_url(request, request.param.removeprefix("url-"))
        yield lambda: made.append(open_store(url)) or made[-1]
        for store in made:
            store.close()
    else:
        made = []
        with empty_database(request, request.param.removeprefix("orm-")) as alias:
            yield lambda: made.append(OrmStore(alias)) or made[-1]
            for store in made:
                store.close()
