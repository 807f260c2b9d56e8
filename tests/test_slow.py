"""`make test` starts no server and no browser."""

from types import SimpleNamespace

import pytest

from tests.support import servers, slow, web


@pytest.mark.parametrize(
    "start",
    [
        servers.redis_server,
        servers.postgresql,
        servers.mariadb,
        web.browser_page,
        lambda: web.gunicorn("app"),
    ],
)
def test_a_test_that_is_not_marked_slow_cannot_start_a_server(start):
    with pytest.raises(pytest.fail.Exception, match=r"mark it with @pytest\.mark\.slow"), start():
        pass


@pytest.mark.parametrize(
    ("path", "fixtures", "parameter", "expected"),
    [
        ("core/test_a.py", ["redis_url", "redis_server"], None, True),
        ("core/test_a.py", [], {"connect": "orm-mariadb"}, True),
        ("core/test_a.py", ["clock"], {"connect": "orm-sqlite"}, False),
    ],
)
def test_slow_tests_are_known_by_folder_fixture_or_store(path, fixtures, parameter, expected):
    callspec = SimpleNamespace(params=parameter or {})
    item = SimpleNamespace(nodeid=f"tests/{path}", fixturenames=fixtures, callspec=callspec)
    assert slow.is_slow(item) is expected
