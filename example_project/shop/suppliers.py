"""The shop's two calls to the outside world."""

from typing import Any, NamedTuple

import requests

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
@breakers.protect("recommendations", fallback={Exception: bestsellers})
def recommendations() -> Picks:
    return Picks(call("GET", "/recommendations"))


# A payment has no stand-in. Its rejection reaches the middleware, which answers 503.
@breakers.protect("payments")
def charge() -> None:
    call("POST", "/charge")


def call(method: str, path: str) -> Any:
    response = session.request(method, environment.UPSTREAM_URL + path, timeout=1)
    response.raise_for_status()
    return response.json()
