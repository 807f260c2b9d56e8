import os
import secrets
import time
from decimal import Decimal

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from cb_core import Parked, RejectedError
from cb_django import breakers
from example_project import environment
from example_project.shop import currency, suppliers
from example_project.upstream import MODES


def front(request: HttpRequest) -> HttpResponse:
    started = time.monotonic()
    picks = suppliers.recommendations()
    try:
        delivery = suppliers.delivery_price()
    except Exception:  # This worker has never had a price.
        delivery = None
    context = {
        "picks": picks,
        "delivery": delivery,
        "dollars": currency.dollars_per_euro(),
        "milliseconds": round((time.monotonic() - started) * 1000),
        "worker": os.getpid(),
        "statuses": [
            breakers.get(name).status() for name in ("recommendations", "delivery", "payments")
        ],
        "upstream": suppliers.call("GET", "/mode"),
        "mailed": suppliers.call("GET", "/mailed"),
        "parked": sum(each.waiting for each in breakers.control.backlog("mail")),
        "service_url": environment.SERVICE_URL,
    }
    return render(request, "shop/front.html", context)


def checkout(request: HttpRequest) -> HttpResponse:
    # A GET, so that the demo's traffic and a reload can "pay". Nothing is bought.
    try:
        suppliers.charge()
    except RejectedError:
        raise  # Nothing was sent. The middleware answers 503.
    except Exception:  # The provider's error, or one that a rehearsal injected.
        return render(request, "shop/checkout.html", {"paid": False}, status=402)
    return render(request, "shop/checkout.html", {"paid": True, "worker": os.getpid()})


def order(request: HttpRequest) -> HttpResponse:
    number = secrets.token_hex(3)
    is_parked = isinstance(suppliers.confirm(number, total=Decimal("19.90")), Parked)
    return render(request, "shop/order.html", {"number": number, "is_parked": is_parked})


def reviews(request: HttpRequest) -> HttpResponse:
    # No timeout, and no breaker in the code. `OUTGOING` keeps a hang to half of the workers.
    response = suppliers.session.get(f"{environment.UPSTREAM_URL}/reviews")
    return render(request, "shop/reviews.html", {"reviews": response.ok and response.json()})


@require_POST
def set_upstream(request: HttpRequest) -> HttpResponse:
    mode = request.POST.get("mode")
    if mode not in MODES:
        return HttpResponseBadRequest("Unknown mode.")
    suppliers.call("POST", f"/mode/{mode}")
    return redirect("front")
