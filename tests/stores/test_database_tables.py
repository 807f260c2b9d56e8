"""A store by URL makes Django's tables, and shares them with Django in any order."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import connections

from cb_core import Parked, ParkError, Replayed
from cb_core.control_room import cli
from cb_core.features.parking import Parking
from cb_core.features.parking.control_room import parked_elsewhere
from cb_core.operator.context import Operator
from cb_core.stores import open_store
from cb_core.stores.base import Revision, retry_while_busy
from cb_core.stores.database import schema
from cb_core.stores.sql import Access
from cb_core.stores.sqlite import SQLiteStore
from cb_django.store import OrmStore
from tests.stores.conftest import alias_for, empty_url, execute, migrate_as_released
from tests.support.calls import eventually, fail, rejection
from tests.support.mail import Mail
from tests.support.projects import python

pytestmark = pytest.mark.slow

POSTGRESQL_SCHEMA = [
    """SELECT table_name, ordinal_position, column_name, data_type, character_maximum_length,
        is_nullable, column_default, collation_name, identity_generation
        FROM information_schema.columns WHERE table_name LIKE 'cb_django%'""",
    "SELECT indexdef FROM pg_indexes WHERE tablename LIKE 'cb_django%'",
    "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conname LIKE 'cb_django%'",
    "SELECT relname, relkind FROM pg_class WHERE relname LIKE 'cb_django%'",
]


@pytest.fixture(params=["postgresql", "mariadb"])
def kind(request):
    return request.param


@pytest.fixture
def url(request, kind):
    return empty_url(request, kind)


@pytest.fixture
def site(url, kind, server_of, django_db_blocker):
    """Django's alias for the same database. It spells the host and the port in another way."""
    database = server_of("mariadb" if kind == "mariadb" else "postgresql").database
    given = {**database, "NAME": "by_url", "HOST": "localhost", "PORT": str(database["PORT"])}
    settings = connections.configure_settings({"default": given})["default"]
    with django_db_blocker.unblock(), alias_for(settings) as alias:
        yield alias


def migrate(alias, *target):
    call_command("migrate", "cb_django", *target, database=alias, verbosity=0)


def use(url):
    with closing(open_store(url)) as store:
        return retry_while_busy(lambda: store.changes(Revision()), 60)


def schema_of(url):
    if url.startswith("postgres"):
        return sorted(str(row) for query in POSTGRESQL_SCHEMA for row in execute(url, query))
    return sorted(
        (table, re.sub(r",$| AUTO_INCREMENT=\d+", "", line))
        for (table,) in execute(url, "SHOW TABLES LIKE 'cb_django%'")
        for line in execute(url, f"SHOW CREATE TABLE {table}")[0][1].splitlines()
    )


@pytest.fixture
def djangos(url, site):
    """The schema that the migrations make one at a time. The database is empty again after it."""
    migrate_as_released(site, "0001_initial")
    migrate(site)
    made = schema_of(url)
    migrate(site, "zero")
    assert (len(made) > 50, schema_of(url)) == (True, [])
    return made


def test_every_way_makes_the_same_tables(url, site, djangos):
    migrate(site)
    assert schema_of(url) == djangos
    migrate(site, "zero")
    use(url)
    assert schema_of(url) == djangos
    migrate(site)
    assert schema_of(url) == djangos
    migrate(site, "zero")
    assert schema_of(url) == []


def test_workers_and_migrate_may_all_begin_at_once(url, site, djangos):
    together = threading.Barrier(9)
    with ThreadPoolExecutor(8) as threads:
        workers = [threads.submit(lambda: (together.wait(), use(url))) for _ in range(8)]
        together.wait()
        migrate(site)
        assert [list(worker.result()[1].records) for worker in workers] == [[]] * 8
    assert schema_of(url) == djangos


@pytest.mark.parametrize("kind", ["pgbouncer"])
def test_workers_begin_at_once_behind_pgbouncer_and_leave_no_state_there(url, make_registry):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use, [url] * 8))
    mail = Mail(make_registry(url))
    mail.park(*range(20))
    assert mail.control.replay(rate=None) == Replayed(delivered=20)
    state = """SELECT name FROM pg_prepared_statements UNION SELECT name FROM pg_settings
        WHERE name LIKE '%timeout' AND setting <> reset_val"""
    assert [execute(url, state) for _ in range(6)] == [[]] * 6  # It takes each in turn.


@pytest.mark.parametrize("kind", ["mariadb"])
@pytest.mark.parametrize("finisher", ["worker", "migrate"])
def test_an_attempt_that_stopped_half_way_is_finished(url, site, djangos, finisher):
    for done in (1, 7, 11):
        with closing(open_store(url)) as store:
            store._database.is_checked = True
            with store._open(Access.READ) as tables:
                schema.take_steps(tables, schema.missing_steps(tables)[:done])
        assert schema_of(url) not in ([], djangos)
        use(url) if finisher == "worker" else migrate(site)
        assert schema_of(url) == djangos
        migrate(site)
        migrate(site, "zero")


