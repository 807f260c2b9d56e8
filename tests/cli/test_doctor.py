import json

import pytest

from cb_core.control_room import cli
from cb_core.incoming.routes import Routes
from tests.support.calls import succeed
from tests.support.mail import Mail
from tests.support.stores import FaultyStore


@pytest.fixture
def store(clock):
    return FaultyStore(clock)


@pytest.fixture
def breakers(make_registry, store):
    return make_registry(store)


@pytest.fixture
def examine(capsys):
    def examine(breakers):
        status = cli.main(["doctor", "--json"], breakers)
        findings = json.loads(capsys.readouterr().out)
        assert status == bool(findings)
        return [f"{each['check']} {each['name']}: {each['problem']}" for each in findings]

    return examine


def test_a_sound_set_up_passes(make_registry, tmp_path, capsys):
    settings = {"pay": {"window": 30}, "hooks/*": {"shadow": True}}
    breakers = make_registry(f"sqlite:///{tmp_path}/b.db", breakers=settings)
    breakers.get("pay")
    Mail(breakers).park("ann", "bob")
    breakers.control.replay(limit=1)
    succeed(breakers.get("hooks/a"))
    breakers.control.force_open("pay")
    assert cli.main(["doctor"], breakers) == 0
    assert capsys.readouterr().out.startswith("No problems found.\nWhat it cannot see:\n")


def test_it_names_the_installed_clients_that_no_pattern_covers(breakers, capsys):
    def notes(outgoing):
        with breakers.instrument(outgoing):
            assert cli.main(["doctor", "--json"], breakers) == 0
        printed = capsys.readouterr()
        assert json.loads(printed.out) == []
        return printed.err

    said = notes({"postgresql://*": {}})
    assert (
        'No pattern covers redis, valkey. If you use it, add "redis://*"' in said and '"*"' in said
    )
    assert "psycopg" not in said and "grpc" in said and "@breakers.protect" in said
    said = notes({"redis://*": "off", "*": {}})
    assert "psycopg" in said and "redis" not in said and "requests" not in said
    succeed(breakers.get("redis://cache:6379"))
    said = notes({"redis://cache": {}, "postgresql://localhost": {}})
    assert 'matched "postgresql://localhost"' in said and 'matched "redis' not in said


def test_in_a_container_it_says_that_a_file_is_not_shared(
    make_registry, breakers, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("DYNO", "web.1")
    cli.main(["doctor"], make_registry(f"sqlite:///{tmp_path}/b.db"))
    assert "a switch reaches only this one" in capsys.readouterr().out
    cli.main(["doctor"], breakers)
    assert "container" not in capsys.readouterr().out


def test_without_the_settings_it_says_what_it_left_out(make_registry, tmp_path, capsys):
    make_registry(url := f"sqlite:///{tmp_path}/own.db").control.add("pay")
    assert cli.main(["--store", url, "doctor"]) == 0
    assert "Settings and alerts were not checked" in capsys.readouterr().out


def test_a_store_that_is_not_shared(make_registry, capsys):
    breakers = make_registry()
    Mail(breakers)
    assert cli.main(["doctor"], breakers) == 1
    printed = capsys.readouterr()
    assert "No other process sees" in printed.out and "kept in memory" in printed.out
    assert printed.err == "Error: Found 2 problems.\n"


def test_a_slow_store(breakers, store, clock, examine, monkeypatch):
    assert examine(breakers) == []
    select = store.select
    monkeypatch.setattr(store, "select", lambda *args: clock.advance(20) or select(*args))
    (found,) = examine(breakers)
    assert "takes 20 s" in found


@pytest.mark.parametrize("broken", ["read_error", "history_error"])
def test_a_store_that_does_not_answer(breakers, store, examine, broken):
    setattr(store, broken, OSError("refused"))
    (found,) = examine(breakers)
    assert found.startswith("store : Cannot use") and "refused" in found


def test_names_in_settings_that_nothing_calls(make_registry, store, examine):
    settings = {name: {} for name in ("paymnets", "elsewhere", "shards/*", "hooks/*")}
    other, breakers = make_registry(store), make_registry(store, breakers=settings)
    for name in ("payments", "elsewhere", "shards/1"):
        succeed(other.get(name))
    other.close()
    with breakers.instrument({"api.strpie.invalid": "stripe", "pay.invalid": "payments"}):
        found = examine(breakers)
    names = [each.partition(":")[0] for each in found]
    assert names == ["unused paymnets", "unused hooks/*", "unused stripe"]
    assert "Did you mean 'payments'?" in found[0]


def test_a_route_that_no_request_has_matched(make_registry, store, examine):
    breakers = make_registry(store)
    Routes(breakers, {"/pay/*": "payments", "/serach": "search", "/health": None})
    assert examine(breakers) == []  # No request has had the chance.
    succeed(breakers.get("payments"))
    (found,) = examine(breakers)
    assert found.startswith("unused search: It is in ROUTES") and "'/serach'" in found


def test_calls_that_cannot_be_followed_also_after_the_window(
    make_registry, breakers, store, clock, examine
):
    other = make_registry(store)
    other.get("lazy").call(lambda: (each for each in "ab"))
    other.close()
    for _ in range(2):
        (found,) = examine(breakers)
        assert found.startswith("breaker lazy:") and "cannot see" in found
        clock.advance(120)


def test_services_that_disagree_until_the_field_is_tuned(
    make_registry, breakers, store, clock, examine
):
    for service, threshold in (("shop", 3), ("jobs", 50)):
        worker = make_registry(store, service=service)
        succeed(worker.get("pay", failure_threshold=threshold))
        worker.close()
    for _ in range(2):
        (found,) = examine(breakers)
        assert "failure_threshold is 50 in jobs and 3 in shop" in found
        clock.advance("1h")
    breakers.control.tune("pay", failure_threshold=5)
    assert examine(breakers) == []


def test_switches_and_rules_that_were_forgotten(breakers, clock, examine):
    control = breakers.control
    control.force_close("a", actor="ops")
    control.force_open("b", duration="7d")
    control.tune("c", shadow=True)
    rule = control.shed("10%")
    control.shed("10%", duration="7d")
    assert examine(breakers) == []
    clock.advance("3d")
    switch, shedding = examine(breakers)
    assert switch.startswith("switch a: Forced closed by ops for 3 days")
    assert shedding.startswith(f"switch {rule.id}: This rule has shed 10%")


def test_a_backlog_that_nothing_replays(make_registry, tmp_path, clock, examine):
    breakers = make_registry(
        park_store=(url := f"sqlite:///{tmp_path}/b.db"), store=FaultyStore(clock)
    )
    Mail(breakers).park("ann", "bob", "cy")
    breakers.control.force_open("mail", duration="30m")
    (found,) = examine(breakers)
    assert "It has parked calls (3 waiting" in found and "no replayer" in found
    assert breakers.control.replay().delivered == 0
    assert examine(breakers) == []
    clock.advance("40m")
    assert len(examine(breakers)) == 1
    breakers.control.replay(limit=1)
    assert examine(breakers) == []

    renamed = make_registry(FaultyStore(clock), park_store=url)
    assert renamed.control.replay().flagged == 2
    (found,) = examine(renamed)
    assert "2 parked calls cannot be delivered" in found
