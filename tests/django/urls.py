from django.contrib import admin
from django.http import Http404, HttpResponse
from django.urls import include, path

from cb_core import RejectedError
from cb_django import breakers


@breakers.protect("payments")
def pay(request):
    return HttpResponse("paid")


@breakers.protect("payments")
async def pay_async(request):
    return HttpResponse("paid")


def wrapping(make_error, *, explicit=True):
    def view(request):
        try:
            return pay(request)
        except RejectedError as rejection:
            if explicit:
                raise make_error() from rejection
            raise make_error()  # noqa: B904

    return view


urlpatterns = [
    path("admin/", admin.site.urls),
    path("breakers/", include("cb_django.urls")),
    path("pay/", pay),
    path("pay-async/", pay_async),
    path("sdk/", wrapping(RuntimeError)),
    path("bug/", wrapping(KeyError, explicit=False)),
    path("gone/", wrapping(Http404)),
]