def test_migrate_adopts_the_rows_and_both_are_one_fleet(url, site, make_registry, capsys):
    service = make_registry(url, service="api", park_store=None, clock=None)
    parking = Mail(service)
    parking.park("ann")
    service.control.force_open("maps", reason="kept")
    migrate(site)
    call_command("migrate", "cb_django", database=site, check_unapplied=True, verbosity=0)

    shop = make_registry(OrmStore(site), service="shop", park_store=OrmStore(site), clock=None)
    assert "kept" in str(rejection(shop.get("maps")))
    fail(service.get("tax", reset_timeout="1h"), 5)
    seen = eventually(lambda: (tax := shop.control.status("tax")) and tax.workers)
    assert [worker.service for worker in seen] == ["api"]
    replaying = Mail(shop)
    replaying.park("bob")
    assert parking.queue() == ["ann", "bob"]
    assert replaying.control.replay() == Replayed(delivered=2)
    shop.close()
    assert parked_elsewhere(Operator.of(service)) == parked_elsewhere(Operator.of(shop)) == []


def test_with_breakers_in_another_store_both_still_park_in_one_place(
    url, site, make_registry, tmp_path
):
    migrate(site)
    file = tmp_path / "breakers.db"

    class EarlierRelease(OrmStore):
        identity = OrmStore.former_identity

    connections.settings[site]["HOST"] = "127.0.0.1"
    places = {
        "old": EarlierRelease(site),
        "api": url,
        "shop": OrmStore(site),
        "far": f"sqlite:///{file}2",
    }
    for service, place in places.items():
        breakers = make_registry(SQLiteStore(file), service=service, park_store=place)
        Mail(breakers).park(service)
        breakers.close()
    shop = make_registry(SQLiteStore(file), park_store=OrmStore(site))
    assert [each.service for each in parked_elsewhere(Operator.of(shop))] == ["far"]


def test_a_site_with_the_url_for_its_store_has_left_no_calls_there(
    url, site, make_registry, capsys
):
    migrate(site)
    breakers = make_registry(url, park_store=OrmStore(site))
    Mail(breakers).park("ann")
    cli.main(["doctor", "--json"], breakers)
    (finding,) = json.loads(capsys.readouterr().out)
    assert "no replayer" in finding["problem"]
    assert Parking.of(breakers._worker()).locations.own.key == (
        Parking.of(make_registry(url)._worker()).locations.own.key
    )


def test_a_service_may_upgrade_before_the_site(url, site, djangos, make_registry):
    migrate_as_released(site, "0005_inject_faults")
    mail = Mail(make_registry(url))
    mail.park("ann")
    migrate(site)
    assert (schema_of(url), mail.queue()) == (djangos, ["ann"])


def test_tables_that_an_early_site_has_yet_to_make_are_left_to_it(url, site, make_registry):
    migrate_as_released(site, "0001_initial")
    mail = Mail(make_registry(url))
    with pytest.raises(ParkError, match=r"Upgrade breakerboard in that project.*migrate"):
        mail.park("ann")
    assert mail.control.status("mail").mode == "forced_open"
    migrate(site)
    assert isinstance(mail.send("bob"), Parked)


def test_tables_that_are_dropped_are_made_again(request, url, kind, make_registry):
    mail = Mail(make_registry(url))
    mail.park("ann")
    empty_url(request, kind)
    mail.park("bob")
    assert mail.queue() == ["bob"]


MIGRATING_APP = """
import os, flask, flask_migrate, flask_sqlalchemy, cb_flask

app = flask.Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = app.config["CIRCUIT_BREAKERS_STORE"] = os.environ["URL"]
db = flask_sqlalchemy.SQLAlchemy(app)
db.Table("orders", db.Column("id", db.Integer))
flask_migrate.Migrate(app, db)
cb_flask.CircuitBreakers(app)
"""


def test_flask_migrate_does_not_drop_the_tables(request, tmp_path):
    url = empty_url(request, "postgresql").replace("://", "+psycopg://")
    (tmp_path / "app.py").write_text(MIGRATING_APP)
    for words in ("breakers list", "db init", "db migrate"):
        python("-m", "flask", *words.split(), cwd=tmp_path, URL=url)
    execute(url.replace("+psycopg", ""), "DROP TABLE alembic_version")
    [migration] = tmp_path.glob("migrations/versions/*.py")
    assert "orders" in migration.read_text() and "cb_django" not in migration.read_text()
