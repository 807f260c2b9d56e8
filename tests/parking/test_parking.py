import asyncio
import enum
import functools
import json
import math
from collections import OrderedDict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_core import (
    CallTimeoutError,
    CircuitOpenError,
    ConfigError,
    Parked,
    ParkError,
    RejectedError,
    idempotency_key,
    park,
)
from cb_core.features.parking import arguments
from tests.support.calls import Blocked, Down, boom, eventually
from tests.support.mail import Mail
from tests.support.projects import python


def test_a_refused_call_is_stored_and_a_failed_one_is_not(mail, breakers):
    assert mail.send("ann") == "sent"
    mail.is_down = True
    for _ in range(5):
        with pytest.raises(Down):
            mail.send("bob")
    receipt = mail.send("cy", subject="hello")
    (call,) = breakers.control.parked()
    assert receipt == Parked(call.id, "mail")
    assert (call.args, call.kwargs, call.state) == (("cy",), {"subject": "hello"}, "waiting")
    assert "CircuitOpenError" in call.errors[0][1]
    assert "hello" not in repr(call)
    assert breakers.control.status("mail").fallbacks == 1


def test_the_call_in_hand_is_parked_under_the_id_that_it_had(breakers):
    mail = Mail(breakers, {Exception: park})
    mail.is_down = True
    receipt = mail.send("ann")
    breakers.control.replay()
    mail.is_down = False
    breakers.control.replay()
    assert (mail.keys, mail.sent) == ([receipt.id] * 3, ["ann"])
    mail.send("bob")
    assert mail.keys[-1] != receipt.id
    with pytest.raises(ConfigError, match="only inside a function that is protected with park"):
        idempotency_key()


def test_arguments_are_stored_as_they_were_before_the_attempt(breakers):
    @breakers.protect("mail", fallback={Down: park})
    def send(message):
        boom(message.pop("to"))

    send({"to": "ann"})
    assert breakers.control.parked()[0].args == ({"to": "ann"},)


def test_an_ignored_error_is_not_parked(breakers):
    mail = Mail(breakers, {Exception: park}, ignore=Down)
    mail.is_down = True
    with pytest.raises(Down):
        mail.send("ann")
    assert mail.queue() == []


def test_a_call_that_timed_out_is_parked_with_its_id(breakers):
    blocked, keys = Blocked(), []

    @breakers.protect("mail", timeout=0.01, fallback={CallTimeoutError: park})
    def send():
        keys.append(idempotency_key())
        blocked()

    receipt = send()
    blocked.gate.set()
    breakers.control.tune("mail", timeout=60)
    assert eventually(lambda: breakers.control.replay().delivered) == 1
    assert set(keys) == {receipt.id}


@pytest.mark.parametrize(("fallback", "is_parked"), [(park, False), ({Exception: park}, True)])
def test_another_breakers_rejection_is_parked_only_by_a_dict(breakers, fallback, is_parked):
    @breakers.protect("mail", fallback=fallback)
    def send():
        breakers.get("smtp").call(str)

    breakers.control.force_open("smtp")
    if is_parked:
        assert isinstance(send(), Parked)
    else:
        pytest.raises(CircuitOpenError, send)


def test_a_coroutine_is_parked_and_replayed(breakers):
    sent = []

    @breakers.protect("mail", fallback=park)
    async def send(to):
        sent.append((to, idempotency_key(), asyncio.get_running_loop()))

    async def replay_on_the_loop():
        breakers.control.replay()

    breakers.control.force_open("mail")
    receipts = [asyncio.run(send(to)) for to in "ab"]
    breakers.control.release("mail")
    with pytest.raises(ConfigError, match="to_thread"):
        asyncio.run(replay_on_the_loop())
    assert breakers.control.replay().delivered == 2
    assert sent == [("a", receipts[0].id, sent[0][2]), ("b", receipts[1].id, sent[0][2])]


BERLIN = ZoneInfo("Europe/Berlin")
VALUES = [
    *(date(2030, 1, 31), time(9, 30, tzinfo=UTC), timedelta(-1, 5, 7), datetime.max),  # noqa: DTZ901
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
    datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=5.5))),
    *(Decimal("19.90"), uuid4(), b"\x00\xff", math.inf, -0.0, 10**30, True, None),
    *((1, [2]), {1: "a", (2, 3): "b"}, {"$": ["date", "2030-01-31"]}, {3}, frozenset({b""})),
    "\x00 \ud800 \N{TEACUP WITHOUT HANDLE}",
]


def test_values_come_back_as_themselves(mail, breakers):
    mail.park(*VALUES)
    breakers.control.replay()
    assert list(map(repr, mail.sent)) == list(map(repr, VALUES))


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.just("$")),
    *(st.decimals(allow_nan=False), st.uuids(), st.dates(), st.times(), st.timedeltas()),
    st.datetimes(timezones=st.sampled_from([None, UTC, BERLIN])),
)


@given(st.recursive(SCALARS, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(SCALARS, s)))
def test_any_nesting_of_them_survives_strict_json(value):
    stored = json.dumps(arguments.encode(value), allow_nan=False)
    assert repr(arguments.decode(json.loads(stored))) == repr(value)


def test_a_rendered_template_is_stored_as_text(mail):
    from django.utils.safestring import mark_safe

    mail.park(mark_safe("<p>Hello</p>"))
    assert mail.queue() == ["<p>Hello</p>"]


def holding_itself():
    items = []
    items.append(items)
    return items


