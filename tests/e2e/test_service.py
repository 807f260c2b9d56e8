"""A Flask service on two hosts, with settings only. `make service` times the same."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.hosts import two_hosts
from tests.support.calls import eventually
from tests.support.web import get

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service():
    with two_hosts() as service:
        yield service


def statuses(service, page):
    return {get(url + page).status_code for url in service.urls}


def survives_a_freeze(service, page):
    others = {"about", *service.servers} - {page}
    for _ in range(12):
        assert statuses(service, page) == {200}
    with ThreadPoolExecutor(16) as visitors:
        service.servers[page].freeze()
        try:
            visits = [visitors.submit(get, url + page) for url in service.urls * 8]
            eventually(lambda: sum(each.done() for each in visits) >= 12)
            assert [each.result().status_code for each in visits if each.done()].count(503) >= 8
            for other in others:
                assert statuses(service, other) == {200}, other
        finally:
            service.servers[page].thaw()
    eventually(lambda: statuses(service, page) == {200}, 90)


def test_it_outlives_each_frozen_server_and_obeys_djangos_admin(service):
    for page in service.servers:
        survives_a_freeze(service, page)
    service.admin("force_open", service.names["cache"])
    eventually(lambda: all(statuses(service, "cache") == {503} for _ in range(10)))
    assert statuses(service, "broker") == {200}
    service.admin("release", service.names["cache"])
    eventually(lambda: statuses(service, "cache") == {200})
