"""Fill each store with a released version, and keep what it wrote as a sample.

    git archive COMMIT | tar -x -C FOLDER
    python -m tests.compat.make_sample FOLDER 3-what-it-adds

For a new kind of data, add a `@part` here and a `@check` of the same name in test_stored_data.py.
Never make a released sample again, and never change what an existing part stores.
"""

import json
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import django
import pytest
import redis
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from tests.compat.clocks import MADE_AT, set_clocks

SAMPLES = Path(__file__).parent / "samples"
PARTS = {}
ENCLOSED = {  # A parked call's keyword arguments.
    "day": date(2025, 2, 28),
    "at": datetime(2025, 6, 1, 12, 30, 15, 250, UTC),
    "local": datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    "opens": datetime(2025, 6, 1, 9, 15, tzinfo=UTC).time(),
    "within": timedelta(days=2, microseconds=5),
    "total": Decimal("19.90"),
    "order": UUID("12345678-1234-5678-1234-567812345678"),
    "pdf": b"%PDF\x00\xff",
    "lines": [("Zoë\n🔥", 2, 0.5, None, True), {"tags": {"new"}}, frozenset({7}), float("inf")],
    "odd_keys": {1: "a number", "$": "the tag"},
}


def part(needs=None):
    """Register a filler. A version gets it if its `control` has the method that it `needs`."""

    def register(fill):
        PARTS[fill.__name__] = (needs, fill)
        return fill

    return register


def call(breaker, good=0, bad=0):
    for _ in range(good):
        breaker.call(str)
    for _ in range(bad):
        with suppress(ConnectionError), breaker:
            raise ConnectionError("no route")


@part()
def declared(breakers):
    search = breakers.get("search", window="1h", failure_rate="25%", failure_statuses="429, 5xx")
    call(search, good=7, bad=2)
    breakers.get("Café/Menü", failure_threshold=None, shared=False)


@part()
def modes(breakers):
    control = breakers.control
    control.force_open("payments", actor="ann", reason='Zoë\'s "drill" \\ 100% 🔥')
    control.force_close("mail", duration="2h", actor="bob", reason="flaky checks")
    control.shadow("maps", actor="bob")


@part()
def tuning(breakers):
    breakers.get("stock", minimum_calls=5, reset_timeout=10)
    breakers.control.tune("stock", reset_timeout="45s", failure_rate="off", actor="ann")


@part()
def circuit(breakers):
    from tests.support.calls import eventually

    call(breakers.get("ledger", failure_threshold=3, reset_timeout="1h", jitter=0), bad=3)
    eventually(lambda: any(entry.fleet for entry in breakers.control.history("ledger")))


@part()
def journal(breakers):
    breakers.control.add("legacy", window="5m", actor="ann", reason="ahead of the deploy")
    breakers.control.reset("legacy", actor="bob")
    breakers.control.remove("legacy", actor="cy", reason="retired")


@part(needs="shed")  # No method of `control` came with the guards, but one release brought both.
def guards(breakers):
    breakers.get("quotes", timeout=2, retries=3, max_concurrent=4, bulkhead="host")
    breakers.control.tune("quotes", timeout="500ms", objective="99.9%", actor="ann")


@part(needs="shed")
def rules(breakers):
    terms = {"breakers": "feeds/*", "services": "shop", "priorities": "low", "slower_than": "2s"}
    breakers.control.shed("40%", **terms, actor="ann", reason="sale")
    ended = breakers.control.shed("100%", breakers="ended", actor="bob")
    breakers.control.unshed(ended.id, actor="bob")


@part(needs="report")
def history(breakers):
    rates = breakers.get("rates", failure_threshold=None)
    call(rates, good=6, bad=1)
    breakers.control.force_open("rates", actor="ann")
    time.sleep(0.1)
    breakers.control.release("rates", actor="ann")
    breakers.control.report()  # It folds those calls into pages. The next stay a worker's delta.
    call(rates, good=2, bad=1)


