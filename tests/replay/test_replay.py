import asyncio
import json
import sys
from contextlib import suppress

import pytest

from cb_core import ConfigError, ParkError, Replayed, StoreError, park
from cb_core.control_room import cli
from cb_core.features.parking import Parking
from cb_core.features.parking.records import Notes, revised
from cb_core.stores import MemoryStore
from cb_core.testing import override
from tests.support.calls import Down, fail, state
from tests.support.mail import Mail, Resource
from tests.support.stores import FaultyStore


def test_calls_go_oldest_first_across_breakers_at_the_rate(mail, breakers, clock):
    texts = Mail(breakers, name="texts")
    texts.sent = mail.sent
    for number in range(250):
        (texts if number % 3 else mail).park(number)
    assert breakers.control.replay(rate="10/s") == Replayed(delivered=250)
    assert mail.sent == list(range(250))
    assert clock.monotonic() == pytest.approx(24.9)
    assert breakers.control.parked() == breakers.control.backlog() == []


def test_a_replay_can_be_limited(mail, breakers):
    receipts = mail.park(*range(10))
    control = breakers.control
    assert control.replay("other").delivered == 0
    assert control.replay(limit=2) == Replayed(delivered=2, left=8)
    assert control.replay(ids=f" {receipts[9].id.upper()} ").delivered == 1
    assert control.replay(rate=1, duration="2.5s").delivered == 3
    assert mail.sent == [0, 1, 9, 2, 3, 4]
    with pytest.raises(ConfigError, match="Invalid rate=0"):
        control.replay(rate=0)


def test_an_open_circuit_is_left_alone_and_then_the_replay_is_its_probe(mail, breakers, clock):
    fail(breakers.get("mail"), 5)
    mail.send("ann"), mail.send("bob")
    refused = breakers.control.replay().refused
    assert (mail.keys, list(refused)) == ([], ["mail"])
    assert breakers.control.status("mail").rejections == 2

    clock.advance(5)
    mail.is_down = True
    result = breakers.control.replay()
    assert (result.failed, result.left, mail.queue()) == (1, 2, ["bob", "ann"])
    assert [call.attempts for call in breakers.control.parked()] == [0, 1]

    clock.advance(10)
    mail.is_down = False
    breakers.control.replay()
    assert (mail.sent, state(breakers.get("mail"))) == (["bob", "ann"], "closed")


def test_fallbacks_are_off(breakers):
    mail = Mail(breakers, {Exception: park, Down: lambda *_: "swallowed"})
    mail.park("ann")
    mail.is_down = True
    assert breakers.control.replay() == Replayed(failed=1, left=1)


def test_a_result_that_is_a_failure_is_no_delivery(breakers):
    Mail(breakers, is_failure=lambda result: result == "sent").park("ann")
    assert breakers.control.replay() == Replayed(failed=1, left=1)


def test_a_long_outage_kills_nothing(breakers, clock):
    mail = Mail(breakers, park(max_attempts=2))
    mail.send("before")
    mail.park("ann", "bob")
    mail.is_down = True
    for _ in range(100):
        clock.advance("2m")
        breakers.control.replay()
    assert [call.attempts > 40 for call in breakers.control.parked(state="waiting")] == [True] * 2
    errors = [text for _, text in breakers.control.parked()[0].errors]
    assert (len(errors), errors[0][:16], errors[-1]) == (
        10,
        "CircuitOpenError",
        "Down",
    )


def test_one_bad_call_blocks_nothing_and_dies_while_others_succeed(breakers, clock, caplog):
    mail = Mail(breakers, park(max_attempts=3))
    mail.bad = {"bad"}
    mail.park("bad")
    deaths = []
    for _ in range(3):
        clock.advance(1)
        mail.send("live")
        deaths.append(breakers.control.replay().dead)
    assert (deaths, mail.queue("dead")) == ([0, 0, 1], ["bad"])
    assert "is dead after 3 attempts. Last error: Down" in caplog.text
    assert breakers.control.replay() == Replayed()

    mail.bad = set()
    assert breakers.control.requeue("mail") == 1
    assert breakers.control.replay().delivered == 1


def test_a_success_counts_from_another_worker_and_from_an_ended_replayer(
    make_registry, tmp_path, clock
):
    url = f"sqlite:///{tmp_path}/b.db"

    def process(**stores):
        mail = Mail(make_registry(**stores), park(max_attempts=1))
        mail.bad = {"bad"}
        return mail

    process(park_store=url).park("bad", "good")
    assert process(park_store=url).control.replay() == Replayed(delivered=1, failed=1, left=1)
    assert process(park_store=url).control.replay().dead == 1

    web, replayer = process(store=url), process(store=url)
    web.control.requeue("mail")
    assert replayer.control.replay().dead == 0
    clock.advance(2)
    web.send("live")
    web.control.statuses()  # It publishes.
    assert replayer.control.replay().dead == 1


