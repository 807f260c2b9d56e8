"""What a released version stored opens whole. make_sample.py says how to add a sample."""

import hashlib
import json
import logging
from contextlib import ExitStack, closing
from unittest import mock

import flask
import pytest
from django.core import mail

import cb_django.mail
from cb_core import ComponentUnavailableError, Policy, Replayed, idempotency_key, park
from cb_core.features.parking.control_room import parked_elsewhere
from cb_core.operator.context import Operator
from cb_flask import CircuitBreakers
from tests.compat.clocks import MADE_AT, set_clocks
from tests.compat.make_sample import ENCLOSED, PARTS, PERSONAL, RECEIVER, SAMPLES, Fleet, receiver
from tests.support.calls import eventually, fail, rejection, succeed
from tests.support.projects import ROOT

RELEASED_MIGRATIONS = {
    "0001_initial": "99c2c76adc4068978561520d5e7741c5699efb1211ee45fb1b3d78acba664455",
    "0002_page": "528f5f43383f4b46f1a08aece8802339aacebdd998b890d7509977726877037c",
    "0003_parkedcall": "323d910188bd1e60a2694afe65ee49cdfaeb3033cd0cd24c04e76a855584d63e",
    "0004_parkedcall_collation": "a601443c9056584c2a6abc0bb3a8ec7c9dad2d5d4fa6b9efa0c33f4da48a2aa5",
    "0005_inject_faults": "109436364d6ea91c1b311c0b100547dc3d9d2b4e47a7386dfe9def612cbf072a",
}
AGE = 700  # Of a sample when it is opened. Making it took a part of that.
DRILL = 'Zoë\'s "drill" \\ 100% 🔥'
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def is_from_then(moment):
    return MADE_AT <= moment.timestamp() < MADE_AT + AGE


def parts_of(sample):
    return json.loads((sample / "parts.json").read_text())


def story(breakers, name):
    return [(e.action, e.actor, e.reason) for e in reversed(breakers.control.history(name))]


@check
def declared(breakers, fleet):
    search, menu = map(breakers.control.status, ["search", "café/menü"])
    statuses = frozenset({429, *range(500, 600)})
    assert search.declared == Policy(window=3600, failure_rate=0.25, failure_statuses=statuses)
    assert menu.declared == Policy(failure_threshold=None, shared=False)
    assert (search.state, search.calls, search.failures) == ("closed", 9, 2)
    assert search.last_error == "ConnectionError: no route"
    assert [(worker.host, worker.service) for worker in search.workers] == [("web-1", "shop")]


@check
def modes(breakers, fleet):
    payments, mail, maps = map(breakers.control.status, ["payments", "mail", "maps"])
    assert [(s.mode, s.mode_actor, s.mode_reason) for s in (payments, mail, maps)] == [
        ("forced_open", "ann", DRILL),
        ("forced_closed", "bob", "flaky checks"),
        ("shadow", "bob", ""),
    ]
    assert is_from_then(payments.since)
    assert payments.mode_ends_in is None
    assert 3600 < mail.mode_ends_in < 7200
    assert DRILL in str(rejection(breakers.get("payments")))


@check
def tuning(breakers, fleet):
    stock = breakers.control.status("stock")
    assert stock.tuned == ("failure_rate", "reset_timeout")
    assert stock.declared == Policy(minimum_calls=5, reset_timeout=10)
    assert stock.policy == Policy(minimum_calls=5, reset_timeout=45, failure_rate=None)
    (entry,) = breakers.control.history("stock")
    assert entry.details == {"reset_timeout": 45, "failure_rate": None}


@check
def circuit(breakers, fleet):
    ledger = breakers.control.status("ledger")
    assert (ledger.state, ledger.mode) == ("open", "auto")
    assert "3 failures in a row" in ledger.reason
    assert is_from_then(ledger.since)
    assert [(e.action, e.fleet) for e in breakers.control.history("ledger")] == [("open", True)]
    assert ledger.last_error == "ConnectionError: no route"
    refused = rejection(breakers.get("ledger"))  # Only the fleet's record can tell this worker.
    assert refused.last_error.startswith("ConnectionError")
    assert 1800 < refused.retry_after < 3600


@check
def journal(breakers, fleet):
    assert story(breakers, "legacy") == [
        ("add", "ann", "ahead of the deploy"),
        ("reset", "bob", ""),
        ("remove", "cy", "retired"),
    ]
    assert all(is_from_then(entry.at) for entry in breakers.control.history("legacy"))
    assert breakers.control.status("legacy") is None


