"""The options of each method. Each line that ends in `# mistake` must be an error."""

import os
from datetime import timedelta
from typing import Any, assert_type

import httpx
import requests
from urllib3 import Retry

import cb_django
from cb_core import Breaker, Registry, last_good, park
from cb_flask import CircuitBreakers

breakers = Registry()
flask_breakers = CircuitBreakers()
text = os.environ["VALUE"]


def price(order: int) -> int:
    return order


def correct(settings: dict[str, Any]) -> None:
    breakers.protect("a", timeout="2s", failure_rate="50%", retries="2", failure_threshold="auto")
    breakers.protect("a", timeout=text, retries=text, shadow=text, probe=text, rate_limit=text)
    breakers.protect("a", timeout=2, window=timedelta(minutes=1), failure_rate=0.5, deadline=None)
    breakers.protect("a", failure_statuses=[429, range(500, 600), "4xx"], bulkhead="host")
    breakers.protect("a", failures=OSError, ignore=(KeyError, "decimal.Inexact"), priority="low")
    breakers.protect("a", failures=lambda error: error.args, is_failure=lambda result: not result)
    breakers.protect("a", key=lambda shard, sql: shard)
    breakers.protect("a", fallback=park(name="b", max_age=None, lease="1m", order_by=None))
    breakers.protect("a", **settings)(price)(1).bit_length()
    assert_type(breakers.get("a", fallback=lambda error: None, retries=1), Breaker)
    breakers.get("a", fallback={OSError: lambda error: None, Exception: last_good("1m")})
    breakers.get("a", **settings)
    assert_type(breakers.wrap(httpx.Client(), "a", default_timeout=(3, "15s")), httpx.Client)
    breakers.wrap(requests.Session(), group="hooks", fallback=last_good("1m"))
    breakers.adapter("a", pool_maxsize=4, max_retries=Retry(2), default_timeout=None)
    breakers.aiohttp_middleware("a", timeout="2s")
    breakers.control.tune("a", failure_rate="50%", timeout=None, reason="sale")
    breakers.control.tune("a", **dict(os.environ))
    cb_django.breakers.protect("a", timeout="2s")
    flask_breakers.protect("a", timeout="2s")


def unpacked_options(settings: dict[str, Any]) -> None:
    breakers.protect("a", **settings)(price)("1")  # mistake


def mistyped_options() -> None:
    breakers.protect("a", timout="2s")  # mistake
    breakers.protect("a", fallback=park, retrys=2)  # mistake
    breakers.protect("a", fallback=park(max_attemps=3))  # mistake
    breakers.protect("a", fallback=last_good("1m", share=True))  # mistake
    breakers.get("a", treshold=3)  # mistake
    breakers.wrap(httpx.Client(), timout=2)  # mistake
    breakers.adapter(timout=2)  # mistake
    breakers.aiohttp_middleware(timout=2)  # mistake
    breakers.control.tune("a", failure_rat=0.5)  # mistake
    breakers.control.add("a", failure_rat=0.5)  # mistake
    cb_django.breakers.protect("a", timout="2s")  # mistake
    cb_django.breakers.control.tune("a", timout="2s")  # mistake
    flask_breakers.protect("a", timout="2s")  # mistake
    flask_breakers.get("a", timout="2s")  # mistake


def misplaced_options() -> None:
    breakers.get("a", key=lambda shard: shard)  # mistake
    breakers.get("a", fallback=park)  # mistake
    breakers.wrap(httpx.Client(), verify=False)  # mistake
    breakers.aiohttp_middleware(default_timeout=2)  # mistake
    breakers.control.tune("a", failures=OSError)  # mistake


def wrong_values() -> None:
    breakers.protect("a", retries=2.5)  # mistake
    breakers.protect("a", timeout=[2])  # mistake
    breakers.protect("a", window=None)  # mistake
    breakers.protect("a", rate_limit=100)  # mistake
    breakers.protect("a", priority="high")  # mistake
    breakers.protect("a", bulkhead=4)  # mistake
    breakers.protect("a", failures=OSError())  # mistake
    breakers.protect("a", is_failure=True)  # mistake
    breakers.protect("a", key="shard")  # mistake
    breakers.protect("a", fallback=0)  # mistake
    breakers.protect("a", fallback={OSError: 0})  # mistake
    breakers.protect("a", fallback=lambda: 0)  # mistake
    breakers.protect("a", fallback=park(max_attempts=None))  # mistake
    breakers.get("a", max_concurrent=1.5)  # mistake
    breakers.adapter(pool_maxsize="many")  # mistake
    breakers.control.tune("a", minimum_calls=None)  # mistake
