"""Parked calls and components, on every store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from django.db import connections, transaction

from cb_core import RESTART, ComponentUnavailableError, ConfigError, ParkError, Replayed
from cb_core.control_room import cli
from cb_core.stores.parking import QueueStats, Row
from cb_django.store import OrmStore
from tests.support import servers
from tests.support.mail import Mail, Resource
from tests.support.pages import HOSTILE
from tests.support.slow import slow_params


def row(number, name="pay", state="waiting", **fields):
    return Row(
        f"{number:032x}", name, state, f"{number:030x}", 1e9 - number, 1, "{}", "x" * 70_000
    )._replace(**fields)


def test_rows_are_kept_in_queues_and_in_order(connect):
    store = connect().parking()
    assert (store.stats(), store.count("pay"), store.get("0" * 32)) == ([], 0, None)
    rows = [
        row(11),
        row(9),
        row(10),
        row(4, state="dead"),
        row(5, "p\xe1y"),
        row(6, "pay " + HOSTILE),
    ]
    for each in rows:
        store.add(each)
    other = connect().parking()
    assert other.rows("pay", "waiting", "", 2) == [row(9), row(10)]
    assert other.rows("pay", "waiting", row(10).place, 2) == [row(11)]
    assert (other.count("pay"), other.get(rows[-1].id)) == (4, rows[-1])
    assert sorted(other.stats())[:2] == [
        QueueStats("pay", "dead", 1, 1e9 - 4, row(4).place),
        QueueStats("pay", "waiting", 3, 1e9 - 11, row(11).place),
    ]
    assert len(other.stats()) == 4
    assert other.now() > 1e9


def test_a_row_is_replaced_by_its_next_version_only(connect):
    store = connect().parking()
    store.add(row(1))
    store.add(row(2))
    moved = row(1, state="dead", place="f" * 30, notes="new\nnotes", version=2)
    assert store.replace([moved._replace(call=""), row(2, version=3), row(3, version=2)]) == 1
    assert store.replace([moved]) == 0
    assert store.rows("pay", "dead", "", 5) == [moved]
    assert store.rows("pay", "waiting", "", 5) == [row(2)]
    assert store.delete([row(1).id, row(2).id, row(3).id]) == 2
    assert store.stats() == []


def test_a_line_is_in_the_order_of_arrival_whatever_the_clocks_say(connect):
    store, key, now = connect().parking(), "a" * 32, 2 * 10**15
    assert store.line(key, 5) == []
    for number, turn in enumerate([now, now - 5, now + 5], 1):
        store.add(row(number, order_key=key, turn=turn))
    store.add(row(4, order_key="b" * 32, turn=1))
    first, second, third = store.line(key, 5)
    assert [each.id for each in (first, second, third)] == [row(n).id for n in (1, 2, 3)]
    store.replace([first._replace(order_key="", version=2)])
    assert store.line(key, 1) == [second]
    store.replace([first := first._replace(version=3)])
    store.delete([second.id])
    assert store.line(key, 5) == [first, third]


def test_racing_replayers_deliver_each_call_once(connect, make_registry):
    first, *replayers = (Mail(make_registry(park_store=connect())) for _ in range(4))
    first.park(*range(120))

    def replay(mail):
        try:
            return mail.control.replay().delivered
        finally:
            connections.close_all()

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(replay, replayers)) == 120
    assert sorted(to for mail in replayers for to in mail.sent) == list(range(120))


def test_parking_joins_the_callers_transaction(alias, make_registry):
    mail = Mail(make_registry(park_store=OrmStore(alias)))
    with transaction.atomic(alias):
        mail.park("kept")
        with pytest.raises(ZeroDivisionError), transaction.atomic(alias):
            mail.park("rolled back")
            raise ZeroDivisionError
    assert mail.control.replay() == Replayed(delivered=1)
    assert mail.sent == ["kept"]


@pytest.mark.parametrize("alias", ["sqlite", *slow_params("postgresql")], indirect=True)
def test_a_missing_table_says_to_migrate_and_leaves_the_transaction_usable(alias, make_registry):
    mail = Mail(make_registry(park_store=OrmStore(alias)))
    with transaction.atomic(alias), connections[alias].cursor() as cursor:
        cursor.execute("DROP TABLE cb_django_parkedcall")
        with pytest.raises(ParkError, match=r"manage\.py migrate"):
            mail.park("ann")
        cursor.execute("SELECT 1")
        transaction.set_rollback(True, alias)


def test_an_order_reaches_every_workers_component(connect, make_registry, clock, capsys):
    workers = [make_registry(connect(), service=name) for name in ("shop", "jobs")]
    operator = make_registry(connect())
    roots = [Resource(worker, "db", on={OSError: RESTART}) for worker in workers]
    children = [
        Resource(w, "cursor", on={}, parent=r.component)
        for w, r in zip(workers, roots, strict=True)
    ]

    def seen():
        for worker in workers:
            worker.control.statuses()  # It publishes.
        return [(s.name, s.parent, s.state, len(s.workers)) for s in operator.control.components()]

    assert [child.get() for child in children] == ["cursor1"] * 2
    roots[1].fail(OSError("lost"))
    assert seen() == [("db", None, "restarting", 2), ("cursor", "db", "restarting", 2)]
    with pytest.raises(ConfigError, match="Did you mean 'cursor'"):
        operator.control.stop("curser")

    assert cli.main(["stop", "DB", "--reason", "maintenance"], operator) == 0
    clock.advance(1)
    for child in children:
        with pytest.raises(ComponentUnavailableError, match=r"stopped it \(maintenance\)"):
            child.get()
    assert [root.log for root in roots] == [["start db1", "stop db1"]] * 2
    assert seen()[0][2] == "stopped"

    operator.control.restart("db", actor="ann")
    clock.advance(1)
    assert [child.get() for child in children] == ["cursor2"] * 2
    assert [entry.action for entry in operator.control.history("db")] == ["restart", "stop"]
    assert (seen()[0][2], operator.control.statuses()) == ("running", [])
    capsys.readouterr()
    cli.main(["components"], operator)
    assert capsys.readouterr().out.splitlines()[1].split() == [
        "db",
        "-",
        "running",
        "2",
        "running",
        "2",
        "OSError",
    ]
    cli.main(["components", "cursor", "--json"], operator)
    assert {w["service"] for w in json.loads(capsys.readouterr().out)[0]["workers"]} == {
        "shop",
        "jobs",
    }


def test_a_stop_is_put_back_after_the_store_is_lost(make_registry, tmp_path, clock):
    path = tmp_path / "b.db"
    worker = make_registry(f"sqlite:///{path}")
    Resource(worker, on={})
    worker.control.stop("db")
    worker.close()
    path.unlink()
    worker.control.statuses()
    pytest.raises(
        ComponentUnavailableError, Resource(make_registry(f"sqlite:///{path}"), on={}).get
    )


@pytest.mark.slow
def test_a_full_redis_refuses_calls_and_can_still_be_drained(make_registry):
    with servers.redis_server() as server, redis.Redis.from_url(server.url) as client:
        mail = Mail(make_registry(park_store=server.url))
        mail.park("ann", "bob")
        client.config_set("maxmemory", 1)
        with pytest.raises(ParkError, match="maxmemory"):
            mail.park("cy")
        mail.control.release("mail")
        assert mail.control.replay() == Replayed(delivered=2)