def holding_each_level_twice():
    items = ["x"]
    for _ in range(45):
        items = [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "type object cannot be stored"),
        ([{"a": OrderedDict()}], "type OrderedDict cannot be stored"),
        (enum.StrEnum("Colour", "red").red, "type Colour cannot be stored"),
        (holding_itself(), "holds itself"),
        ("x" * 300_000, "max_bytes is 262,144"),
        ("\n" * 200_000, "max_bytes is 262,144"),
    ],
    ids=range(6),
)
def test_what_cannot_be_stored_raises_with_the_rejection_chained(mail, value, cause):
    with pytest.raises(ParkError, match=cause) as caught:
        mail.park(value)
    assert isinstance(caught.value.__cause__, CircuitOpenError)
    assert mail.queue() == []


def test_a_value_that_is_vast_only_as_json_is_refused_at_the_limit(mail):
    assert mail.send(holding_each_level_twice()) == "sent"
    with pytest.raises(ParkError, match="max_bytes is 262,144"):
        mail.park(holding_each_level_twice())


def test_a_receipt_has_no_truth_value(mail):
    (receipt,) = mail.park("ann")
    with pytest.raises(TypeError, match=r"isinstance\(result, Parked\)"):
        bool(receipt)


def test_a_healthy_call_that_could_not_be_parked_works_and_warns_once(mail, caplog):
    assert [mail.send(object()), mail.send(object())] == ["sent", "sent"]
    assert caplog.text.count("could not be parked. In its arguments, a value of type object") == 1


def test_arguments_that_do_not_fit_get_no_receipt(mail, breakers):
    breakers.control.force_open("mail")
    with pytest.raises(ParkError, match="do not fit it: missing a required argument"):
        mail.send()


def test_a_decorator_below_may_supply_arguments(breakers):
    def with_client(fn):
        return functools.wraps(fn)(lambda to: fn("client", to))

    sent = []

    @breakers.protect("mail", fallback=park)
    @with_client
    def send(client, to):
        sent.append((client, to))

    breakers.control.force_open("mail")
    send("ann")
    breakers.control.release("mail")
    breakers.control.replay()
    assert sent == [("client", "ann")]


@pytest.mark.parametrize("most", [3, 450])
def test_a_full_backlog_raises_until_there_is_room(breakers, most):
    mail = Mail(breakers, {Exception: park(max_backlog=f" {most} ")})
    first, *_ = mail.park(*range(most))
    mail.is_down = True
    with pytest.raises(ParkError, match=f"max_backlog is {most}") as caught:
        mail.send("one more")
    assert isinstance(caught.value.__cause__, Down)
    breakers.control.discard(ids=first.id)
    assert isinstance(mail.send("one more"), Parked)


def test_an_unreachable_store_raises(make_registry, tmp_path):
    mail = Mail(make_registry(park_store=f"sqlite:///{tmp_path}/no/such.db"))
    with pytest.raises(ParkError, match=r"Cannot use the SQLite store .*unable to open") as caught:
        mail.park("ann")
    assert isinstance(caught.value.__cause__, RejectedError)


def test_only_a_memory_store_warns_that_it_is_not_durable(make_registry, tmp_path, caplog):
    Mail(make_registry(park_store=f"sqlite:///{tmp_path}/parked.db")).park("ann")
    assert "not durable" not in caplog.text
    Mail(make_registry()).park("ann", "bob")
    assert caplog.text.count("not durable") == 1


def test_park_is_refused_where_a_replay_could_not_work(breakers):
    protect = breakers.protect("mail", fallback=park)

    def method(self): ...

    def generator():
        yield

    def sender_for(host):
        @protect
        def send():
            return host

    sender_for("a")
    sender_for("a")
    for mistake, message in [
        (lambda: sender_for("b"), "could not tell them apart"),
        (lambda: protect(method), "its object cannot be stored"),
        (lambda: protect(generator), "cannot apply to a generator"),
        (lambda: protect(lambda: None), r"park\(name="),
        (lambda: breakers.get("mail", fallback=park), "goes on protect"),
        (lambda: breakers.adapter(fallback={Exception: park}), "goes on protect"),
        (lambda: park(Down()), "cannot be called from another fallback"),
        (lambda: park(max_atempts=3), "did you mean max_attempts"),
        (lambda: park(lease="soon"), "Invalid lease=soon"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()


def test_what_a_script_parks_is_replayed_by_importing_it(tmp_path):
    (tmp_path / "mailer.py").write_text(
        """
from cb_core import Registry, park
breakers = Registry("sqlite:///breakers.db", max_store_wait=30)

@breakers.protect("mail", fallback=park)
def send(to):
    print("to", to)

if __name__ == "__main__":
    breakers.control.force_open("mail")
    send("ann")
    breakers.control.release("mail")
"""
    )
    python("mailer.py", cwd=tmp_path)
    command = [
        "-c",
        "import sys, cb_core.control_room.cli; sys.exit(cb_core.control_room.cli.main())",
        "replay",
    ]
    refused = python(*command, "--store=sqlite:///breakers.db", cwd=tmp_path, status=2)
    assert "give --app" in refused.stderr
    done = python(*command, "--app", "mailer", cwd=tmp_path)
    assert done.stdout == "to ann\nDelivered 1 parked call; 0 left.\n"


def test_a_program_that_parks_nothing_loads_only_the_fallback_and_its_list(tmp_path):
    source = (
        "import sys, cb_core; breakers = cb_core.Registry(); breakers.protect(abs)(1); "
        "breakers.close(); print([name for name in sys.modules if 'features.parking.' in name])"
    )
    assert python("-c", source, cwd=tmp_path).stdout == "['cb_core.features.parking.functions']\n"