@check
def guards(breakers, fleet):
    quotes = breakers.control.status("quotes")
    same = {"retries": 3, "max_concurrent": 4, "bulkhead": "host"}
    assert quotes.declared == Policy(timeout=2, **same)
    assert quotes.policy == Policy(timeout=0.5, objective=0.999, **same)
    assert quotes.sources["retries"] == "code"
    assert breakers.control.tune("quotes", retries=1) == ["quotes"], "its code allows retries"


@check
def rules(breakers, fleet):
    (rule,) = breakers.control.rules()
    assert (rule.share, rule.breakers, rule.services) == (0.4, ("feeds/*",), ("shop",))
    assert (rule.priorities, rule.slower_than, rule.ends_in) == (("low",), 2, None)
    assert (rule.actor, rule.reason) == ("ann", "sale")
    assert story(breakers, "ended") == [("shed", "bob", ""), ("unshed", "bob", "")]
    assert breakers.control.reshed(rule.id, share="60%").share == 0.6
    breakers.control.unshed(rule.id)
    assert breakers.control.rules() == []


@check
def history(breakers, fleet):
    def counts():
        periods = ("1h", "2d", "30d")  # They read minutes, hours and days.
        return {(r.calls, r.failed) for p in periods for r in report("rates", period=p)}

    report = breakers.control.report
    assert counts() == {(10, 2)}
    assert 0 < report("rates")[0].minutes_forced_open < 1
    (group,) = breakers.control.failures("rates")
    assert (group.type, group.count) == ("ConnectionError", 2)
    assert (group.sample, group.place[-8:]) == ("ConnectionError: no route", " in call")
    assert is_from_then(group.first_seen) and is_from_then(group.last_seen)
    succeed(breakers.get("rates"))
    assert counts() == {(11, 2)}


@check
def parked(breakers, fleet):
    control, delivered = breakers.control, {}
    (backlog,) = control.backlog("outbox")
    assert (backlog.name, backlog.waiting, backlog.flagged, backlog.dead) == ("outbox", 2, 1, 1)
    waiting, flagged, dead, failed = calls = control.parked("outbox")
    assert [(call.function, call.args, call.state, call.attempts) for call in calls] == [
        ("shop.send", ("waiting",), "waiting", 0),
        ("shop.bill", (7,), "flagged", 0),
        ("shop.send", ("dead",), "dead", 2),
        ("shop.send", ("failed",), "waiting", 1),
    ]
    assert "new signature" in flagged.problem
    why, *errors = (text for _, text in dead.errors)
    assert why.startswith("CircuitOpenError: ") and "moving" in why
    assert errors == ["ConnectionError: no route to dead"] * 2
    assert all(is_from_then(call.parked_at) for call in calls)
    assert all(is_from_then(at) for call in calls for at, _ in call.errors)

    @breakers.protect("outbox", fallback=park(name="shop.send"))
    def send(to, **enclosed):
        delivered[idempotency_key()] = (to, enclosed)

    @breakers.protect("outbox", fallback=park(name="shop.bill"))
    def bill(order):
        delivered[idempotency_key()] = order

    assert control.replay("outbox", rate="off") == Replayed(delivered=3)
    assert control.requeue("outbox") == 1
    assert control.replay("outbox", rate="off") == Replayed(delivered=1)
    assert list(delivered) == [waiting.id, flagged.id, failed.id, dead.id]
    # Equality would overlook a lost zone, fold or trailing zero, and a set for a frozenset.
    assert repr(list(delivered.values())) == repr(
        [("waiting", ENCLOSED), 7, ("failed", {}), ("dead", {})]
    )
    assert control.parked("outbox") == []


@check
def components(breakers, fleet):
    (status,) = breakers.control.components("printer")
    assert (status.state, status.stopped_by, status.reason) == ("stopped", "ann", "out of paper")
    assert story(breakers, "printer") == [("stop", "ann", "out of paper")]
    printer = breakers.supervise("printer", start=lambda: "ready", on={})
    with pytest.raises(ComponentUnavailableError, match="out of paper"), printer.use():
        pass
    breakers.control.restart("printer")
    with printer.use() as instance:
        assert instance == "ready"


@check
def services(breakers, fleet):
    tax = breakers.control.status("tax")
    assert tax.declared == Policy(failure_threshold=4, timeout=2, window=7200, shadow=True)
    succeed(breakers.get("tax"))
    policy = breakers.get("tax").status().policy
    assert (policy.failure_threshold, policy.window) == (4, 7200), "a third service inherits both"


