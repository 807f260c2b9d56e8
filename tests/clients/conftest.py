import socket

import pytest


@pytest.fixture
def tally(breakers):
    def tally():
        (status,) = breakers.control.statuses()
        return status.calls, status.failures

    return tally


@pytest.fixture
def dead_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]
