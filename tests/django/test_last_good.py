"""`last_good` gives a result only to the visitor, site and language that it was made for."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.core.cache.backends.locmem import LocMemCache
from django.core.handlers.asgi import ASGIHandler
from django.http import Http404, HttpResponse
from django.middleware.csrf import get_token
from django.test import AsyncClient, Client, override_settings
from django.urls import clear_url_caches, re_path
from django.utils import timezone, translation
from httpx import ASGITransport
from httpx import AsyncClient as HttpxClient

from cb_core import CircuitOpenError, last_good
from tests.support.projects import script

pytestmark = pytest.mark.django_db
urlpatterns = []
REFUSED = "refused"


@pytest.fixture(params=["wsgi", "asgi", "no middleware"])
def shop(request, settings, breakers):
    settings.ROOT_URLCONF, settings.ALLOWED_HOSTS = __name__, ["*"]
    theirs = [*settings.MIDDLEWARE[:-1], "django.middleware.locale.LocaleMiddleware"]
    ours = [] if request.param == "no middleware" else settings.MIDDLEWARE[-1:]
    settings.MIDDLEWARE = theirs + ours

    def serve(view):
        urlpatterns[:] = [re_path("", view)]
        clear_url_caches()

    def browser(name=None):
        client = AsyncClient() if request.param == "asgi" else Client()
        if name:
            client.force_login(User.objects.get_or_create(username=name)[0])
        return client

    def visit(client, path="/", method="get", **headers):
        send = getattr(client, method)
        send = async_to_sync(send) if request.param == "asgi" else send
        try:
            response = send(path, headers=headers)
        except CircuitOpenError:
            return REFUSED
        return REFUSED if response.status_code == 503 else response.content.decode()

    yield SimpleNamespace(
        protect=lambda **given: breakers.protect("a", fallback=last_good("1m", **given)),
        go_down=lambda: breakers.control.force_open("a"),
        serve=serve,
        browser=browser,
        visit=visit,
    )
    translation.deactivate()


def greet(request):
    return HttpResponse(f"Hello {request.user}")


async def greet_async(request):
    return HttpResponse(f"Hello {await request.auser()}")


@pytest.mark.parametrize("view", [greet, greet_async])
@pytest.mark.parametrize("key", [None, lambda request: request.path])
def test_each_member_gets_only_their_own_page(shop, view, key):
    shop.serve(shop.protect(key=key)(view))
    ann, bob, eve, nobody = map(shop.browser, ["ann", "bob", "eve", None])
    shop.visit(ann), shop.visit(bob)
    shop.go_down()
    pages = [shop.visit(each) for each in (ann, bob, eve, nobody)]
    assert pages == ["Hello ann", "Hello bob", REFUSED, REFUSED]


@pytest.mark.parametrize(
    "change",
    [
        lambda client: client.logout(),
        lambda client: client.force_login(User.objects.create(username="bob")),
        lambda client: Session.objects.all().delete(),
        lambda client: User.objects.update(is_active=False),
        lambda client: User.objects.update(is_staff=False),
    ],
    ids=["signs out", "another signs in", "session ended", "deactivated", "demoted"],
)
def test_a_page_does_not_outlast_its_members_sign_in(shop, change):
    shop.serve(shop.protect(key=lambda request: 1)(greet))
    User.objects.create(username="ann", is_staff=True)
    ann = shop.browser("ann")
    shop.visit(ann)
    shop.go_down()
    assert shop.visit(ann) == "Hello ann"
    change(ann)
    assert shop.visit(ann) == REFUSED


def test_a_sign_in_that_keeps_the_cookie_is_seen_in_the_session(shop):
    shop.serve(shop.protect(key=lambda r: 1)(lambda r: HttpResponse(r.session["member"])))
    client = shop.browser()

    def sign_in(name):
        session = client.session
        session["member"] = name
        session.save()

    sign_in("ann")
    shop.visit(client)
    shop.go_down()
    assert shop.visit(client) == "ann"
    sign_in("bob")
    assert shop.visit(client) == REFUSED


@pytest.mark.parametrize(
    "other",
    [
        {"accept_language": "fr"},
        {"authorization": "Token bob"},
        {"x_api_key": "bob"},
        {"x_forwarded_host": "other.example"},
        {"path": "/other-tenant/"},
        {"path": "/?api_key=bob"},
    ],
    ids=str,
)
def test_a_function_without_arguments_follows_the_request(shop, other):
    language = shop.protect()(translation.get_language)
    shop.serve(lambda request: HttpResponse(language()))
    mine = {"accept_language": "de", "authorization": "Token ann"}
    shop.visit(shop.browser(), **mine, x_request_id="1")
    shop.go_down()
    assert shop.visit(shop.browser(), **mine, x_request_id="2", referer="/menu") == "de"
    assert shop.visit(shop.browser(), **{**mine, **other}) == REFUSED


def test_rest_frameworks_user_is_the_visitor(shop):
    from rest_framework.authentication import BaseAuthentication
    from rest_framework.views import APIView

    tokens = {name: User.objects.create(username=name) for name in ("ann", "bob")}

    class Tokens(BaseAuthentication):
        def authenticate(self, request):
            user = tokens.get(request.headers["Authorization"])
            return user and (user, None)

    name_of = shop.protect()(lambda request: str(request.user))

    class Me(APIView):
        authentication_classes = [Tokens]

        def get(self, request):
            return HttpResponse(name_of(request))

    shop.serve(Me.as_view())
    client = shop.browser()
    shop.visit(client, authorization="ann")
    shop.go_down()
    assert [shop.visit(client, authorization=name) for name in tokens] == ["ann", REFUSED]
    del tokens["ann"]
    assert shop.visit(client, authorization="ann") == REFUSED


def test_a_healthy_call_loads_neither_the_session_nor_the_user(shop, django_assert_num_queries):
    shop.serve(shop.protect()(lambda request: HttpResponse("tea")))
    ann = shop.browser("ann")
    with django_assert_num_queries(0):
        assert shop.visit(ann) == "tea"


def test_a_shared_result_goes_to_everyone(shop):
    price = shop.protect(shared=True)(lambda: "4.90")
    shop.serve(lambda request: HttpResponse(price()))
    shop.visit(shop.browser("ann"))
    shop.go_down()
    assert shop.visit(shop.browser(), "/buy", "post", accept_language="fr") == price() == "4.90"


def test_a_request_with_a_body_gets_nothing_and_the_log_says_why(shop, caplog):
    shop.serve(shop.protect(key=lambda request: 1)(greet))
    client = shop.browser()
    shop.visit(client, method="post")
    shop.go_down()
    assert shop.visit(client, method="post") == REFUSED
    assert caplog.text.count("shared=True") == 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_csrf_token_reaches_no_other_browser_and_no_cache(shop, shared, tmp_path):
    cache = LocMemCache(str(tmp_path), {})
    protect = shop.protect(key=lambda request: 1, shared=shared, cache=cache)
    shop.serve(protect(lambda request: HttpResponse(get_token(request))))
    client = shop.browser()
    token = shop.visit(client)
    shop.go_down()
    assert [shop.visit(client), shop.visit(shop.browser())] == [token, REFUSED]
    assert not cache._cache


@pytest.mark.parametrize("shared", [False, True])
def test_a_page_that_sets_a_cookie_is_not_kept(shop, shared):
    def view(request):
        response = HttpResponse("basket 7")
        response.set_cookie("basket", "7")
        return response

    shop.serve(shop.protect(key=lambda request: 1, shared=shared)(view))
    shop.visit(shop.browser())
    shop.go_down()
    assert shop.visit(shop.browser()) == REFUSED


@pytest.mark.parametrize("error", [Http404, User.DoesNotExist])
def test_what_no_longer_exists_is_not_served(breakers, error):
    rows = ["ann"]

    @breakers.protect("a", fallback=last_good("1m"))
    def read():
        if not rows:
            raise error
        return rows.pop()

    read()
    pytest.raises(error, read)
    breakers.control.force_open("a")
    pytest.raises(CircuitOpenError, read)


@pytest.mark.parametrize(
    "other",
    [
        lambda: translation.override("fr"),
        lambda: timezone.override("Europe/Paris"),
        lambda: override_settings(SITE_ID=2),
    ],
)
def test_a_job_has_its_language_time_zone_and_site(breakers, other):
    read = breakers.protect("a", fallback=last_good("1m"))(lambda: "kept")
    read()
    breakers.control.force_open("a")
    with other(), pytest.raises(CircuitOpenError):
        read()
    assert read() == "kept"


def test_a_request_that_is_handed_to_a_thread_is_still_its_visitors(breakers, rf):
    name = breakers.protect("a", fallback=last_good("1m", key=lambda request: 1))(
        lambda request: request.headers["Authorization"]
    )
    ann, bob = (rf.get("/", headers={"Authorization": each}) for each in ("ann", "bob"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(name, ann).result()
        breakers.control.force_open("a")
        assert pool.submit(name, ann).result() == "ann"
        assert isinstance(pool.submit(name, bob).exception(), CircuitOpenError)


@pytest.mark.django_db(transaction=True)
def test_overlapping_asgi_requests_are_kept_apart(settings, breakers):
    settings.ROOT_URLCONF = __name__
    settings.ALLOWED_HOSTS = ["*"]
    both = asyncio.Barrier(2)
    kept = breakers.protect("a", fallback=last_good("1m", key=lambda name: 1))(lambda name: name)

    async def view(request):
        await both.wait()
        return HttpResponse(kept(request.headers["Authorization"]))

    urlpatterns[:] = [re_path("", view)]
    clear_url_caches()

    async def visit(*names):
        async with HttpxClient(transport=ASGITransport(ASGIHandler())) as client:
            asked = (client.get("http://shop/", headers={"Authorization": n}) for n in names)
            return [r.text if r.is_success else REFUSED for r in await asyncio.gather(*asked)]

    async def outage():
        await visit("ann", "bob")
        breakers.control.force_open("a")
        return await visit("bob", "ann") + await visit("eve", "ann")

    assert asyncio.run(outage()) == ["bob", "ann", REFUSED, "ann"]


def test_a_plain_registry_sees_djangos_visitors_too():
    program = """
        import django.conf, django.http, django.test, django.urls
        from cb_core import Registry, last_good
        django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="k")
        django.setup()
        breakers = Registry()
        kept = breakers.protect("a", fallback=last_good("1m"))(lambda: "kept")
        urlpatterns = [django.urls.path("", lambda request: django.http.HttpResponse(kept()))]
        client = django.test.Client(raise_request_exception=False)
        client.get("/", HTTP_HOST="one")
        breakers.control.force_open("a")
        print([client.get("/", HTTP_HOST=host).status_code for host in ("one", "two")])
    """
    assert script(program).stdout == "[200, 500]\n"