@check
def keys(breakers, fleet):
    north = breakers.control.status("tenants/north")
    assert (north.group, north.calls, north.declared) == ("tenants", 1, Policy(window=3600))
    assert breakers.control.status("tenants/south").mode == "forced_open"


@check
def incidents(breakers, fleet):
    control = breakers.control
    (ongoing,), (ended,) = control.incidents("crm"), control.incidents("geo")
    assert (ongoing.ended, ongoing.cause, ongoing.failed) == (None, "2 failures in a row", 2)
    assert (ended.outcome, ended.openings, ended.failed) == ("recovered", 1, 2)
    assert is_from_then(ongoing.started) and is_from_then(ended.ended)
    assert [(entry.action, entry.reason) for entry in ended.actions] == [("reset", "mended")]
    (group,) = control.failures("crm")
    assert ongoing.last_error == group.sample == f"ConnectionError: {PERSONAL}"


@check
def rehearsals(breakers, fleet):
    labels = breakers.control.status("labels")
    assert labels.injection == "ConnectionError in 100% of calls"
    assert 3600 < labels.injection_ends_in < 7200
    assert [incident.injected for incident in breakers.control.incidents("labels")] == [True]
    assert [row.injected for row in breakers.control.report("labels")] == [2]
    breakers.control.uninject("labels")
    assert breakers.control.status("labels").injection == ""


@check
def interrupted_replay(breakers, fleet):
    control, delivered = breakers.control, []
    (call,) = control.parked("receipts")
    assert (call.function, call.args, call.state) == ("shop.receipt", (7,), "waiting")
    assert [text for _, text in call.errors] == [f"ConnectionError: {PERSONAL}"]

    @breakers.protect("receipts", fallback=park(name="shop.receipt"))
    def send(order):
        delivered.append((idempotency_key(), order))

    eventually(lambda: control.replay(ids=[call.id], rate="off").delivered)
    assert delivered == [(call.id, 7)]


@check
def parked_mail(breakers, fleet):
    cb_django.mail._protected.cache_clear()
    with (
        fleet.django_mailer() as site,
        mock.patch.dict(site._declarations),  # Other tests list the project's breakers.
        mock.patch.dict(site._catalog.functions),
    ):
        cb_django.mail.declare_for_replays()
        assert site.control.replay("letters", rate="off") == Replayed(delivered=1)
    (sent,) = mail.outbox
    assert (sent.subject, sent.body) == ("Your order, Zoë", "Thanks.")
    assert sent.from_email == "shop@example.com"
    assert (sent.to, sent.bcc) == (["zoe@example.com"], ["log@example.com"])
    assert sent.extra_headers["X-Order"] == "7"
    assert sent.alternatives == [("<p>Thanks.</p>", "text/html")]
    assert sent.attachments == [("bill.pdf", ENCLOSED["pdf"], "application/pdf")]


@check
def park_locations(breakers, fleet):
    (location,) = parked_elsewhere(Operator.of(breakers))
    assert (location.service, location.store) == ("kiosk", "the memory store")


@check
def forms(breakers, fleet):
    breakers.control.release("reviews")
    assert "This form was already sent" in fleet.send_form(row="force_open:reviews")
    assert breakers.control.status("reviews").mode == "auto"


@check
def outbox(breakers, fleet):
    # The switch is too old to be queued afresh, so only the stored message can tell of it.
    with receiver(is_up=True) as messages, fleet.worker(notify=RECEIVER) as sender:
        sender.control.force_open("later")
        eventually(lambda: any("news" in text for text in messages))
    assert "Last error: ConnectionError" in "".join(messages)
    assert "no mailbox" not in "".join(messages)


@check
def adaptive(breakers, fleet):
    thumbs = breakers.control.status("thumbs")
    assert thumbs.policy.adaptive
    assert breakers.control.report("thumbs")[0].shed > 0


@pytest.fixture
def fleet_at(connect, monkeypatch, caplog):
    """Give a function that opens the sample at an age. No worker may complain of the store."""
    yield lambda age: Fleet(connect, set_clocks(monkeypatch, MADE_AT + age), "web-2")
    logged = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert [line for line in logged if not line.startswith("Breaker 'fresh' opened")] == []


@pytest.fixture
def start(fleet_at):
    with ExitStack() as stack:
        yield lambda fleet: stack.enter_context(fleet.worker(service="default"))


