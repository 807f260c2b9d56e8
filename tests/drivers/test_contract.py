"""What every driver does under a pattern of `OUTGOING`, against its real server."""

import logging
import pickle
from contextlib import closing

import pytest

from cb_core import CircuitOpenError, ConfigError, RejectedError, find_rejection
from cb_core.testing import inject
from tests.drivers.clients import SECRET
from tests.drivers.conftest import DRIVERS, EVERY_SERVER, cut, mend
from tests.support.projects import script

pytestmark = pytest.mark.slow


@pytest.fixture(params=DRIVERS)
def client(request, connect):
    return connect(request.param)


def outcome(work):
    try:
        return work()
    except Exception as error:
        return type(error)


def is_refused(work):
    found = outcome(work)
    return isinstance(found, type) and issubclass(found, RejectedError)


def test_an_outage_opens_its_servers_breaker_and_a_probe_closes_it(client, outgoing, clock):
    healthy = client.work()
    cut(client)
    refused = [is_refused(client.work) for _ in range(8)]
    assert refused[:4] == [False] * 4 and refused[-1]
    assert [(each.name, each.state) for each in outgoing.statuses()] == [(client.name, "open")]
    mend(client)
    clock.advance(6)
    assert client.work() == healthy
    assert outgoing.status(client.name).state == "closed"


def test_a_refusal_is_the_drivers_own_error_and_sends_nothing(client, outgoing):
    outgoing.force_open(client.name.rpartition(":")[0])
    with pytest.raises(client.error) as caught:
        client.work()
    assert isinstance(caught.value, CircuitOpenError) and find_rejection(caught.value)
    assert client.name in str(caught.value) and repr(caught.value)
    assert not client.line.relays
    load = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).name)"
    settings = {"DJANGO_SETTINGS_MODULE": "tests.django.settings"}
    assert script(load, pickle.dumps(caught.value).hex(), **settings).stdout.strip() == client.name


def test_an_open_connection_is_refused_too_and_works_afterwards(client, outgoing):
    healthy = client.work()
    outgoing.force_open("*")
    assert is_refused(client.work)
    outgoing.release("*")
    assert client.work() == healthy


def test_the_callers_mistakes_are_no_outage(client, outgoing):
    for mistake in client.mistakes():
        for _ in range(10):
            assert issubclass(outcome(mistake), Exception) and not is_refused(mistake)
    status = outgoing.status(client.name)
    assert (status.state, status.failures) == ("closed", 0)


def test_the_defaults_of_other_breakers_change_nothing(client, make_registry):
    defaults = {"failures": [Exception], "timeout": "1ms", "retries": 3, "failure_threshold": 1}
    with (breakers := make_registry(defaults=defaults)).instrument(EVERY_SERVER):
        for mistake in client.mistakes():
            outcome(mistake)
        assert breakers.control.status(client.name).failures == 0
        with pytest.raises(ConfigError, match="timeout"):
            breakers.control.tune(client.name, timeout="1s")


def test_shadow_mode_changes_nothing(connect, client, request, make_registry):
    def history(client):
        seen = [client.work(), *map(outcome, client.mistakes())]
        cut(client)
        seen += [outcome(client.work) for _ in range(12)]
        mend(client)
        return [*seen, client.work()], len(client.line.relays)

    plain, breakers = history(client), make_registry()
    watched = connect(request.node.callspec.params["client"])
    with breakers.instrument(dict.fromkeys(EVERY_SERVER, "shadow")):
        assert history(watched) == plain
    assert breakers.control.status(watched.name).shadow_rejections >= 4


def test_a_bare_star_and_the_end_of_a_block_leave_it_alone(client, breakers):
    with breakers.instrument(EVERY_SERVER):
        pass
    with breakers.instrument({"*": {}}):
        breakers.control.force_open("*")
        client.work()
    assert breakers.control.statuses() == []


def test_a_rule_sheds_it_only_by_name(client, outgoing):
    client.work()
    outgoing.shed("100%")
    assert not is_refused(client.work)
    outgoing.shed("100%", breakers=client.name)
    assert is_refused(client.work)


def test_a_call_that_is_past_its_deadline_can_still_use_it(client, outgoing, breakers, clock):
    healthy = client.work()
    with breakers.get("payments", deadline="1s"):
        clock.advance(2)
        assert client.work() == healthy


def test_a_rehearsal_raises_the_drivers_own_error(client, outgoing, breakers):
    client.work()
    with inject(breakers, client.name, error="ConnectionError"):
        pytest.raises(client.error, client.work)


@pytest.mark.parametrize("error_text", [False, True])
def test_no_password_key_or_statement_is_stored(
    client, make_registry, tmp_path, caplog, error_text
):
    caplog.set_level(logging.DEBUG, "breakerboard")
    breakers = make_registry(f"sqlite:///{tmp_path}/breakers.db", error_text=error_text)
    with closing(breakers), breakers.instrument(EVERY_SERVER):
        for mistake in client.mistakes():
            outcome(mistake)
        cut(client)
        assert any(is_refused(client.work) for _ in range(10))
    stored = (tmp_path / "breakers.db").read_bytes()
    logged = "".join(r.getMessage() for r in caplog.records if r.name == "breakerboard")
    assert client.name.encode() in stored and client.name in logged
    assert SECRET.encode() not in stored and SECRET not in logged
