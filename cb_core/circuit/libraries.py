"""What other libraries' exceptions and results mean.

Libraries are recognised by the names of their classes, so that none has to be imported.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from cb_core.errors import RejectedError
from cb_core.util import values
from cb_core.util.queries import TimedQueryError

_DJANGO_STATUSES = {
    "django.http.response.Http404": 404,
    "django.core.exceptions.PermissionDenied": 403,
    "django.core.exceptions.BadRequest": 400,
    "django.core.exceptions.SuspiciousOperation": 400,
    "django.http.multipartparser.MultiPartParserError": 400,
}
# Their status is this program's answer to its own client, and says nothing of a dependency.
_OWN_ANSWERS = {
    *_DJANGO_STATUSES,
    "rest_framework.exceptions.APIException",
    "starlette.exceptions.HTTPException",
    "werkzeug.exceptions.HTTPException",
}
# Elsewhere `code` and `status` may mean anything, such as a database's error number.
_STATUS_ATTRIBUTES = {
    "werkzeug.exceptions.HTTPException": "code",
    "urllib.error.HTTPError": "code",
    "google.api_core.exceptions.GoogleAPICallError": "code",
    "aiohttp.client_exceptions.ClientResponseError": "status",
}
# A client that has one class for every status.
_ANY_STATUS = {
    "aiohttp.client_exceptions.ClientResponseError",
    "botocore.exceptions.ClientError",
    "grpc.RpcError",
    "httpx.HTTPStatusError",
    "httpx2.HTTPStatusError",
    "requests.exceptions.HTTPError",
    "urllib.error.HTTPError",
}
# The HTTP status that each of gRPC's stands for, as google.rpc.Code defines them.
_GRPC_STATUSES = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    **dict.fromkeys(("ALREADY_EXISTS", "ABORTED"), 409),
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    **dict.fromkeys(("UNKNOWN", "INTERNAL", "DATA_LOSS"), 500),
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_ABORTED_UPLOADS = {
    "django.http.request.UnreadablePostError",
    "werkzeug.exceptions.ClientDisconnected",
}
_STARLETTES_DISCONNECT = "starlette.requests.ClientDisconnect"
# The request never left, because this process's own connection pool had no room for it.
_OWN_POOL = {
    "httpx.PoolTimeout",
    "httpx2.PoolTimeout",
    "urllib3.exceptions.ClosedPoolError",
    "urllib3.exceptions.EmptyPoolError",
}
# How `requests` begins the plain OSError for a `cert=` or `verify=` file that is missing.
_MISSING_FILES = ("Could not find the TLS ", "Could not find a suitable TLS ")
_REDIRECT_LOOPS = {"requests.exceptions.TooManyRedirects"}
_SMTP_REFUSALS = {
    "smtplib.SMTPAuthenticationError",
    "smtplib.SMTPDataError",
    "smtplib.SMTPSenderRefused",
}
_SMTP_SHUTTING_DOWN = 421
_TASK_CONTROL = "celery.exceptions.TaskPredicate"
_NOT_THE_DEPENDENCYS = {
    *(*_ABORTED_UPLOADS, _STARLETTES_DISCONNECT, *_OWN_POOL, _TASK_CONTROL),
    f"{TimedQueryError.__module__}.{TimedQueryError.__name__}",
}
_DEEPEST_CAUSE = 5


def lineage(thing: object) -> frozenset[str]:
    """Return the full names of its class and of that class's bases."""
    try:
        return _class_names(type(thing).__mro__)
    except TypeError:  # A metaclass can make a class unhashable.
        return _class_names.__wrapped__(type(thing).__mro__)