def test_a_claim_keeps_others_off_until_its_lease_ends(make_registry, clock):
    store, seen = MemoryStore(clock), []
    one, other = make_registry(park_store=store), make_registry(park_store=store)
    theirs = Mail(other, park(name="send"))

    @one.protect("mail", fallback=park(name="send"))
    def slow(to):
        for seconds in (59, 2):
            clock.advance(seconds)
            seen.append(other.control.replay().delivered)
        raise Down

    theirs.park("ann")
    one.control.replay()
    assert (seen, theirs.sent, theirs.queue()) == ([0, 1], ["ann"], [])


def test_an_interrupted_replay_gives_its_claim_back(breakers):
    errors = [KeyboardInterrupt]

    @breakers.protect("mail", fallback=park)
    def send():
        if errors:
            raise errors.pop()

    breakers.control.force_open("mail")
    send()
    breakers.control.release("mail")
    pytest.raises(KeyboardInterrupt, breakers.control.replay)
    assert breakers.control.replay().delivered == 1


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_a_call_that_ends_the_replay_goes_to_the_back(breakers, error):
    @breakers.protect("mail", fallback=park)
    async def send(to):
        if to == "bad":
            raise error

    with override(breakers, "mail", "open"):
        asyncio.run(send("bad")), asyncio.run(send("good"))
    for _ in range(2):
        with suppress(SystemExit):
            breakers.control.replay()
    assert [(call.args, call.attempts) for call in breakers.control.parked()] == [(("bad",), 2)]


def test_a_call_whose_replayer_died_is_tried_last(mail, breakers):
    first, _ = mail.park("suspect", "bob")
    store = Parking.of(breakers._worker()).queue.store
    store.replace([revised(store.get(first.id), Notes(is_claimed=True), "waiting")])
    assert breakers.control.replay() == Replayed(delivered=2)
    assert mail.sent == ["bob", "suspect"]


def test_a_slow_rate_does_not_outlast_the_duration(mail, breakers, clock):
    mail.park("ann", "bob")
    assert breakers.control.replay(rate=0.01, duration=1).delivered == 1
    assert clock.monotonic() == pytest.approx(1)


def test_calls_keep_their_order_while_their_component_is_away(mail, breakers):
    resource, written = Resource(breakers, on={}), []

    @breakers.protect("mail", fallback=park)
    def write(number):
        written.append((resource.get(), number)[1])

    breakers.control.stop("db")
    for number in range(30):
        write(number)
    mail.park("needs no component")
    result = breakers.control.replay()
    assert (result.delivered, result.failed, list(result.refused)) == (1, 0, ["mail"])
    breakers.control.restart("db")
    breakers.control.replay()
    assert written == list(range(30))


def test_a_call_never_goes_to_a_namesake_that_is_bound_to_something_else(breakers):
    def sender(client, region="eu"):
        @breakers.protect("mail", fallback=park)
        def send(to, region=region):
            client.append(to)

        return send

    first, second = sender([]), sender([])
    pytest.raises(ConfigError, sender, [], "us")
    breakers.control.force_open("mail")
    with pytest.raises(ParkError, match="A later function has its name"):
        first("ann")
    assert second("bob").name == "mail"


@pytest.mark.parametrize(
    ("successor", "problem"),
    [
        (None, "has no function send"),
        (lambda to, cc, subject: None, "new signature (missing a required argument: 'subject')"),
        (lambda cc, to: None, "would give its arguments to other parameters: cc, to"),
    ],
)
def test_a_call_whose_function_is_gone_or_changed_is_kept_and_flagged(
    make_registry, clock, successor, problem
):
    store = MemoryStore(clock)
    old, new = make_registry(store), make_registry(store)
    options = {"fallback": park(name="send")}
    send = old.protect("mail", **options)(lambda to, cc: None)
    if successor:
        new.protect("mail", **options)(successor)
    old.control.force_open("mail")
    send("ann", "bob")
    old.control.release("mail")

    assert new.control.replay() == Replayed(flagged=1, left=1)
    assert new.control.replay() == Replayed(left=1)
    (call,) = new.control.parked(state="flagged")
    assert problem in call.problem
    assert old.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize(
    "change",
    [
        {"function": "antigravity.fly"},
        {"args": [{"$": ["antigravity.fly", []]}]},
        {"args": [{"$": ["date", 5]}]},
        {"args": [{"$": ["Decimal", 2.1]}]},
        {"args": [{"$": ["tuple", "ab"]}]},
        {"positional": False},
        {"kwargs": []},
        {"format": 2},
    ],
    ids=str,
)
def test_stored_data_that_is_foreign_or_damaged_imports_nothing(mail, breakers, change):
    first, _ = mail.park("ann", "bob")
    store = Parking.of(breakers._worker()).queue.store
    row = store.get(first.id)
    store.delete([row.id])
    store.add(row._replace(call=json.dumps(json.loads(row.call) | change), notes="{"))
    assert breakers.control.replay() == Replayed(delivered=1, flagged=1, left=1)
    assert breakers.control.parked()[0].problem
    assert "antigravity" not in sys.modules


