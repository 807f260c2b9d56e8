"""Load a sample into each real store."""

import json
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from functools import cache

import pytest
import redis
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connections

from cb_django.store import OrmStore
from tests.compat.make_sample import SAMPLES
from tests.stores.conftest import alias_for, migrate_as_released
from tests.support import servers
from tests.support.slow import slow_params


@pytest.fixture(params=sorted(path.parent.name for path in SAMPLES.glob("*/parts.json")))
def sample(request):
    return SAMPLES / request.param


@pytest.fixture(scope="module")
def database_servers():
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(getattr(servers, name)()).database)


@pytest.fixture(
    params=[
        "sqlite",
        "orm-sqlite",
        *slow_params("orm-postgresql", "orm-mariadb", "redis"),
        *slow_params("url-postgresql", "url-mariadb"),
    ]
)
def connect(request, sample, tmp_path, database_servers, django_db_blocker):
    """Give a function that returns the store with the sample in it, for a new `Registry`."""
    kind, _, vendor = request.param.partition("-")
    path = tmp_path / "store.db"
    if kind == "sqlite":
        with closing(sqlite3.connect(path)) as db:
            db.executescript((sample / "sqlite.sql").read_text(encoding="utf-8"))
        yield lambda: f"sqlite:///{path}"
    elif kind == "redis":
        with servers.redis_server() as server:
            load_redis(server.url, json.loads((sample / "redis.json").read_text()))
            yield lambda: server.url
    else:
        file = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
        given = file if vendor == "sqlite" else database_servers(vendor)
        with django_db_blocker.unblock(), empty_database(given) as alias:
            stored = json.loads((sample / "orm.json").read_text())
            load_orm(alias, **stored)
            # A store by URL adds columns by itself, but leaves Django to add the early tables.
            if kind == "orm" or stored["migration"] < "0003":
                call_command("migrate", "cb_django", database=alias, verbosity=0)
            yield lambda: OrmStore(alias) if kind == "orm" else servers.url_of(given)


def load_redis(url, keys):
    with redis.from_url(url) as client:
        writers = {"hash": client.hset, "zset": client.zadd}
        for key, held in keys.items():
            writers[held["type"]](key, mapping=held["value"])
            if held["ttl"] > 0:
                client.expire(key, held["ttl"])


@contextmanager
def empty_database(given):
    with alias_for(connections.configure_settings({"default": given})["default"]) as alias:
        database = connections[alias]
        with database.schema_editor() as editor:
            for table in database.introspection.table_names():
                editor.execute(editor.sql_delete_table % {"table": editor.quote_name(table)})
        yield alias


def load_orm(alias, migration, rows):
    database = connections[alias]
    apps = migrate_as_released(alias, migration)
    models = [apps.get_model("cb_django", name) for name in rows]
    for model in models:
        model.objects.using(alias).bulk_create(model(**row) for row in rows[model.__name__])
    with database.cursor() as cursor:
        for statement in database.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