@part(needs="parked")
def parked(breakers):
    from cb_core import park

    control = breakers.control

    @breakers.protect("outbox", fallback=park(name="shop.send", max_attempts=2))
    def send(to, **enclosed):
        if to != "good":
            raise ConnectionError(f"no route to {to}")

    @breakers.protect("outbox", fallback=park(name="shop.bill"))
    def bill(order): ...

    control.force_open("outbox", actor="ann", reason="moving")
    send("waiting", **ENCLOSED)
    flagged = bill(7)
    first, dead, second, failed = (send(to) for to in ("good", "dead", "good", "failed"))
    control.release("outbox", actor="ann")

    @breakers.protect("outbox", fallback=park(name="shop.bill"))
    def bill(customer): ...

    # A failure counts toward the limit only after another call's success.
    for calls in ([flagged, first, dead], [second, dead], [failed]):
        control.replay(ids=[call.id for call in calls], rate="off", actor="bob")


@part(needs="components")
def components(breakers):
    from cb_core import STOP
    from tests.support.calls import eventually

    broker = breakers.supervise("broker", start=object, on={})
    channel = breakers.supervise("channel", start=object, on={ConnectionError: STOP}, parent=broker)
    breakers.supervise("printer", start=object, on={})
    breakers.control.restart("broker", actor="bob")
    breakers.control.stop("printer", actor="ann", reason="out of paper")
    with suppress(ConnectionError), channel.use():
        raise ConnectionError("no route")
    eventually(lambda: breakers.control.components("channel")[0].state == "stopped")


def fill(store, clock):
    """Return the names of the parts that this version has."""
    from cb_core import Registry

    breakers = Registry(store, service="shop", host="web-1", clock=clock, max_store_wait=30)
    held = [n for n, (needs, _) in PARTS.items() if not needs or hasattr(breakers.control, needs)]
    with closing(breakers):
        for name in held:
            PARTS[name][1](breakers)
    return held


def make_sqlite(sample, scratch, clock):
    held = fill(f"sqlite:///{scratch}/store.db", clock)
    with closing(sqlite3.connect(scratch / "store.db")) as db:
        (sample / "sqlite.sql").write_text("\n".join(db.iterdump()) + "\n", encoding="utf-8")
    return held


def make_orm(sample, clock):
    from cb_django.store import OrmStore

    call_command("migrate", verbosity=0)
    fill(OrmStore("default"), clock)
    loader = MigrationLoader(connection)
    (last,) = loader.graph.leaf_nodes("cb_django")
    models = loader.project_state(last).apps.get_app_config("cb_django").get_models()
    rows = {
        m.__name__: list(m.objects.order_by("pk").values()) for m in models if not m._meta.proxy
    }
    write(sample / "orm.json", {"migration": last[1], "rows": rows}, depth=3)


def make_redis(sample, clock):
    from tests.support.servers import redis_server

    with redis_server() as server, redis.from_url(server.url, decode_responses=True) as client:
        fill(server.url, clock)
        readers = {
            "hash": client.hgetall,
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        keys = {
            key: {"type": kind, "ttl": client.ttl(key), "value": readers[kind](key)}
            for key in sorted(client.keys())
            for kind in [client.type(key)]
        }
    write(sample / "redis.json", keys, depth=1)


def write(path, data, depth):
    """Write JSON whose values at `depth` have a line each."""
    path.write_text(_lines(data, depth) + "\n")


def _lines(data, depth):
    if depth and data and isinstance(data, dict):
        pairs = (f"{json.dumps(key)}: {_lines(value, depth - 1)}" for key, value in data.items())
        return "{\n" + ",\n".join(pairs) + "\n}"
    if depth and data and isinstance(data, list):
        return "[\n" + ",\n".join(_lines(value, depth - 1) for value in data) + "\n]"
    return json.dumps(data)


def main(checkout, name):
    checkout, sample = Path(checkout).resolve(), SAMPLES / name
    sys.path.insert(0, str(checkout))
    import cb_core  # Nothing above may import it, or it would be this checkout's.

    if not Path(cb_core.__file__).is_relative_to(checkout):
        sys.exit(f"cb_core came from {cb_core.__file__}, not from {checkout}.")
    sample.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{scratch}/orm.db"}
        settings.configure(INSTALLED_APPS=["cb_django"], DATABASES={"default": database})
        django.setup()
        clock = set_clocks(patch, MADE_AT)
        write(sample / "parts.json", make_sqlite(sample, Path(scratch), clock), depth=0)
        make_orm(sample, clock)
        make_redis(sample, clock)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
