"""A Django project that calls other people's packages, and has no breaker in its code."""

import json
import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

GIVEN = json.loads(os.environ["UNEDITED"])
URLS = GIVEN.pop("URLS", {})
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    INSTALLED_APPS=[
        *(f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")),
        *GIVEN.pop("APPS", ()),
        "cb_django",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for tests only",
    **GIVEN,
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()


def allauth(request):
    from allauth.socialaccount.providers.oauth2.client import OAuth2Client

    client = OAuth2Client(request, "id", "dummy", "POST", f"{URLS['allauth']}/token", "/back")
    return client.get_access_token("code")["access_token"]


def send_mail(request):
    from django.core import mail

    return mail.send_mail(request.GET.get("n", ""), "Text", "a@shop.invalid", ["b@shop.invalid"])


def storages(request):
    from django.core.files.storage import default_storage

    return default_storage.size("bill.pdf")


def stripe(request):
    import stripe

    client = stripe.StripeClient(
        "dummy", base_addresses={"api": URLS["stripe"]}, max_network_retries=0
    )
    return client.v1.balance.retrieve().object


async def openai(request):
    import openai

    async with openai.AsyncOpenAI(
        api_key="dummy", base_url=URLS["openai"], max_retries=0
    ) as client:
        return HttpResponse((await client.models.retrieve("any")).id)


def product(request):
    from django.contrib.auth.models import Group
    from django.core.cache import cache

    group = Group.objects.get()
    return f"{group.name} from {group._state.db}, {cache.get_or_set('price', request.GET['n'])}"


views = {
    "anymail": send_mail,
    **{f.__name__: f for f in (allauth, storages, stripe, send_mail, product)},
}
urlpatterns = [
    path(n, lambda r, view=view: HttpResponse(str(view(r)))) for n, view in views.items()
]
urlpatterns.append(path("openai", openai))

if __name__ == "__main__":
    execute_from_command_line()
