"""A replay runs as its caller's call would have, or is flagged."""

from contextlib import nullcontext, suppress
from zoneinfo import ZoneInfo

import flask
import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import connections, transaction
from django.utils import timezone, translation

from cb_core import Replayed, park
from cb_core.testing import override
from cb_django.models import Page
from tests.stores.conftest import databases, empty_database  # noqa: F401
from tests.stores.test_parking_faults import ByTenant, serving
from tests.support.calls import Down
from tests.support.mail import Mail

pytestmark = pytest.mark.django_db


def refusing(breakers):
    return override(breakers, "shop", "open")


@pytest.mark.parametrize("is_async", [False, True])
def test_it_has_the_callers_language_and_time_zone(breakers, is_async):
    seen = []

    def send(to):
        seen.append((translation.gettext("Yes"), timezone.get_current_timezone()))

    async def send_async(to):
        send(to)

    protected = breakers.protect("shop", fallback=park)(send_async if is_async else send)
    call = async_to_sync(protected) if is_async else protected
    with refusing(breakers):
        with translation.override("fr"), timezone.override("Europe/Paris"):
            call("anne")
        call("bob")
    with translation.override("de"), timezone.override("Asia/Tokyo"):
        breakers.control.replay()
        assert translation.get_language() == "de"
    assert seen == [("Oui", ZoneInfo("Europe/Paris")), ("Yes", timezone.get_default_timezone())]


@pytest.mark.parametrize("ending", ["raises", "returns False", "async"])
def test_a_failed_replay_of_an_atomic_call_leaves_no_row(breakers, ending):
    is_down = True

    def enrol(name):
        Group.objects.create(name=name)
        if is_down and ending == "raises":
            raise Down
        return not is_down

    async def enrol_async(name):
        await Group.objects.acreate(name=name)
        return not is_down

    protect = breakers.protect("shop", fallback=park)
    call = async_to_sync(protect(enrol_async)) if ending == "async" else protect(enrol)
    with refusing(breakers):
        transaction.atomic(call)("ann")
    assert [breakers.control.replay().failed for _ in range(3)] == [1, 1, 1]
    assert not Group.objects.exists()
    is_down = False
    assert (breakers.control.replay().delivered, Group.objects.count()) == (1, 1)


@pytest.fixture
def acme(request, settings):
    with empty_database(request, "sqlite") as alias:
        settings.DATABASE_ROUTERS = [ByTenant()]
        settings.CIRCUIT_BREAKERS = {"DATABASE": "default"}
        yield alias


def write(key):
    Page.objects.create(key=key, expires=0)


def written(alias):
    return [Page.objects.using(each).count() for each in ("default", alias)]


@pytest.mark.parametrize("around", [nullcontext, lambda: suppress(Exception)])
def test_a_tenants_call_is_flagged_until_it_is_replayed_for_that_tenant(acme, breakers, around):
    starts = []

    @breakers.protect("shop", fallback=park)
    def save(key):
        starts.append(key)
        with around():
            write(key)

    with refusing(breakers), serving(acme):
        save("a")
    assert breakers.control.replay() == Replayed(flagged=1, left=1)
    assert breakers.control.replay() == Replayed(left=1)
    assert (written(acme), starts) == ([0, 0], ["a"])
    assert "another database" in breakers.control.parked()[0].problem
    with serving(acme):
        assert breakers.control.replay() == Replayed(delivered=1)
    assert written(acme) == [0, 1]


def test_nobodys_call_does_not_go_to_the_replayers_tenant(acme, breakers):
    with refusing(breakers):
        breakers.protect("shop", fallback=park)(write)("a")
    with serving(acme):
        assert breakers.control.replay().flagged == 1
    assert (breakers.control.replay().delivered, written(acme)) == (1, [1, 0])


def test_a_function_may_activate_the_tenant_from_its_arguments(acme, breakers):
    @breakers.protect("shop", fallback=park)
    def save(key, tenant):
        with serving(tenant):
            write(key)

    with refusing(breakers), serving(acme):
        save("a", acme)
    assert (breakers.control.replay().delivered, written(acme)) == (1, [0, 1])


@pytest.mark.parametrize("server", ["postgresql"])
@pytest.mark.slow
def test_it_has_the_callers_search_path(request, breakers, server):
    with empty_database(request, server) as alias, connections[alias].cursor() as cursor:
        seen = []

        @breakers.protect("shop", fallback=park)
        def look():
            cursor.execute("SHOW search_path")
            seen.append(cursor.fetchone()[0])

        cursor.execute("SET search_path TO acme, public")
        with refusing(breakers):
            look()
        cursor.execute("SET search_path TO public")
        breakers.control.replay()
        look()
    assert seen == ["acme, public", "public"]


def test_a_test_that_parks_nothing_makes_no_query(breakers, django_assert_num_queries):
    mail = Mail(breakers)
    with django_assert_num_queries(0):
        mail.send("ann")
    mail.park("ann")
    assert mail.send("ann").name == "mail"
    breakers.control.replay()
    with django_assert_num_queries(0):
        mail.send("ann")


def test_a_replay_from_the_page_does_not_run_in_the_operators_request(site):
    seen = []

    @site.breakers.protect("shop", fallback=park)
    def send():
        seen.append(flask.has_request_context())

    with refusing(site.breakers):
        send()
    site.operator.post("parked/", {"row": "replay:shop"})
    assert seen == [False]
