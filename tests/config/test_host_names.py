"""A host's breaker is named with its port, and people leave the port out or paste a URL."""

import pytest

from cb_core import ConfigError, Registry, RejectedError
from cb_core.control_room import cli
from cb_core.stores import MemoryStore
from cb_core.testing import override
from tests.support.calls import fail, rejection, succeed

HOST = "127.0.0.1"
URL = "https://ops:hunter2@API.example.com/v1/hunter2?key=hunter2"


@pytest.mark.parametrize(
    ("entry", "name", "applies"),
    [
        ("API.example.com", "api.example.com:443", True),
        ("*.example.com", "api.example.com:8443", True),
        ("hooks/api.example.com", "hooks/api.example.com:443", True),
        ("localhost", "localhost:8000", True),
        ("[::1]", "[::1]:8000", True),
        ("api.example.com", "api.example.com", True),
        ("api.example.com", "api.example.com.evil.test:443", False),
        ("api.example.com:443", "api.example.com:8443", False),
        ("shard", "shard:1", False),
    ],
)
def test_settings_without_a_port_are_for_every_port(make_registry, entry, name, applies):
    breakers = make_registry(breakers={entry: {"window": 7}})
    assert (breakers.get(name).status().policy.window == 7) is applies


def test_a_port_beats_its_host_and_a_host_beats_any_pattern(make_registry):
    entries = {
        "a.test:443": {"window": 1},
        "a.test": {"window": 2, "minimum_calls": 2},
        "a.test:4*": {"window": 3, "minimum_calls": 3, "reset_timeout": 3},
    }
    policy = make_registry(breakers=entries).get("a.test:443").status().policy
    assert (policy.window, policy.minimum_calls, policy.reset_timeout) == (1, 2, 3)


def test_a_hosts_settings_reach_its_requests_and_count_as_used(
    make_registry, mount, server, capsys
):
    breakers = make_registry(breakers={HOST: {"window": 7}})
    mount(on=breakers).get(server.url)
    assert breakers.control.status(server.name).policy.window == 7
    cli.main(["doctor"], breakers)
    assert "It has settings" not in capsys.readouterr().out


@pytest.mark.parametrize("has_been_called", [False, True])
def test_a_switch_on_a_host_binds_its_requests(breakers, mount, server, has_been_called):
    session = mount()
    if has_been_called:
        session.get(server.url)
    breakers.control.force_open(HOST)
    with pytest.raises(RejectedError):
        session.get(server.url)
    assert breakers.control.status(server.name).mode == "forced_open"
    breakers.control.release(HOST)
    assert session.get(server.url).ok


def test_a_switch_on_a_host_reaches_other_workers_and_later_ports(make_registry, clock):
    store = MemoryStore(clock)
    worker, operator = make_registry(store), make_registry(store)
    api = worker.get("api.example.com:443")
    operator.control.force_open("api.example.com")
    rejection(api)
    clock.advance(2)
    operator.control.release("api.example.com:443")
    clock.advance(2)
    succeed(api)
    rejection(worker.get("api.example.com:80"))
    assert [entry.action for entry in worker.control.history(api.name)] == ["release", "force_open"]


def test_tuning_resets_rules_and_overrides_take_a_host(breakers, capsys):
    control, api = breakers.control, breakers.get("api.example.com:443")
    assert cli.main(["tune", "api.example.com", "failure_threshold=1"], breakers) == 0
    assert "no worker has used" not in capsys.readouterr().err
    fail(api)
    rejection(api)
    control.reset("api.example.com")
    succeed(api)
    with override(breakers, "api.example.com", "forced_open"):
        rejection(api)
    control.shed("100%", breakers="*.example.com")
    rejection(api)


@pytest.mark.parametrize(
    "use",
    [
        lambda breakers: Registry(breakers={URL: {"window": 7}}),
        lambda breakers: breakers.control.force_open(URL),
        lambda breakers: breakers.control.tune(URL, window=7),
        lambda breakers: breakers.control.shed("40%", breakers=URL),
    ],
)
def test_a_url_is_refused_with_the_name_to_use(breakers, use):
    with pytest.raises(ConfigError, match=r"not a URL.*'api\.example\.com'") as raised:
        use(breakers)
    assert "hunter2" not in str(raised.value)
    assert breakers.control.history() == []


def test_a_breaker_that_code_names_by_a_url_can_be_switched(breakers):
    breaker = breakers.get("https://api.example.com")
    breakers.control.force_open("https://api.example.com")
    rejection(breaker)


@pytest.mark.parametrize("term", ["breakers", "services"])
def test_all_in_a_rule_means_all(breakers, term):
    assert getattr(breakers.control.shed("100%", **{term: " All "}), term) == ("*",)
    rejection(breakers.get("payments"))


def test_unless_a_breaker_has_that_name(breakers):
    named = breakers.get("all")
    breakers.control.shed("100%", breakers="all")
    rejection(named)
    succeed(breakers.get("payments"))
