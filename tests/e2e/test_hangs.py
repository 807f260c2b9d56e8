"""A dependency that hangs, behind gunicorn's sync workers."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import requests

from cb_core import Registry
from tests.support.calls import eventually
from tests.support.web import get, gunicorn

pytestmark = pytest.mark.slow


@contextmanager
def site(folder, *options, kind="flask", **policy):
    """Give the site's address, and a way to wait until a worker is inside the dependency."""
    with socket.create_server(("127.0.0.1", 0)) as dependency, ExitStack() as hung:
        dependency.settimeout(90)
        env = {
            "KIND": kind,
            "INSTANCE": str(folder),
            "DEPENDENCY": str(dependency.getsockname()[1]),
            "FLASK_CIRCUIT_BREAKERS_DEFAULTS": json.dumps(policy),
        }
        with gunicorn("tests.e2e.hanging:app", *options, env=env) as url:
            try:
                yield url, lambda: hung.enter_context(dependency.accept()[0])
            finally:
                dependency.close()
                hung.close()


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *((kind, "--workers=4") for kind in ("flask", "flask-async", "django", "wsgi")),
        ("django", "--threads=4"),
    ],
)
def test_by_default_a_hang_gets_half_of_the_workers_and_is_seen(own_tmp, kind, size):
    with (
        ThreadPoolExecutor(12) as visitors,
        site(own_tmp, size, "--timeout=0", "--preload", kind=kind) as (url, wait_for_a_hang),
        closing(Registry(f"sqlite:///{own_tmp}/breakers.db")) as operator,
    ):
        visits = [visitors.submit(get, url + "report") for _ in range(12)]
        stuck = [wait_for_a_hang(), wait_for_a_hang()]
        eventually(lambda: sum(visit.done() for visit in visits) == 10)
        assert {visit.result().status_code for visit in visits if visit.done()} == {503}
        assert get(url + "about").text == "about"
        eventually(lambda: (status := operator.control.status("reports")) and status.overdue == 2)

        def keeps_refusing():
            assert get(url + "report").status_code == 503
            return operator.control.incidents()

        eventually(keeps_refusing, 15)
        for connection in stuck:
            connection.sendall(b"late")
        eventually(lambda: all(visit.done() for visit in visits))
        visit = visitors.submit(get, url + "report")
        wait_for_a_hang().sendall(b"healed")
        assert visit.result().text == "healed"


@pytest.mark.parametrize("guarded", [True, False])
def test_a_hosts_bulkhead_keeps_an_unrelated_page_answering(own_tmp, guarded):
    policy = {"max_concurrent": 2, "bulkhead": "host"} if guarded else {}
    policy["worker_share"] = "off"
    with (
        ThreadPoolExecutor(12) as visitors,
        site(own_tmp, "--workers=4", "--timeout=0", **policy) as (url, wait_for_a_hang),
    ):
        visits = [visitors.submit(get, url + "report") for _ in range(12)]
        for _ in range(2 if guarded else 4):
            wait_for_a_hang()
        if not guarded:
            with pytest.raises(requests.Timeout):
                get(url + "about", timeout=3)
            return
        for _ in range(50):
            assert (get(url + "about").text, get(url + "report").status_code) == ("about", 503)
        eventually(lambda: sum(visit.done() for visit in visits) == 10)
        assert {visit.result().status_code for visit in visits if visit.done()} == {503}


def test_a_worker_that_gunicorn_aborts_leaves_a_counted_failure(tmp_path):
    # With gunicorn's defaults and ours, so this takes the 30 s after which it aborts a worker.
    with site(tmp_path) as (url, _):
        assert get(url + "report").status_code == 500
        operator = Registry(f"sqlite:///{tmp_path}/breakers.db")
        eventually(lambda: operator.control.status("reports").failures)
        status = operator.control.status("reports")
        operator.close()
    assert (status.calls, status.failures, status.last_error) == (1, 1, "SystemExit")
