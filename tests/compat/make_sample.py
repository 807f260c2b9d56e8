"""Fill each store with a released version, and keep what it wrote as a sample.

    git archive COMMIT | tar -x -C FOLDER
    python -m tests.compat.make_sample FOLDER release-COMMIT

For a new kind of data, add a `@part` here and a `@check` of the same name in test_stored_data.py.
Never make a released sample again, and never change what an existing part stores.
"""

import inspect
import json
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import django
import flask
import pytest
import redis
from django.conf import settings
from django.core import mail
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test import override_settings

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
PERSONAL = "no mailbox buyer@example.com"  # An exception's text that not every viewer may see.
RECEIVER = "sample://team"


class Fleet:
    """Starts workers on one store, for plain Python, Django or Flask."""

    def __init__(self, connect, clock, host):
        self._connect, self._clock, self._host = connect, clock, host

    def worker(self, **options):
        from cb_core import Registry

        if "park_store" in inspect.signature(Registry).parameters:
            options["park_store"] = self._connect()
        given = {"service": "shop", "host": self._host, "max_store_wait": 30, **options}
        return closing(Registry(self._connect(), clock=self._clock, **given))

    def _settings(self):
        from cb_core.stores import open_store

        store = open_store(self._connect(), self._clock)
        worker = {"SERVICE": "shop", "HOST": self._host, "MAX_STORE_WAIT": 30}
        return {"STORE": store, "PARK_STORE": store, **worker}

    @contextmanager
    def django_mailer(self):
        from cb_django import breakers

        given = self._settings()
        wraps = "django.core.mail.backends.locmem.EmailBackend"
        given["MAIL"] = {"wraps": wraps, "breaker": "letters", "park": True}
        given["TEST_STORE"] = given["STORE"]
        backend = "cb_django.mail.ProtectedEmailBackend"
        mailer = {"MAILERS": {"default": {"BACKEND": backend}}}
        mailer = mailer if django.VERSION >= (6, 1) else {"EMAIL_BACKEND": backend, "MAILERS": {}}
        with override_settings(CIRCUIT_BREAKERS=given, **mailer), closing(breakers):
            yield breakers

    def send_form(self, **fields):
        """Send the same form of the overview each time."""
        from cb_flask import CircuitBreakers

        app = flask.Flask("shop")
        app.config.update({f"CIRCUIT_BREAKERS_{k}": v for k, v in self._settings().items()})
        app.secret_key = "for the sample"
        with closing(CircuitBreakers(app)) as breakers:
            app.register_blueprint(breakers.dashboard(lambda permission: "ann"))
            client = app.test_client()
            with client.session_transaction() as session:
                session["breakerboard_csrf"] = "token"
            form = {"breakerboard_csrf": "token", "submission": "first", **fields}
            return client.post("/breakers/", data=form, follow_redirects=True).text


@contextmanager
def receiver(*, is_up):
    """Stand in for Apprise's service at RECEIVER, and give the messages that are sent to it."""
    messages = []

    class Service:
        def notify(self, title, body, **rest):
            messages.append(f"{title}\n{body}")
            return is_up

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "cb_core.features.incidents.receivers.Receiver._service", lambda self: Service()
        )
        yield messages


def part(needs=None):
    """Register a filler. A version gets it if its `control` has the method that it `needs`."""

    def register(fill):
        PARTS[fill.__name__] = (needs, fill)
        return fill

    return register


def call(breaker, good=0, bad=0, text="no route"):
    for _ in range(good):
        breaker.call(str)
    for _ in range(bad):
        with suppress(ConnectionError), breaker:
            raise ConnectionError(text)


@part()
def declared(breakers, fleet):
    search = breakers.get("search", window="1h", failure_rate="25%", failure_statuses="429, 5xx")
    call(search, good=7, bad=2)
    breakers.get("Café/Menü", failure_threshold=None, shared=False)


@part()
def modes(breakers, fleet):
    control = breakers.control
    control.force_open("payments", actor="ann", reason='Zoë\'s "drill" \\ 100% 🔥')
    control.force_close("mail", duration="2h", actor="bob", reason="flaky checks")
    control.shadow("maps", actor="bob")


