"""What counts as a delivery, and which function gets a parked call."""

import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
import requests
import trio

from cb_core import ConfigError, Replayed, idempotency_key, park
from cb_core.stores import MemoryStore
from cb_core.testing import override
from tests.support.calls import Down, boom, fail, state
from tests.support.mail import Mail
from tests.support.projects import python


def response(status, body=b"{}"):
    made = requests.Response()
    made.status_code, made._content = status, body
    return made


def park_one(breakers, function, **options):
    send = breakers.protect("mail", fallback=park(name="send"), **options)(function)
    with override(breakers, "mail", "open"):
        return send()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_result_that_is_failure_cannot_classify_is_no_delivery(breakers, is_async):
    bodies = ['{"error": null}', "<html>502 Bad Gateway</html>"]

    async def send_async():
        return bodies.pop()

    send = breakers.protect(
        "mail", fallback=park(name="send"), is_failure=lambda body: json.loads(body)["error"]
    )(send_async if is_async else lambda: bodies.pop())
    with override(breakers, "mail", "open"):
        asyncio.run(send()) if is_async else send()

    assert breakers.control.replay() == Replayed(failed=1, left=1)
    assert "is_failure raised" in breakers.control.parked()[0].errors[-1][1]
    assert breakers.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize(
    ("result", "why", "options"),
    [
        (response(502), "status 502", {}),
        (response(408), "status 408", {}),
        (response(409), "status 409", {"failure_statuses": [409]}),
        (SimpleNamespace(status=500, headers={}), "status 500", {}),
        ((part for part in "abc"), "generator", {}),
        ((part for part in "abc"), "generator", {"is_failure": lambda _: False}),
    ],
)
def test_an_error_response_or_work_not_begun_is_no_delivery(breakers, result, why, options):
    park_one(breakers, lambda: result, **options)
    assert breakers.control.replay() == Replayed(failed=1, left=1)
    assert why in breakers.control.parked()[0].errors[-1][1]


@pytest.mark.parametrize(
    "result", [None, response(201), {"status": 500, "headers": {}}, SimpleNamespace(status=500)]
)
def test_any_other_result_is_a_delivery(breakers, result):
    park_one(breakers, lambda: result)
    assert breakers.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize("status", [402, 502])
def test_a_response_that_is_failure_accepts_is_a_delivery(breakers, status):
    park_one(breakers, lambda: response(status), is_failure=lambda _: False)
    assert breakers.control.replay() == Replayed(delivered=1)


def test_a_429_is_no_delivery_even_if_is_failure_accepts_it(breakers):
    answers = [response(200), response(429)]
    park_one(breakers, answers.pop, is_failure=lambda answer: answer.status_code >= 500)
    assert (breakers.control.replay().delivered, answers) == (1, [])


@pytest.mark.parametrize("status", [401, 402])
def test_a_refused_request_is_kept_and_not_made_again_unasked(breakers, caplog, status):
    answers = [response(200), response(status)]
    park_one(breakers, answers.pop)
    assert breakers.control.replay() == Replayed(failed=1, dead=1)
    assert (breakers.control.replay(), len(answers)) == (Replayed(), 1)
    assert f"status {status}" in breakers.control.parked(state="dead")[0].errors[-1][1]
    assert f"status {status}" in caplog.text
    breakers.control.requeue("mail")
    assert breakers.control.replay() == Replayed(delivered=1)


@pytest.mark.parametrize("options", [{}, {"is_failure": lambda result: result != "charged"}])
def test_a_probe_that_hides_a_failure_and_returns_is_no_delivery(breakers, clock, options):
    breaker = breakers.get("mail", failure_threshold=5)

    def charge():
        with suppress(Down):
            breaker.call(boom)
        return "charged"

    park_one(breakers, charge, **options)
    fail(breaker, 5)
    clock.advance(5)
    assert state(breaker) == "half_open"
    assert breakers.control.replay().failed == 1
    assert state(breaker) != "closed"


def release(breakers, function_name, sent, *name, **park_options):
    """Declare the function as one release of a program does."""

    def send(to):
        sent.append(to)

    send.__module__, send.__qualname__ = "shop.Mail", function_name
    return breakers.protect(*name, fallback=park(**park_options))(send)


@pytest.mark.parametrize("breaker", [(), ("mail",)])
def test_a_function_renamed_under_a_bare_protect_gets_its_calls(make_registry, clock, breaker):
    store, sent = MemoryStore(clock), []
    first, second, third = (make_registry(park_store=store) for _ in range(3))
    with override(first, "*", "open"):
        release(first, "send", [])("ann")
    with override(second, "*", "open"):
        release(second, "post", [], name="shop.Mail.send")("bob")

    release(third, "deliver", sent, *breaker, name="shop.Mail.send")
    assert third.control.replay() == Replayed(delivered=2)
    assert sorted(sent) == ["ann", "bob"]


def test_a_renamed_function_gets_the_calls_that_the_first_release_parked(make_registry, clock):
    store, sent = MemoryStore(clock), []
    old, new = make_registry(park_store=store), make_registry(park_store=store)
    with override(old, "*", "open"):
        receipt = release(old, "send", [])("ann")
    row = store.parking().get(receipt.id)
    call = json.loads(row.call)
    call = {key: call[key] for key in ("format", "function", "args", "kwargs", "positional")}
    store.parking().delete([row.id])
    store.parking().add(row._replace(call=json.dumps(call)))

    release(new, "post", sent, name="shop.Mail.send")
    with override(new, "shop.mail.post", "open"):
        assert new.control.replay().delivered == 0
    assert (new.control.replay().delivered, sent) == (1, ["ann"])


def test_a_namesake_under_another_breaker_gets_no_call(make_registry, clock):
    store = MemoryStore(clock)
    shop, jobs = make_registry(park_store=store), make_registry(park_store=store)
    Mail(shop).park("ann")
    Mail(jobs, name="texts")
    assert jobs.control.replay() == Replayed(flagged=1, left=1)


def test_what_a_script_parks_under_a_bare_protect_is_replayed_by_importing_it(tmp_path):
    (tmp_path / "mailer.py").write_text(
        """
from cb_core import Registry, park
breakers = Registry(park_store="sqlite:///parked.db")

@breakers.protect(fallback=park)
def send(to):
    print("to", to)

if __name__ == "__main__":
    breakers.control.force_open("__main__.send")
    send("ann")
"""
    )
    python("mailer.py", cwd=tmp_path)
    done = python("-c", "import mailer; mailer.breakers.control.replay()", cwd=tmp_path)
    assert done.stdout == "to ann\n"


def test_a_call_that_trio_parked_is_replayed_on_trio(breakers):
    sent = []

    @breakers.protect("mail", fallback=park)
    async def send(to):
        await trio.sleep(0)
        sent.append((to, idempotency_key()))

    async def replay_on_the_loop():
        breakers.control.replay()

    with override(breakers, "mail", "open"):
        receipt = trio.run(send, "ann")
    pytest.raises(ConfigError, trio.run, replay_on_the_loop)
    assert breakers.control.replay() == Replayed(delivered=1)
    assert sent == [("ann", receipt.id)]
