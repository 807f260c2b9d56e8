"""Decide whether an exception is evidence against the dependency."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from cb_core.circuit.policy import Policy
from cb_core.errors import as_rejection

Matcher = tuple[type[BaseException], ...] | Callable[[Any], object]

# Libraries are recognised by the names of their classes, so that none has to be imported.
_DJANGO_STATUSES = {
    "django.http.response.Http404": 404,
    "django.core.exceptions.PermissionDenied": 403,
    "django.core.exceptions.BadRequest": 400,
    "django.core.exceptions.SuspiciousOperation": 400,
    "django.http.multipartparser.MultiPartParserError": 400,
}
# Elsewhere `code` and `status` may mean anything, such as a database's error number.
_STATUS_ATTRIBUTES = {
    "werkzeug.exceptions.HTTPException": "code",
    "urllib.error.HTTPError": "code",
    "aiohttp.client_exceptions.ClientResponseError": "status",
}
_CELERY_CONTROL = "celery.exceptions.TaskPredicate"
_CELERY_TIME_LIMIT = "billiard.exceptions.SoftTimeLimitExceeded"


def is_failure(
    error: BaseException,
    waited: float,
    policy: Policy,
    failures: Matcher | None,
    ignore: Matcher | None,
) -> bool:
    """Tell a failure from an ignored outcome. An error in a predicate propagates."""
    if isinstance(ignore, tuple) and isinstance(error, ignore):
        return False
    named = isinstance(failures, tuple) and type(error) in failures
    if not isinstance(error, Exception):
        # A generator is closed while its consumer is busy, not while it waits.
        hung = policy.hung_after is not None and waited >= policy.hung_after
        return named or (hung and not isinstance(error, GeneratorExit))
    if callable(ignore) and ignore(error):
        return False
    if not named and (as_rejection(error) or _CELERY_CONTROL in _lineage(error)):
        return False
    if callable(failures):
        return bool(failures(error))
    if failures is not None and not isinstance(error, failures):
        return False
    # Naming a class such as RateLimitError counts it. Naming a client's one error for every
    # status, such as requests.HTTPError, leaves the choice to `failure_statuses`.
    own = own_status(error)
    status = own or _response_status(error)
    return status is None or status in policy.failure_statuses or (named and own is not None)


def is_abort(error: object) -> bool:
    """Tell whether it is an order to stop, although it is an `Exception`."""
    return isinstance(error, Exception) and _CELERY_TIME_LIMIT in _lineage(error)


def own_status(error: BaseException) -> int | None:
    """Return the HTTP status that the exception itself stands for."""
    attributes = ["status_code", "http_status"]
    for name in _lineage(error):
        if name in _DJANGO_STATUSES:
            return _DJANGO_STATUSES[name]
        if name in _STATUS_ATTRIBUTES:
            attributes.append(_STATUS_ATTRIBUTES[name])
    for name in attributes:
        if status := _status(peek(error, name)):
            return status
    return None


def error_status(error: BaseException) -> int | None:
    """Return the HTTP status of the exception, or else of the response that it carries."""
    return own_status(error) or _response_status(error)


def _response_status(error: BaseException) -> int | None:
    if (response := peek(error, "response")) is None:
        return None
    if isinstance(response, Mapping):  # botocore
        return _status(peek(peek(response, "ResponseMetadata"), "HTTPStatusCode"))
    return _status(peek(response, "status_code"))


def _lineage(error: BaseException) -> tuple[str, ...]:
    return _class_names(type(error).__mro__)


@lru_cache(256)
def _class_names(classes: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(f"{each.__module__}.{each.__name__}" for each in classes)


def _status(value: object) -> int | None:
    return value if isinstance(value, int) and 100 <= value <= 599 else None


def peek(holder: object, name: str) -> object:
    try:
        if isinstance(holder, BaseException) or not isinstance(holder, Mapping):
            return getattr(holder, name, None)
        return holder.get(name)
    except Exception:
        return None  # Some clients' properties raise when there was no response.
