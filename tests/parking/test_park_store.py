"""Calls are parked only where the program has chosen to keep them."""

import json
import os
import socket
import stat
from contextlib import closing

import pytest
import redis
from flask import Flask

from cb_core import ConfigError, Parked, ParkError, Registry, park
from cb_core.control_room import cli
from cb_flask import CircuitBreakers
from tests.support import servers
from tests.support.calls import eventually, succeed
from tests.support.mail import Mail

REDIS = "redis://:hunter2@127.0.0.1:1/0"


@pytest.fixture
def doctor(capsys):
    def doctor(breakers):
        cli.main(["doctor", "--json"], breakers)
        found = json.loads(capsys.readouterr().out)
        return [each["problem"] for each in found if each["check"] == "backlog"]

    return doctor


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def app_with(folder=None, **settings):
    app = Flask(__name__, instance_path=folder and str(folder))
    app.config.update({f"CIRCUIT_BREAKERS_{key}": value for key, value in settings.items()})
    return app


@pytest.mark.parametrize("fallback", [park, park(max_attempts=2), {OSError: park}])
@pytest.mark.parametrize("store", ["memory://", "sqlite:///:memory:", REDIS])
def test_an_inherited_store_that_can_lose_calls_is_refused_at_decoration(store, fallback):
    with pytest.raises(ConfigError, match='park_store="sqlite:////') as caught:
        Mail(Registry(store), fallback)
    assert "hunter2" not in str(caught.value)


def test_a_store_that_was_chosen_is_accepted_without_io(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It connected."))
    file = f"sqlite:///{tmp_path}/b.db"
    for store, park_store in [(file, None), (REDIS, file), (REDIS, REDIS), ("memory://",) * 2]:
        assert len(Mail(Registry(store, park_store=park_store)).control._catalog.functions) == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("settings", [{}, {"STORE": "memory://"}, {"STORE": REDIS}])
def test_flask_refuses_whichever_comes_first(tmp_path, settings):
    line = r'app\.config\["CIRCUIT_BREAKERS_PARK_STORE"\] = "sqlite:////'
    breakers = CircuitBreakers(app := app_with(tmp_path, **settings))
    with pytest.raises(ConfigError, match=line):
        Mail(breakers)

    Mail(breakers := CircuitBreakers())
    app = app_with(tmp_path, **settings)
    with pytest.raises(ConfigError, match=line):
        breakers.init_app(app)


@pytest.mark.parametrize("key", ["STORE", "PARK_STORE"])
def test_flask_parks_in_a_file_that_was_named(tmp_path, key):
    app = app_with(tmp_path, **{key: f"sqlite:///{tmp_path}/named.db"})
    with closing(CircuitBreakers(app)) as breakers:
        assert isinstance(Mail(breakers).park("ann")[0], Parked)


def test_the_tests_of_a_flask_project_need_no_park_store():
    with closing(CircuitBreakers(app := app_with())) as breakers, app.app_context():
        assert isinstance(Mail(breakers).park("ann")[0], Parked)


def test_calls_in_flasks_own_file_still_open_and_are_replayed(tmp_path, make_registry, doctor):
    file = f"sqlite:///{tmp_path}/breakers.db"
    Mail(make_registry(file)).park("ann")
    apps = [app_with(tmp_path, PARK_STORE=url) for url in ("", f"sqlite:///{tmp_path}/new", file)]
    with closing(CircuitBreakers(apps[0])) as unchanged:
        assert [call.args for call in unchanged.control.parked()] == [("ann",)]
        with pytest.raises(ConfigError, match=f"set it to {file}"):
            Mail(unchanged)
    with closing(CircuitBreakers(apps[1])) as moved:
        Mail(moved)
        (found,) = doctor(moved)
        assert found.startswith(f"1 parked call was left in the SQLite store {tmp_path}/breakers")
    with closing(CircuitBreakers(apps[2])) as kept:
        mail = Mail(kept)
        assert (kept.control.replay().delivered, mail.sent, doctor(kept)) == (1, ["ann"], [])


def test_a_new_file_is_private_also_behind_a_link(tmp_path, make_registry, usual_umask):
    (tmp_path / "link.db").symlink_to(tmp_path / "b.db")
    make_registry(f"sqlite:///{tmp_path}/link.db").control.force_open("a")
    assert stat.S_IMODE((tmp_path / "b.db").stat().st_mode) == 0o600


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o640), (0o664, 0o660), (0o666, 0o666)])
def test_an_existing_file_is_closed_to_users_who_cannot_be_its_workers(
    tmp_path, make_registry, doctor, before, after
):
    (file := tmp_path / "b.db").touch()
    file.chmod(before)
    mail = Mail(breakers := make_registry(f"sqlite:///{file}"))
    mail.park("ann")
    assert stat.S_IMODE(file.stat().st_mode) == after
    mail.control.replay()
    assert ["Every user" in each for each in doctor(breakers)] == [True] * (after == 0o666)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_redis_that_evicts_takes_no_call_but_gives_up_those_it_has(
    make_registry, doctor, caplog, program
):
    with (
        servers.redis_server("--appendonly", "yes", name=program) as server,
        redis.Redis.from_url(server.url) as admin,
    ):
        admin.config_set("maxmemory-policy", "volatile-lru")
        with closing(make_registry(server.url, park_store=server.url)) as breakers:
            Mail(breakers).park("ann")

        admin.config_set("maxmemory-policy", "allkeys-lru")
        with closing(make_registry(server.url, park_store=server.url)) as breakers:
            mail = Mail(breakers)
            succeed(breakers.get("healthy"))
            eventually(lambda: "allkeys-lru" in caplog.text)
            with pytest.raises(ParkError, match=r"allkeys-lru.*noeviction") as caught:
                mail.park("bob")
            assert caught.value.id is None
            breakers.control.release("mail")
            assert (breakers.control.replay().delivered, mail.sent) == (1, ["ann"])
            (found,) = doctor(breakers)
            assert "allkeys-lru" in found

            admin.config_set("maxmemory-policy", "noeviction")
            assert doctor(breakers) == []


@pytest.mark.slow
def test_doctor_says_how_a_chosen_redis_can_lose_calls(make_registry, doctor):
    with servers.redis_server() as server, redis.Redis.from_url(server.url) as admin:
        admin.set(":1:a key of Django's cache", 1)
        with closing(make_registry(park_store=server.url)) as breakers:
            mail = Mail(breakers)
            crash, flush = doctor(breakers)
            assert "appendonly yes" in crash and "cache.clear()" in flush

            admin.flushdb()
            admin.execute_command("ACL", "SETUSER", "default", "-info")
            (found,) = doctor(breakers)
            assert "+info" in found
            assert isinstance(mail.park("ann")[0], Parked)
