"""`make test` starts no server and no browser."""

import pytest

from tests.support import servers, web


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
