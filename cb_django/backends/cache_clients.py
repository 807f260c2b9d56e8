"""Set up the clients behind a cache backend so that a breaker sees each of their failures."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from cb_core.calls.options import Errors
from cb_core.circuit.libraries import causes, lineage
from cb_core.outgoing.errors import error_types

_OUTAGES = {
    "builtins.OSError",
    "django.db.utils.InterfaceError",
    "django.db.utils.OperationalError",
    "pylibmc.Error",
    "pymemcache.exceptions.MemcacheUnexpectedCloseError",
    *(
        f"{package}.exceptions.{name}"
        for package in ("redis", "valkey")
        for name in (
            *("ConnectionError", "TimeoutError", "ReadOnlyError", "OutOfMemoryError"),
            "ClusterDownError",
        )
    ),
}
# Only their text tells these outages from a mistake in a command.
_REDIS_REFUSALS = re.compile(r"\b(MISCONF|NOREPLICAS|BUSY) ")
_OUTAGE_TEXTS = {
    "redis.exceptions.ResponseError": _REDIS_REFUSALS,
    "valkey.exceptions.ResponseError": _REDIS_REFUSALS,
    "pymemcache.exceptions.MemcacheError": re.compile("^All servers seem to be down"),
}
_PLAIN_ERRORS = error_types(globals(), "Cache", ConnectionError, TimeoutError)
# django-redis's connection pools for protected calls, by their time limit and then by URL.
_pools: defaultdict[float, dict[str, Any]] = defaultdict(dict)


def is_outage(error: BaseException) -> bool:
    """Other errors, such as a missing key or a value that cannot be pickled, are the caller's."""
    for each in causes(error):
        names = lineage(each)
        texts = [_OUTAGE_TEXTS[name] for name in names & _OUTAGE_TEXTS.keys()]
        if names & _OUTAGES or any(text.search(str(each)) for text in texts):
            return True
    return False


class Client:
    """One cache's backend, twice: `plain` as the project set it up, and `watched` for the breaker.

    They are the same object, unless a subclass has `options` to change.
    """

    hides_errors = False  # Whether the project told the backend to answer instead of raising,
    hidden_answer: object = None  # what it then answers to a write,
    also_hidden = ""  # and the class of errors that it hides besides outages.
    timeout_option = ""  # The one of its options that limits a wait for a reply.

    def __init__(
        self, kind: Any, location: Any, params: Mapping[str, Any], seconds: float | None
    ) -> None:
        self.plain = self.watched = kind(location, params)
        given = params.get("OPTIONS") or {}
        if (options := self.options(given, seconds)) != given:
            self.watched = kind(location, {**params, "OPTIONS": options})
        self.has_timeout = True if options.get(self.timeout_option) else None

    def options(self, given: Mapping[str, Any], seconds: float | None) -> Mapping[str, Any]:
        return given

    def rejections(self) -> Errors:
        """Return errors that the handlers for this client's own connection errors catch."""
        return _PLAIN_ERRORS

    def hide(self, error: Exception) -> bool:
        """Tell whether the plain backend would have hidden an error, and log it as that would."""
        return self.hides_errors and (is_outage(error) or self.also_hidden in lineage(error))

    def close(self, **kwargs: Any) -> None:
        self.plain.close(**kwargs)
        if self.watched is not self.plain:
            self.watched.close(**kwargs)


class _Redis(Client):
    timeout_option = "socket_timeout"

    def options(self, given: Mapping[str, Any], seconds: float | None) -> Mapping[str, Any]:
        return {**_limits(seconds, "socket_timeout", "socket_connect_timeout"), **given}

    def rejections(self) -> Errors:
        return _redis_errors()


class _DjangoRedis(_Redis):
    timeout_option = "SOCKET_TIMEOUT"
    also_hidden = "redis.exceptions.ResponseError"

    def options(self, given: Mapping[str, Any], seconds: float | None) -> Mapping[str, Any]:
        options = {**_limits(seconds, "SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT"), **given}
        if options != given:
            options["CONNECTION_FACTORY"] = f"{__name__}.with_own_pools"
            options["BREAKERBOARD"] = (given.get("CONNECTION_FACTORY"), seconds)
        self.hides_errors = bool(self.plain._ignore_exceptions)
        return {**options, "IGNORE_EXCEPTIONS": False} if self.hides_errors else options

    def hide(self, error: Exception) -> bool:
        if (is_hidden := super().hide(error)) and self.plain.logger:
            self.plain.logger.error("Exception ignored", exc_info=error)
        return is_hidden


class _PyMemcache(Client):
    timeout_option = "timeout"
    hidden_answer = False
    also_hidden = "pymemcache.exceptions.MemcacheError"

    def options(self, given: Mapping[str, Any], seconds: float | None) -> Mapping[str, Any]:
        self.hides_errors = bool(given.get("ignore_exc"))
        # For `retry_timeout` after a failure, it makes up answers without asking the server.
        options = {**given, "ignore_exc": False, "retry_timeout": -1}
        if len(self.plain.client_servers) == 1:
            options["retry_attempts"] = math.inf  # Or it gives its only server up for a minute.
        return {**_limits(seconds, "timeout", "connect_timeout"), **options}

    def close(self, **kwargs: Any) -> None:
        self.plain.close(**kwargs)
        # Its own `close` would count as a server's recovery, so no other would ever take over.
        for server in self.watched._cache.clients.values():
            server.close()


_CLIENTS: dict[str, type[Client]] = {
    "django.core.cache.backends.redis.RedisCache": _Redis,
    "django.core.cache.backends.memcached.PyMemcacheCache": _PyMemcache,
    "django_redis.cache.RedisCache": _DjangoRedis,
}


def client_for(kind: type) -> Callable[..., Client]:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((_CLIENTS[name] for name in names if name in _CLIENTS), Client)


def with_own_pools(options: Mapping[str, Any]) -> Any:
    """Make the project's django-redis connection factory, with pools that are only for us.

    A process otherwise has one pool for a URL, and our time limit would cut short a `BLPOP` on it.
    """
    from django_redis.pool import get_connection_factory  # type: ignore[import-untyped]

    path, seconds = options["BREAKERBOARD"]
    factory: Any = get_connection_factory(options={**options, "CONNECTION_FACTORY": path})
    factory._pools = _pools[seconds]
    return factory


def _limits(seconds: float | None, *names: str) -> dict[str, float]:
    return dict.fromkeys(names, seconds) if seconds else {}


@cache
def _redis_errors() -> Errors:
    import redis

    return error_types(globals(), "Redis", redis.ConnectionError, redis.TimeoutError)
