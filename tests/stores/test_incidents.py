"""An incident and its messages, on every store."""

from contextlib import closing

import pytest

from cb_core import Registry
from cb_core.features.incidents.receivers import Receiver, Result
from cb_core.util.clock import SystemClock
from tests.support.calls import eventually


@pytest.fixture
def clock():
    return SystemClock()


def test_it_starts_ends_and_is_told(connect, monkeypatch):
    titles = []
    monkeypatch.setattr(Receiver, "check", lambda _, **__: None)
    monkeypatch.setattr(Receiver, "send", lambda _, m, skip: titles.append(m.title) or Result())
    options = {"notify": ["json://127.0.0.1/unused"], "sync_interval": 0.05, "max_store_wait": 30}
    with closing(Registry(connect(), **options)) as breakers:
        breaker = breakers.get("páy €", failure_threshold=3, reset_timeout="1h")
        for _ in range(3):
            breaker.acquire().failure()
        eventually(breakers.control.incidents)
        breakers.control.reset("páy €")
        breaker.call(int)
        monkeypatch.setattr("cb_core.features.incidents.record.QUIET_SECONDS", -1)
        eventually(lambda: breakers.control.incidents()[0].ended)
        (incident,) = breakers.control.incidents()
    assert (incident.name, incident.failed, incident.outcome) == ("páy €", 3, "recovered")
    assert [title for title in titles if "Incident" in title] == [
        "Incident started: páy €",
        "Incident ended: páy €",
    ]
