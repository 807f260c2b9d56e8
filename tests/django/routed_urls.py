import asyncio

from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.urls import include, path

from cb_core.worker import ambient
from tests.django.urls import pay
from tests.support.calls import boom

ran = []


def view(request, how):
    ran.append(how)
    if how == "raise":
        boom()
    if how == "gone":
        raise Http404
    if how == "refused":
        return pay(request)
    if how == "stream":
        return StreamingHttpResponse(step() for step in (lambda: "a", boom))
    return HttpResponse(ambient.ambient(), status=int(how))


async def async_view(request, how):
    async def pieces():
        yield "a"
        boom()

    if how == "hang":
        await asyncio.Event().wait()
    return StreamingHttpResponse(pieces()) if how == "stream" else view(request, how)


urlpatterns = [
    path("shop/", include(([path("<how>", view, name="sync")], "shop"))),
    path("async/<how>", async_view, name="async"),
    path("sign-in/", lambda request: HttpResponse(), name="sign-in"),
    path("static/<path:name>", lambda request, name: HttpResponse()),
    *i18n_patterns(path("back-office/", admin.site.urls)),
]