@part()
def tuning(breakers, fleet):
    breakers.get("stock", minimum_calls=5, reset_timeout=10)
    breakers.control.tune("stock", reset_timeout="45s", failure_rate="off", actor="ann")


@part()
def circuit(breakers, fleet):
    from tests.support.calls import eventually

    call(breakers.get("ledger", failure_threshold=3, reset_timeout="1h", jitter=0), bad=3)
    eventually(lambda: any(entry.fleet for entry in breakers.control.history("ledger")))


@part()
def journal(breakers, fleet):
    breakers.control.add("legacy", window="5m", actor="ann", reason="ahead of the deploy")
    breakers.control.reset("legacy", actor="bob")
    breakers.control.remove("legacy", actor="cy", reason="retired")


@part(needs="shed")  # No method of `control` came with the guards, but one release brought both.
def guards(breakers, fleet):
    breakers.get("quotes", timeout=2, retries=3, max_concurrent=4, bulkhead="host")
    breakers.control.tune("quotes", timeout="500ms", objective="99.9%", actor="ann")


@part(needs="shed")
def rules(breakers, fleet):
    terms = {"breakers": "feeds/*", "services": "shop", "priorities": "low", "slower_than": "2s"}
    breakers.control.shed("40%", **terms, actor="ann", reason="sale")
    ended = breakers.control.shed("100%", breakers="ended", actor="bob")
    breakers.control.unshed(ended.id, actor="bob")


@part(needs="report")
def history(breakers, fleet):
    rates = breakers.get("rates", failure_threshold=None)
    call(rates, good=6, bad=1)
    breakers.control.force_open("rates", actor="ann")
    time.sleep(0.1)
    breakers.control.release("rates", actor="ann")
    breakers.control.report()  # It folds those calls into pages. The next stay a worker's delta.
    call(rates, good=2, bad=1)


@part(needs="parked")
def parked(breakers, fleet):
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
def components(breakers, fleet):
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


# The parts from here on came in one release, with `control.incidents`.


@part(needs="incidents")
def services(breakers, fleet):
    with fleet.worker(service="web") as web, fleet.worker(service="jobs") as jobs:
        call(web.get("tax", failure_threshold=4, timeout=2), good=1)
        web.close()
        call(jobs.get("tax", window="2h", shadow=True), good=1)


@part(needs="incidents")
def keys(breakers, fleet):
    @breakers.protect("tenants", key=lambda tenant: tenant, window="1h")
    def visit(tenant): ...

    visit("north")
    breakers.control.force_open("tenants/south", actor="ann")


@part(needs="incidents")
def incidents(breakers, fleet):
    from tests.support.calls import eventually

    control = breakers.control
    for name in ("crm", "geo"):
        breaker = breakers.get(name, failure_threshold=2, reset_timeout="1h", jitter=0)
        call(breaker, bad=2, text=PERSONAL if name == "crm" else "no route")
        eventually(lambda name=name: control.incidents(name))
    control.reset("geo", actor="bob", reason="mended")
    breakers.get("geo").call(int)
    eventually(lambda: control.incidents("geo")[0].ended, seconds=90)


@part(needs="incidents")
def rehearsals(breakers, fleet):
    from tests.support.calls import eventually

    with fleet.worker(allow_injection=True) as staging:
        labels = staging.get("labels", failure_threshold=2, reset_timeout="1h", jitter=0)
        control = staging.control
        control.inject("labels", error="ConnectionError", duration="2h", actor="ann")
        call(labels, bad=2)
        eventually(lambda: control.incidents("labels"))


@part(needs="incidents")
def interrupted_replay(breakers, fleet):
    from cb_core import park

    has_begun = threading.Event()

    @breakers.protect("receipts", fallback={Exception: park(name="shop.receipt")})
    def send(order):
        if threading.current_thread() is threading.main_thread():
            raise ConnectionError(PERSONAL)
        has_begun.set()
        threading.Event().wait()  # As a replayer that is killed, it never gives up its lease.

    ids = [send(7).id]
    threading.Thread(target=breakers.control.replay, kwargs={"ids": ids}, daemon=True).start()
    assert has_begun.wait(30)


