"""The shop's calls to the outside world."""

from typing import Any, NamedTuple

import requests

from cb_core import last_good
from cb_django import breakers
from example_project import environment

session = requests.Session()
session.trust_env = False  # No proxy: everything here is on loopback.


class Picks(NamedTuple):
    products: list[str]
    because: str = ""  # Why the fallback answered, if it did.


def bestsellers(error: Exception) -> Picks:
    return Picks(["English Breakfast", "Earl Grey"], because=type(error).__name__)


# A read: the fallback may answer failures as well as rejections.
@breakers.protect(
    "recommendations", timeout="500ms", priority="low", fallback={Exception: bestsellers}
)
def recommendations() -> Picks:
    return Picks(call("GET", "/recommendations"))


# A read that is safe to repeat, and whose last answer is good enough for a while.
@breakers.protect("delivery", timeout="500ms", retries=2, fallback=last_good(max_age="10m"))
def delivery_price() -> str:
    return str(call("GET", "/rates")["price"])


# A payment has no stand-in, and is never abandoned or repeated. However it hangs, it gets only two
# of the four workers. Its rejection reaches the middleware, which answers 503.
@breakers.protect("payments", max_concurrent=2, bulkhead="host", max_wait="200ms")
def charge() -> None:
    call("POST", "/charge")


def call(method: str, path: str) -> Any:
    response = session.request(method, environment.UPSTREAM_URL + path, timeout=1)
    response.raise_for_status()
    return response.json()