def test_everything_is_there_and_can_be_changed(sample, fleet_at, start):
    breakers = start(fleet := fleet_at(AGE))
    assert [s.name for s in breakers.control.statuses() if s.problem or s.stale] == []
    for part in parts_of(sample):
        CHECKS[part](breakers, fleet)

    control = breakers.control
    control.release("payments", actor="dee")
    control.reset("ledger")
    control.tune("stock", window="3m")
    control.shed("100%", breakers="feeds/new")
    fail(breakers.get("fresh", failure_threshold=1, reset_timeout="1h"))
    eventually(lambda: any(entry.fleet for entry in control.history("fresh")))
    breakers.close()

    later = start(fleet)
    succeed(later.get("payments"))
    succeed(later.get("ledger"))
    assert story(later, "payments") == [("force_open", "ann", DRILL), ("release", "dee", "")]
    assert later.control.status("stock").tuned == ("failure_rate", "reset_timeout", "window")
    assert [rule.share for rule in later.control.rules()] == [1]
    assert rejection(later.get("fresh")).last_error.startswith("Down")
    assert [group.count for group in later.control.failures("fresh")] == [1]


def test_what_operators_did_outlasts_ten_years_and_a_pruning(sample, fleet_at, start):
    first = start(fleet := fleet_at(3650 * 86400))
    succeed(first.get("search"))
    first.close()  # A worker prunes with its first report.
    breakers = start(fleet)
    assert breakers.control.history("ledger") == []
    assert breakers.control.status("mail").mode == "auto"
    assert breakers.control.status("payments").mode_reason == DRILL
    tuning(breakers, fleet)
    journal(breakers, fleet)
    if "components" in parts_of(sample):
        components(breakers, fleet)
    if "parked" in parts_of(sample):
        kept = {call.args: call.kwargs for call in breakers.control.parked("outbox")}
        assert kept == {("waiting",): ENCLOSED, (7,): {}, ("dead",): {}, ("failed",): {}}


@pytest.mark.parametrize("sample", ["release-20ccffb"], indirect=True)
def test_what_a_worker_last_said_of_its_components_is_listed(fleet_at, start):
    breakers = start(fleet_at(60))  # At AGE its page is expiring.
    broker, channel = breakers.control.components(["broker", "channel"])
    assert (broker.parent, channel.parent, channel.state) == (None, "broker", "idle")
    (worker,) = channel.workers
    assert (worker.service, worker.last_error) == ("shop", "ConnectionError: no route")
    assert is_from_then(worker.since)
    assert [worker.is_behind for worker in broker.workers] == [False], "it obeyed the restart"


@pytest.mark.parametrize("sample", ["release-047c0e4"], indirect=True)
def test_an_adaptive_limit_that_is_still_in_force_is_shown(fleet_at, start):
    thumbs = start(fleet_at(90)).control.status("thumbs")
    assert thumbs.admitted < 1
    assert thumbs.limit_reason.startswith("replies take 1.5 s")


@pytest.mark.parametrize("sample", ["release-047c0e4"], indirect=True)
def test_an_ended_incident_is_read_from_the_archive(fleet_at, start):
    first = start(fleet := fleet_at(10 * 86400))
    succeed(first.get("search"))
    first.close()  # It prunes the incident's record.
    (ended,) = start(fleet).control.incidents("geo")
    assert (ended.outcome, ended.cause, ended.failed) == ("recovered", "2 failures in a row", 2)


@pytest.mark.parametrize("sample", ["release-047c0e4"], indirect=True)
def test_old_error_texts_are_only_for_those_who_may_see_arguments(fleet_at, start):
    fleet, app = fleet_at(AGE), flask.Flask("shop")
    app.config.update({f"CIRCUIT_BREAKERS_{k}": v for k, v in fleet._settings().items()})
    app.secret_key = "for tests only"
    with closing(CircuitBreakers(app)) as breakers:
        app.register_blueprint(breakers.dashboard(lambda may: may in flask.request.args["may"]))
        for page in ("crm/change/", "crm/history/", "failures/", "incidents/"):
            shown = [
                "no mailbox" in app.test_client().get(f"/breakers/{page}?may={may}").text
                for may in ("view,arguments", "view,change")
            ]
            assert shown == [True, False], page
    assert rejection(start(fleet).get("crm")).last_error == "ConnectionError"


def test_every_part_is_in_a_sample_and_has_a_check():
    held = {part for path in SAMPLES.glob("*/parts.json") for part in json.loads(path.read_text())}
    assert held == PARTS.keys() == CHECKS.keys()


@pytest.mark.parametrize("name", RELEASED_MIGRATIONS)
def test_a_released_migration_is_never_edited(name):
    source = (ROOT / f"cb_django/migrations/{name}.py").read_text()
    found = hashlib.sha256(source.encode()).hexdigest()
    assert found == RELEASED_MIGRATIONS[name], "users have applied it; add a new one instead"