def test_every_action_is_audited(mail, breakers, events):
    control = breakers.control
    _, second, _ = mail.park("ann", "bob", "cy")
    assert control.discard(ids=[second.id], actor="dee", reason="a duplicate") == 1
    control.replay(limit=1, actor="eve")
    assert control.discard("m*", state=" ALL ", actor="fay") == 1
    control.replay(actor="nobody, since nothing was parked")
    entries = control.history("mail", operators_only=True)[:3]
    assert sorted((e.actor, e.action, e.reason, e.details) for e in entries) == [
        ("dee", "discard", "a duplicate", {"calls": 1, "ids": [second.id]}),
        ("eve", "replay", "", {"calls": 1}),
        ("fay", "discard", "", {"calls": 1}),
    ]
    assert (events[-1].action, mail.sent) == ("discard", ["ann"])


def test_a_wrong_choice_changes_nothing(mail, breakers):
    control, (receipt,) = breakers.control, mail.park("ann")
    for mistake, message in [
        (lambda: control.discard("mail"), "Say which calls"),
        (lambda: control.discard(ids=[receipt.id, "0" * 32]), "is not parked"),
        (lambda: control.discard("texts", ids=receipt.id), "under that name"),
        (lambda: control.discard(ids="12ab"), "32 hexadecimal digits"),
        (lambda: control.discard(state="old"), "expected waiting, flagged, dead or all"),
        (lambda: control.requeue(ids=receipt.id), "is waiting, not dead or flagged"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()
    assert control.discard(ids=[]) == 0
    assert mail.queue() == ["ann"]


def test_without_the_breakers_store_calls_are_replayed_but_not_discarded(make_registry):
    store = FaultyStore()
    mail = Mail(make_registry(store, park_store="memory://"))
    mail.park("ann")
    store.read_error = OSError("it is down")
    pytest.raises(StoreError, mail.control.discard, state="all")
    assert mail.control.replay().delivered == 1


def test_the_commands(mail, breakers, clock, capsys):
    def run(*words, status=0):
        assert cli.main(words, breakers) == status
        return "".join(capsys.readouterr())

    first, second, _ = mail.park("ann", "bob", "cy", password="hunter2", note="[red]hi")
    clock.advance(90)
    listed = run("parked")
    assert listed.splitlines()[1].split() == ["mail", "3", "0", "0", "90", "s"]
    assert first.id in listed
    assert "ann" not in listed + run("parked", "--json") + run("parked", "--id", first.id)
    shown = run("parked", "--id", first.id, "--arguments")
    assert ("to='ann'" in shown, "[red]hi" in shown, "hunter2" in shown) == (True, True, False)
    assert json.loads(run("parked", "--json", "--arguments"))[0]["args"] == ["ann"]
    assert json.loads(run("parked", "--backlog", "--json"))[0]["waiting"] == 3

    assert "Did you mean 'mail'?" in run("replay", "mial", status=1)
    assert "Name a breaker" in run("discard", "--state=all", status=1)
    assert run("discard", "--id", second.id) == "Discarded 1 parked call.\n"
    assert run("requeue", "mail") == "Requeued 0 parked calls.\n"
    assert "Delivered 2 parked calls; 0 left." in run("replay", " MAIL ")
    assert "1 parked call, " + second.id in run("history")


@pytest.mark.parametrize("differs_by", ["service", "framework"])
def test_a_replayer_leaves_another_programs_calls_alone(
    make_registry, tmp_path, monkeypatch, differs_by
):
    store = f"sqlite:///{tmp_path}/breakers.db"
    with monkeypatch.context() as patch:
        if differs_by == "framework":
            patch.setattr("cb_core.features.parking.arguments.surroundings", {})
        mail = Mail(make_registry(store, service="api" if differs_by == "service" else "default"))
        mail.park("ann")
    assert make_registry(store).control.replay().flagged == 0
    assert mail.queue("waiting") == ["ann"]
    assert mail.control.replay().delivered == 1
