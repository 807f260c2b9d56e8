"""An operator's `timeout` binds the requests that a pattern catches. Nothing less exact does."""

from contextlib import closing

import pytest

from cb_core import CallTimeoutError, ConfigError
from tests.clients import drivers
from tests.clients.test_instrument import every_client


@every_client
@pytest.mark.parametrize("path", ["hang", "drip-body"])
def test_it_binds_every_client_until_it_is_untuned(breakers, server, kind, path):
    with breakers.instrument({"*": {}}), closing(kind()) as client:
        for _ in range(2):  # The second is on the fast path.
            client.send(f"{server.url}/200")
        breakers.control.tune(server.name, timeout="50ms")
        error = pytest.raises(CallTimeoutError, client.send, f"{server.url}/{path}").value
        assert isinstance(error, client.timed_out) and error.timeout == 0.05
        assert breakers.control.status(server.name).failures == 1
        breakers.control.untune(server.name)
        with pytest.raises(client.timed_out) as caught:
            client.send(f"{server.url}/hang", timeout=0.1)
        assert not isinstance(caught.value, CallTimeoutError)


@pytest.mark.parametrize("name", ["{}", "127.0.0.1", "127.*"])
@pytest.mark.parametrize("options", [{}, {"shadow": True}])
def test_it_binds_the_next_request_of_another_process(
    make_registry, server, clock, tmp_path, name, options
):
    worker, operator = (make_registry(f"sqlite:///{tmp_path}/breakers.db") for _ in range(2))
    with worker.instrument({"*": options}), closing(drivers.Requests()) as client:
        client.send(f"{server.url}/200")
        clock.advance(120)
        assert server.name in operator.control.tune(name.format(server.name), timeout="50ms")
        clock.advance(1)
        pytest.raises(CallTimeoutError, client.send, f"{server.url}/hang")


def test_the_breakers_own_settings_bind_too(make_registry, server):
    breakers = make_registry(breakers={server.name: {"timeout": "50ms"}})
    with breakers.instrument({"*": {}}), closing(drivers.Requests()) as client:
        pytest.raises(CallTimeoutError, client.send, f"{server.url}/hang")


def test_the_timeout_of_a_function_that_shares_the_breaker_does_not(breakers, server):
    breakers.protect("a", timeout=1e-6)(lambda: None)
    with breakers.instrument({"*": "a"}), closing(drivers.Requests()) as client:
        assert client.send(f"{server.url}/200").status == 200


def test_retries_stay_opt_in(breakers, server):
    with breakers.instrument({"*": {}}), closing(drivers.Requests()) as client:
        client.send(f"{server.url}/200")
        with pytest.raises(ConfigError, match="none of its call sites allows it"):
            breakers.control.tune(server.name, retries=1)
