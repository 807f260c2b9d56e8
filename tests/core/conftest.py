import pytest
import requests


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
