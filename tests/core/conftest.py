import pytest
import requests

from tests.support.calls import Blocked
from tests.support.http import serve


@pytest.fixture
def mount(breakers):
    sessions = []

    def mount(*args, on=breakers, **options):
        session = requests.Session()
        session.trust_env = False
        adapter = on.adapter(*args, **options)
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        sessions.append(session)
        return session

    yield mount
    for session in sessions:
        session.close()


@pytest.fixture
def blocked():
    work = Blocked()
    yield work
    work.gate.set()


@pytest.fixture
def server():
    with serve() as server:
        yield server
