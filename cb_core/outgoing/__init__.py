"""Outgoing calls: a core, a module for each HTTP client, and `drivers` for other servers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Client(NamedTuple):
    """A library that `OUTGOING` can hook."""

    module: str  # Ours, which has a function `hooks` for it.
    schemes: Sequence[str] = ("",)  # It is hooked if a pattern has one of these. HTTP's is empty.


DATABASES = ("postgresql", "mysql")
# By the library's module. A framework adds its own.
CLIENTS = {
    "requests": Client(f"{__name__}.requests"),
    "urllib3": Client(f"{__name__}.urllib3"),
    "urllib.request": Client(f"{__name__}.urllib"),
    "httpx": Client(f"{__name__}.httpx"),
    "httpx2": Client(f"{__name__}.httpx"),
    "aiohttp": Client(f"{__name__}.aiohttp"),
    "redis": Client(f"{__name__}.drivers.redis", ["redis"]),
    "valkey": Client(f"{__name__}.drivers.redis", ["redis"]),
    "celery.app.base": Client(f"{__name__}.drivers.job_queues", ["redis"]),
    "smtplib": Client(f"{__name__}.drivers.smtplib", ["smtp"]),
    "sqlalchemy": Client(f"{__name__}.drivers.sqlalchemy", DATABASES),
}
