"""The shop's calls to the outside world."""

from decimal import Decimal
from typing import Any, NamedTuple

import requests

from cb_core import RESTART, idempotency_key, last_good, park
from cb_django import breakers
from example_project import environment


def new_session() -> requests.Session:
    fresh = requests.Session()
    fresh.trust_env = False  # No proxy: everything here is on loopback.
    return fresh


session = new_session()
mailer = breakers.supervise(
    "mail session",
    start=new_session,
    stop=requests.Session.close,
    on={(requests.ConnectionError, requests.Timeout): RESTART},
    max_reset_timeout="10s",
)


class Picks(NamedTuple):
    products: list[str]
    because: str = ""  # Why the fallback answered, if it did.


def bestsellers(error: Exception) -> Picks:
    return Picks(["English Breakfast", "Earl Grey"], because=type(error).__name__)


# A read: the fallback may answer failures as well as rejections. When the upstream is overloaded,
# it gets as many calls as it can take.
@breakers.protect(
    "recommendations",
    timeout="1s",
    adaptive=True,
    priority="low",
    fallback={Exception: bestsellers},
)
def recommendations() -> Picks:
    return Picks(call("GET", "/recommendations"))


# A read that is safe to repeat, and whose last answer is good enough for everyone for a while.
@breakers.protect("delivery", timeout="500ms", retries=2, fallback=last_good("10m", shared=True))
def delivery_price() -> str:
    return str(call("GET", "/rates")["price"])


# A payment has no stand-in, and is never abandoned or repeated. However it hangs, it gets only two
# of the four workers. Its rejection reaches the middleware, which answers 503.
@breakers.protect("payments", max_concurrent=2, bulkhead="host", max_wait="200ms")
def charge() -> None:
    call("POST", "/charge")


# A write that can wait. In an outage it is stored, and the demo's replayer delivers it afterwards.
# The key lets the upstream drop a repeat.
@breakers.protect("mail", fallback={Exception: park})
def confirm(order: str, total: Decimal) -> None:
    with mailer.use() as client:
        client.post(
            f"{environment.UPSTREAM_URL}/mail",
            params={"order": order, "total": str(total)},
            headers={"Idempotency-Key": idempotency_key()},
            timeout=1,
        ).raise_for_status()
    return


def call(method: str, path: str) -> Any:
    response = session.request(method, environment.UPSTREAM_URL + path, timeout=1)
    response.raise_for_status()
    return response.json()
