"""What an answer means for `last_good`: whether it may be kept, and whether it ends the last."""

import io
import pickle
from typing import Any

from cb_core.circuit import libraries, outcomes
from cb_core.circuit.libraries import lineage
from cb_core.circuit.results import is_response
from cb_core.util.headers import Headers, lowered, values_of, words_in

_NO_NEWS = (304, 408, 425, 429)  # Like a 5xx, these say nothing against the last result.
_DENIALS = (401, 403, 404, 410)
_MISSING_ROWS = {"django.core.exceptions.ObjectDoesNotExist", "sqlalchemy.exc.NoResultFound"}
_WERKZEUG_HEADERS = "werkzeug.datastructures.headers.Headers"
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
    if _PAGES & lineage(body):
        given = rest[0] if rest and isinstance(rest[0], int) else None
        status = given or libraries.response_status(body) or 200
        headers = lowered(body.headers.items())
        if getattr(body, "cookies", None):  # Django and aiohttp hold them apart.
            headers.append(("set-cookie", ""))
    elif is_response(body):  # A client's. Its cookies go to no visitor.
        status = libraries.response_status(body) or 200
        headers = [pair for pair in lowered(body.headers.items()) if pair[0] != "set-cookie"]
    return status, headers + _as_headers(rest[-1] if rest else None)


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


class _Pickler(pickle.Pickler):
    met_a_response = False

    def reducer_override(self, value: object) -> Any:
        self.met_a_response = self.met_a_response or is_response(value)
        return NotImplemented