@lru_cache(256)
def _class_names(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(f"{each.__module__}.{each.__name__}" for each in classes)


def causes(error: BaseException) -> list[BaseException]:
    """Return the error, and then those that it was raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < _DEEPEST_CAUSE:
        chain.append(cause)
    return chain


def wrapped_errors(error: BaseException) -> list[BaseException]:
    """Return the error, the one that it wraps, and so on down to the root cause."""
    chain = [error]
    for outer in chain:  # It grows by one cause at a time.
        members = outer.exceptions if isinstance(outer, BaseExceptionGroup) else ()
        for inner in (outer.__cause__, peek(outer, "reason"), *outer.args, *members):
            if isinstance(inner, BaseException) and id(inner) not in map(id, chain):
                chain.append(inner)
                break
    return chain


class Clues(NamedTuple):
    """What an exception shows of a call. A failure is examined once, and then judged from these."""

    chain: list[BaseException]  # As `wrapped_errors` gives it.
    status: int | None  # As `error_status` gives it.
    is_passing_through: bool  # A rejection, a refused query, an aborted upload or a task's control.
    is_own_fault: bool  # This process kept the request from leaving.


def examine(error: BaseException, *, as_if_sent: bool = False) -> Clues:
    """With `as_if_sent`, a client's rejection is taken for the connection error that it also is."""
    is_passing = not as_if_sent and as_rejection(error) is not None
    chain, is_own_fault = wrapped_errors(error), False
    for depth, each in enumerate(chain):
        if lineage(each).isdisjoint(_NOT_THE_DEPENDENCYS) and type(each) is not OSError:
            continue
        is_a_cause = id(each) in map(id, causes(error))  # An SDK may have wrapped it.
        is_own_fault |= is_a_cause and _is_own_fault(each)
        is_passing |= _is_aborted_upload(each) or (is_a_cause and isinstance(each, TimedQueryError))
        is_passing |= depth == 0 and _TASK_CONTROL in lineage(each)
    return Clues(chain, error_status(error), is_passing, is_own_fault)


def peek(holder: object, name: str) -> object:
    try:
        if isinstance(holder, BaseException) or not isinstance(holder, Mapping):
            return getattr(holder, name, None)
        return holder.get(name)
    except Exception:
        return None  # Some clients' properties raise when there was no response.


# Celery.


def is_abort(error: object) -> bool:
    """Tell whether it is an order to stop, although it is an `Exception`."""
    return "billiard.exceptions.SoftTimeLimitExceeded" in lineage(error)


# HTTP.


def own_status(error: BaseException) -> int | None:
    """Return the HTTP status that the exception itself stands for."""
    status, attributes = _where_to_find_status(lineage(error))
    for attribute in attributes:
        if (found := peek(error, attribute)) is not None:
            status = status or _status(found)
    return status


@lru_cache(256)
def _where_to_find_status(names: frozenset[str]) -> tuple[int | None, list[str]]:
    """Return the status that a class always means, and the attributes that may hold one."""
    fixed = next((_DJANGO_STATUSES[name] for name in names & _DJANGO_STATUSES.keys()), None)
    special = [_STATUS_ATTRIBUTES[name] for name in names & _STATUS_ATTRIBUTES.keys()]
    return fixed, ["status_code", "http_status", *special]


def error_status(error: BaseException) -> int | None:
    """Return the HTTP status of the exception, or else of the response that it carries."""
    if status := own_status(error) or _grpc_status(error):
        return status
    response = peek(error, "response")
    if response is None or not _REDIRECT_LOOPS.isdisjoint(lineage(error)):
        return None
    if isinstance(response, Mapping):  # botocore
        return _status(peek(peek(response, "ResponseMetadata"), "HTTPStatusCode"))
    return _status(peek(response, "status_code"))


def _grpc_status(error: BaseException) -> int | None:
    code = peek(error, "code") if "grpc.RpcError" in lineage(error) else None
    return _GRPC_STATUSES.get(str(peek(code(), "name"))) if callable(code) else None


def response_status(result: object) -> int | None:
    """Return the status of any HTTP client's response, or None for another kind of result."""
    if isinstance(result, Mapping) or peek(result, "headers") is None:
        return None
    return _status(peek(result, "status_code")) or _status(peek(result, "status"))


def _status(value: object) -> int | None:
    return value if isinstance(value, int) and 100 <= value <= 599 else None


def is_own_answer(error: BaseException) -> bool:
    return not _OWN_ANSWERS.isdisjoint(lineage(error))


def carries_a_reply(error: BaseException) -> bool:
    if is_own_answer(error):
        return False
    has_http = any(peek(error, name) is not None for name in ("response", "headers"))
    return has_http or bool(_grpc_status(error)) or is_refused_mail(error)


def stands_for_any_status(kind: type) -> bool:
    return f"{kind.__module__}.{kind.__name__}" in _ANY_STATUS


def _is_own_fault(error: BaseException) -> bool:
    is_missing_file = type(error) is OSError and str(error).startswith(_MISSING_FILES)
    return is_missing_file or not _OWN_POOL.isdisjoint(lineage(error))


def _is_aborted_upload(error: BaseException) -> bool:
    """Tell whether this program's own client left."""
    names = lineage(error)
    is_disconnect = _STARLETTES_DISCONNECT in names and unmasked(error) is error
    return is_disconnect or not _ABORTED_UPLOADS.isdisjoint(names)


def unmasked(error: BaseException) -> BaseException:
    """Starlette takes any OSError in a streamed body for a disconnect. Return that OSError."""
    is_masked = _STARLETTES_DISCONNECT in lineage(error) and isinstance(error.__context__, OSError)
    return error.__context__ if is_masked and error.__context__ else error


def retry_after(outcome: object) -> float:
    """Return the seconds in the Retry-After of a response, or of an error that carries one."""
    if isinstance(outcome, BaseExceptionGroup):
        return max(map(retry_after, outcome.exceptions))
    for each in causes(outcome) if isinstance(outcome, BaseException) else [outcome]:
        with suppress(Exception):  # It has no such header, or a malformed one.
            if seconds := _seconds_asked(headers_of(each)):
                return seconds
    return 0.0


def headers_of(outcome: object) -> dict[str, str]:
    """Return a response's headers, or those of an error that carries one, by lower-case name."""
    found: list[Any] = [peek(outcome, "headers")]
    if (response := peek(outcome, "response")) is not None:
        botocore = peek(peek(response, "ResponseMetadata"), "HTTPHeaders")
        found += [peek(response, "headers"), botocore]
    named: dict[str, str] = {}
    for headers in filter(lambda each: each is not None, reversed(found)):
        with suppress(Exception):  # It may be any object.
            named |= {str(key).lower(): str(value).strip() for key, value in headers.items()}
    return named


def _seconds_asked(named: Mapping[str, str]) -> float:
    with suppress(ValueError):
        return max(0.0, values.number(named["retry-after"]))
    now = datetime.now(UTC)
    with suppress(KeyError, ValueError):  # By the server's own clock, where it gives that.
        now = _http_date(named["date"])
    return max(0.0, (_http_date(named["retry-after"]) - now).total_seconds())


def _http_date(text: str) -> datetime:
    from email.utils import parsedate_to_datetime  # It is slow to import, and dates are rare.

    date = parsedate_to_datetime(text)
    return date if date.tzinfo else date.replace(tzinfo=UTC)  # The asctime form names no zone.


# Mail.


def is_refused_mail(error: BaseException) -> bool:
    """Tell whether a working SMTP server refused this message, as HTTP would with a 4xx."""
    names = lineage(error)
    if "smtplib.SMTPRecipientsRefused" in names:
        replies = peek(error, "recipients")
        codes = [reply[0] for reply in replies.values()] if isinstance(replies, Mapping) else []
        return _SMTP_SHUTTING_DOWN not in codes
    if _SMTP_REFUSALS.isdisjoint(names):
        return False
    code = peek(error, "smtp_code")
    return isinstance(code, int) and code >= 500


_MOST_WRAPPERS = 20  # Around a rejection.


def find_rejection(error: BaseException, *, implicit: bool = False) -> RejectedError | None:
    """Return the rejection that `error` is or wraps, unless something may have run before it.

    With `implicit`, an error that was raised while a rejection was being handled also counts as
    wrapping it. A backup provider's failure looks the same, so the result then proves nothing.
    """
    rejection = _explanation(error, implicit, ())
    if rejection is None or _is_a_refused_fallback(rejection):
        return None
    if rejection is error:
        return rejection
    # tenacity's RetryError shows only how the last of its attempts ended.
    attempts = getattr(getattr(error, "last_attempt", None), "attempt_number", 1)
    return None if rejection._may_be_a_retry or attempts > 1 else rejection


def as_rejection(error: BaseException) -> RejectedError | None:
    """Return the rejection that wholly explains `error`, with no other fault beside it.

    It says why the call ended. Only `find_rejection` says that it is safe to make the call again.
    """
    return _explanation(error, False, ())


_REFUSED = "breakerboard_refused"  # On an error that must not be a rejection, since a write ran.


def mark_as_refused(error: Exception) -> Exception:
    setattr(error, _REFUSED, True)
    return error


def was_refused(error: BaseException) -> bool:
    """Tell whether a breaker refused the last request behind `error`, whatever ran before it."""
    is_marked = any(peek(each, _REFUSED) is True for each in (error, *_held_by(error)))
    return is_marked or as_rejection(error) is not None


def _explanation(
    error: BaseException, implicit: bool, wrappers: tuple[int, ...]
) -> RejectedError | None:
    if isinstance(error, RejectedError):
        return error
    held = _held_by(error)
    if implicit and not held and error.__context__:
        held = [error.__context__]
    if not held or id(error) in wrappers or len(wrappers) >= _MOST_WRAPPERS:
        return None
    wrappers = (*wrappers, id(error))
    found = [_explanation(each, implicit, wrappers) for each in {id(e): e for e in held}.values()]
    if None in found:
        return None
    # Another error that arose while the rejection was being handled is from work done after it.
    handled = error.__context__
    is_later = handled and handled not in held and _arose_during(handled, found[0])
    return None if is_later and not implicit else found[0]


def _held_by(error: BaseException) -> list[BaseException]:
    """Return the errors that this one was made from on purpose."""
    if isinstance(error, BaseExceptionGroup):
        return list(error.exceptions)
    named = getattr(error, "kwargs", None)  # botocore's arguments.
    # `raise ... from` hides the context. The cause that we give a fallback's error does not.
    cause = error.__cause__ if error.__suppress_context__ else None
    held = (*error.args, *(named.values() if isinstance(named, dict) else ()), cause)
    return [each for each in held if isinstance(each, BaseException)]


def _arose_during(error: BaseException, earlier: BaseException | None) -> bool:
    context = error.__context__
    for _ in range(_MOST_WRAPPERS):
        if context is None or context is earlier:
            break
        context = context.__context__
    return context is earlier


def _is_a_refused_fallback(rejection: RejectedError) -> bool:
    """Tell whether it refused a fallback that was answering a failure, and not a rejection."""
    answered = None if rejection.__suppress_context__ else rejection.__cause__
    return answered is not None and as_rejection(answered) is None


INJECTED_HEADER = "Breakerboard-Injected"  # On a response that a rehearsal made up.
_INJECTED = "breakerboard_injected"  # On an exception that a rehearsal caused.
any_is_injected = False  # Until one has that mark, no failure is searched for it.


def mark_as_injected(error: BaseException) -> None:
    """Tell the outer breakers that this exception reaches that a rehearsal caused it."""
    global any_is_injected
    any_is_injected = True
    with suppress(AttributeError):  # It may be frozen.
        setattr(error, _INJECTED, True)


def is_injected(error: BaseException) -> bool:
    return any(peek(each, _INJECTED) is True for each in wrapped_errors(error))


def is_made_up(response: object) -> bool:
    with suppress(Exception):  # It may be any object.
        return INJECTED_HEADER in response.headers  # type: ignore[attr-defined]
    return False