@part(needs="incidents")
def parked_mail(breakers, fleet):
    message = mail.EmailMultiAlternatives(
        "Your order, Zoë", "Thanks.", "shop@example.com", ["zoe@example.com"], ["log@example.com"]
    )
    message.extra_headers["X-Order"] = "7"
    message.attach_alternative("<p>Thanks.</p>", "text/html")
    message.attach("bill.pdf", ENCLOSED["pdf"], "application/pdf")
    with fleet.django_mailer() as site:
        site.control.force_open("letters", actor="ann")
        message.send()
        site.control.release("letters", actor="ann")


@part(needs="incidents")
def park_locations(breakers, fleet):
    from cb_core import Registry, park

    store = breakers._worker().store
    with closing(Registry(store, service="kiosk", host="web-1", park_store="memory://")) as kiosk:
        kiosk.control.force_open("tickets", actor="ann")
        kiosk.protect("tickets", fallback=park(name="kiosk.print"))(call)(7)
        time.sleep(1)


@part(needs="incidents")
def forms(breakers, fleet):
    breakers.control.add("reviews")
    fleet.send_form(row="force_open:reviews")
    assert breakers.control.status("reviews").mode == "forced_open"


@part(needs="incidents")
def outbox(breakers, fleet):
    from tests.support.calls import eventually

    with receiver(is_up=False) as messages, fleet.worker(notify=RECEIVER) as sender:
        sender.control.force_open("news", actor="ann")
        eventually(lambda: messages)


@part(needs="incidents")
def adaptive(breakers, fleet):
    from cb_core import RejectedError

    thumbs, running = breakers.get("thumbs", adaptive=True), []
    for gap in [0] * 400 + [0.05] * 600:  # Between replies. The second is too long, so calls queue.
        with suppress(RejectedError):
            its_turn = running[-1][0] + gap if running else 0
            running.append((max(time.monotonic() + 0.05, its_turn), thumbs.acquire()))
        time.sleep(0.02)
        while running and running[0][0] <= time.monotonic():
            running.pop(0)[1].success()
    for _, permit in running:
        permit.ignore()
    assert breakers.control.status("thumbs").admitted < 1


def fill(connect):
    """Return the names of the parts that this version has."""
    with ExitStack() as stack:
        clock = set_clocks(stack.enter_context(pytest.MonkeyPatch.context()), MADE_AT)
        fleet = Fleet(connect, clock, "web-1")
        breakers = stack.enter_context(fleet.worker())
        control = breakers.control
        held = [name for name, (needs, _) in PARTS.items() if not needs or hasattr(control, needs)]
        for name in held:
            PARTS[name][1](breakers, fleet)
    return held


def make_sqlite(sample, scratch):
    held = fill(lambda: f"sqlite:///{scratch}/store.db")
    with closing(sqlite3.connect(scratch / "store.db")) as db:
        dump = "\n".join(db.iterdump()).replace(str(scratch), "/srv/shop")
    (sample / "sqlite.sql").write_text(dump + "\n", encoding="utf-8")
    return held


def make_orm(sample):
    from cb_django.store import OrmStore

    call_command("migrate", verbosity=0)
    fill(lambda: OrmStore("default"))
    loader = MigrationLoader(connection)
    (last,) = loader.graph.leaf_nodes("cb_django")
    models = loader.project_state(last).apps.get_app_config("cb_django").get_models()
    rows = {
        m.__name__: list(m.objects.order_by("pk").values()) for m in models if not m._meta.proxy
    }
    write(sample / "orm.json", {"migration": last[1], "rows": rows}, depth=3)


def make_redis(sample):
    from tests.support.servers import redis_server

    with redis_server() as server, redis.from_url(server.url, decode_responses=True) as client:
        fill(lambda: server.url)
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
    with tempfile.TemporaryDirectory() as scratch:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{scratch}/orm.db"}
        settings.configure(INSTALLED_APPS=["cb_django"], DATABASES={"default": database})
        django.setup()
        write(sample / "parts.json", make_sqlite(sample, Path(scratch)), depth=0)
        make_orm(sample)
        make_redis(sample)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
