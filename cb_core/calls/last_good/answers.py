"""Read headers, results and errors: whether an answer may be kept, and whether it ends the last."""

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from cb_core.circuit import libraries, outcomes
from cb_core.circuit.libraries import lineage
from cb_core.circuit.outcomes import is_response

READS = ("GET", "HEAD", "OPTIONS")
_TRACING = {
    *("traceparent", "tracestate", "b3", "sentry-trace", "uber-trace-id", "newrelic"),
    *("elastic-apm-traceparent", "x-amzn-trace-id", "x-cloud-trace-context", "x-ot-span-context"),
    *("request-id", "x-request-id", "x-correlation-id"),
}
_TRACING_PREFIXES = ("x-b3-", "x-datadog-", "x-instana-", "ot-tracer-")

Headers = list[tuple[str, str]]  # The names are in lower case, and may repeat.


def lowered(headers: Iterable[tuple[Any, Any]]) -> Headers:
    return [(_text(name).lower(), _text(value)) for name, value in headers]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def values_of(headers: Headers, name: str) -> list[str]:
    return [value for each, value in headers if each == name]


def words_in(headers: Headers, name: str) -> set[str]:
    """Return the items of a header such as Vary or Cache-Control, without their arguments."""
    items = ",".join(values_of(headers, name)).lower().split(",")
    return {item.partition("=")[0].strip() for item in items} - {""}


def without_tracing(headers: Headers) -> frozenset[tuple[str, object]]:
    """Leave out the headers that tracing makes new for each request."""
    kept: dict[str, object] = {}
    for name, value in headers:
        if name not in _TRACING and not name.startswith(_TRACING_PREFIXES):
            kept[name] = (kept[name], value) if name in kept else value
    # Baggage may say who is asking, so only Sentry's part of it goes.
    if isinstance(baggage := kept.get("baggage"), str):
        items = [item.strip() for item in baggage.split(",")]
        kept["baggage"] = ",".join(item for item in items if not item.startswith("sentry-"))
    return frozenset((name, value) for name, value in kept.items() if value or name != "baggage")


_NO_NEWS = (304, 408, 425, 429)  # Like a 5xx, these say nothing against the last result.
_DENIALS = (401, 403, 404, 410)
_MISSING_ROWS = {"django.core.exceptions.ObjectDoesNotExist", "sqlalchemy.exc.NoResultFound"}
_WERKZEUG_HEADERS = "werkzeug.datastructures.headers.Headers"
_TEMPLATE_RESPONSE = "django.template.response.SimpleTemplateResponse"
_PAGES = {
    "aiohttp.web_response.StreamResponse",
    "django.http.response.HttpResponseBase",
    "starlette.responses.Response",
    "werkzeug.sansio.response.Response",
}


def is_withdrawal(status: int) -> bool:
    return 300 <= status < 500 and status not in _NO_NEWS


def withdraws(error: BaseException, *, is_failure: bool) -> bool:
    """Tell whether the error is an answer, such as "not found", and no sign of an outage."""
    for member in outcomes.members(error):
        for each in libraries.causes(member):
            if libraries.error_status(each) in _DENIALS or _MISSING_ROWS & lineage(each):
                return True
    if is_failure or not isinstance(error, Exception) or outcomes.is_passing_through(error):
        return False
    status = libraries.error_status(error)
    return status is None or is_withdrawal(status)


def head_of(result: Any) -> tuple[int, Headers]:
    """Return the status and headers of a function's result. Plain data has a 200 and none."""
    # A Flask view may return a tuple of a body, a status and headers.
    body, *rest = result if type(result) is tuple and len(result) in (2, 3) else [result]
    status, headers = 200, []
    given = _as_status(rest[0]) if rest else None
    if _PAGES & lineage(body):
        status = given or libraries.response_status(body) or 200
        headers = lowered(body.headers.items())
        if getattr(body, "cookies", None):  # Django and aiohttp hold them apart.
            headers.append(("set-cookie", ""))
    elif is_response(body):  # A client's. Its cookies go to no visitor.
        status = libraries.response_status(body) or 200
        headers = [pair for pair in lowered(body.headers.items()) if pair[0] != "set-cookie"]
    elif given and isinstance(body, str | bytes | dict | list) and _is_in_a_flask_request():
        status = given
    return status, headers + _as_headers(rest[-1] if rest else None)


def _as_status(given: object) -> int | None:
    if isinstance(given, str) and (code := given.partition(" ")[0]).isdecimal() and len(code) == 3:
        given = int(code)  # As in "502 Bad Gateway".
    return given if isinstance(given, int) and 100 <= given <= 599 else None


def _is_in_a_flask_request() -> bool:
    flask = sys.modules.get("flask")
    return bool(flask and flask.has_request_context())


def is_unrendered(result: Any) -> bool:
    """Django renders a `TemplateResponse`, or REST framework's, after the view has returned."""
    return _TEMPLATE_RESPONSE in lineage(result) and not result.is_rendered


def _as_headers(given: Any) -> Headers:
    if type(given) is dict or _WERKZEUG_HEADERS in lineage(given):
        given = list(given.items())
    pairs = [pair for pair in given if type(pair) is tuple] if type(given) is list else []
    return lowered(pair for pair in pairs if list(map(type, pair)) == [str, str])


def forbids_keeping(headers: Headers) -> bool:
    return "no-store" in words_in(headers, "cache-control") or "*" in words_in(headers, "vary")


def sets_a_cookie(headers: Headers) -> bool:
    return bool(values_of(headers, "set-cookie"))


def is_private(headers: Headers) -> bool:
    """Tell whether a response must stay out of a shared cache."""
    has_credentials = any(
        name.endswith(("authorization", "token", "api-key")) for name, _ in headers
    )
    return has_credentials or "private" in words_in(headers, "cache-control")


def pickled(result: object) -> tuple[bytes, bool]:
    """Also tell whether it holds a client's response, which has its request's credentials."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dump(result)
    return file.getvalue(), pickler.met_a_response


def unpickled(data: bytes) -> Any:
    result = pickle.loads(data)
    if _TEMPLATE_RESPONSE in lineage(result):  # Its pickle lacks these, which middleware may use.
        result.template_name, result.context_data = None, {}
    return result


class _Pickler(pickle.Pickler):
    met_a_response = False

    def reducer_override(self, value: object) -> Any:
        self.met_a_response = self.met_a_response or is_response(value)
        return NotImplemented
