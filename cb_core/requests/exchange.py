"""One request as a call: its attempts, what may be sent again, and what `last_good` keeps."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import requests
from requests import PreparedRequest, Response
from requests.structures import CaseInsensitiveDict

from cb_core.calls.call import Call
from cb_core.calls.site import CallSite
from cb_core.circuit.libraries import retry_after
from cb_core.errors import ConfigError, RejectedError
from cb_core.guards.last_good import Found, LastGood
from cb_core.http.tracing import without_tracing
from cb_core.requests import body, elapsed, errors
from cb_core.requests.deadline import SocketDeadline
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.options import Answer
from cb_core.runtime.stream import Stream

READS = ("GET", "HEAD", "OPTIONS")
IDEMPOTENT = (*READS, "PUT", "DELETE", "TRACE")


class Exchange(Call):
    def __init__(
        self,
        site: CallSite,
        transmit: Callable[[SocketDeadline | None], Response],
        request: PreparedRequest,
        stream: bool,
        credentials: object,
        sends_once: bool = False,
    ) -> None:
        super().__init__(site, transmit, (request,), {})
        self._request = request
        self._stream = stream
        self._credentials = credentials  # What identifies the caller, besides the request.
        self._sends_once = sends_once  # Nothing below us tries again by itself.
        self._body_start = _position(request.body)
        self._response: Response | None = None  # The last attempt's.

    def send(self) -> Response:
        try:
            response: Response = self.run()
        except RejectedError as error:
            if not self._is_refused_redirect(error):
                raise
        else:
            return (
                response if response is self._response else _from_fallback(response, self._request)
            )
        # Not a rejection, and not chained to one: that would say that nothing ran.
        name = self.site.state().name
        raise requests.ConnectionError(
            f"The request was sent, but breaker {name!r} refused its redirect."
        )

    def times_out_on_a_thread(self) -> bool:
        return False  # Each wait on the socket is limited instead.

    def run_attempt(self, attempt: Attempt) -> Response:
        seconds = attempt.time_limit()
        deadline, stream = SocketDeadline(seconds) if seconds else None, Stream(attempt)
        with stream:
            try:
                response = self._exchange(attempt, deadline)
            except Exception as error:
                if deadline and deadline.has_passed():
                    raise attempt.timed_out(
                        deadline.seconds, own_wait=deadline.pool_wait
                    ) from error
                raise
        if (stream.attempt.unsettled or deadline) and body.can_watch(response.raw):
            response.raw = body.WatchedBody(response.raw, stream, deadline)
        else:
            stream.attempt.success()
        return response

    def _exchange(self, attempt: Attempt, deadline: SocketDeadline | None) -> Response:
        if self.retries:
            self._prepare_retry()
        response: Response = self.fn(deadline)
        self._response = response
        is_write = self._request.method not in READS
        if is_write and response.is_redirect and not _redirects(self._request):
            self._request.register_hook("response", _Redirected(id(self._request)))

        attempt.responded(response, recovers=True)
        failed = attempt.failed
        # A session ignores a redirect's broken body, so it must not raise here either.
        if not (self._stream or response.is_redirect) and (attempt.slot or not failed):
            elapsed.read_body(self._request, response)  # A cut one must raise before it is counted.
        return response if failed else attempt.returned(response, self.fn)

    # Retries.

    def may_repeat(self, outcome: object) -> bool:
        request = self._request
        is_safe = request.method in IDEMPOTENT or (self._sends_once and errors.never_left(outcome))
        is_in_memory = isinstance(request.body, bytes | str | None)
        return is_safe and (is_in_memory or self._body_start is not None)

    def deserves_retry(self, attempt: Attempt, outcome: object) -> bool:
        # A 429 is no failure, but is retried if it has Retry-After.
        is_throttled = isinstance(outcome, Response) and outcome.status_code == 429
        return attempt.needs_recovery or (is_throttled and retry_after(outcome) > 0)

    def _prepare_retry(self) -> None:
        if self._response is not None:
            self._response.close()
        if self._body_start is not None:
            requests.utils.rewind_body(self._request)

    # Fallbacks.

    def _is_refused_redirect(self, error: BaseException) -> bool:
        is_ours = self.attempt is None and isinstance(error, RejectedError)
        return is_ours and _redirects(self._request) not in ([], [id(self._request)])

    def choose_fallback(self, error: BaseException) -> Answer | None:
        return None if self._is_refused_redirect(error) else super().choose_fallback(error)

    def cache_key(self, last_good: LastGood) -> tuple[object, tuple[Any, ...]] | None:
        request = self._request
        if self._stream or request.method not in READS:
            return None
        source = (request.method, self._credentials)
        if last_good.key:
            return source, (request,)
        return source, (request.url, without_tracing(request.headers.lower_items()), request.body)

    def to_cache(self, result: Response) -> Found:
        if not (super().to_cache(result) and 200 <= result.status_code < 300):
            return None
        # Not the response itself, which holds the request and so its credentials.
        headers = {k: v for k, v in result.headers.items() if k.lower() != "set-cookie"}
        fields = (result.status_code, result.reason, headers, result.encoding, result.content)
        return ((*fields, self._time()),)

    def from_cache(self, cached: Any) -> Response:
        if self._response is not None:
            self._response.close()
        response = Response()
        response.status_code, response.reason, headers, response.encoding, content, at = cached
        response.headers, response.raw = CaseInsensitiveDict(headers), io.BytesIO(content)
        response.headers["Breakerboard-Age"] = str(max(0, round(self._time() - at)))
        return response

    def _time(self) -> float:
        return self.site.state().context.clock.time()


@dataclass(frozen=True)
class _Redirected:
    """A hook that only marks a write. The copies that follow its redirects share its hooks."""

    request: int

    def __call__(self, response: Response, **kwargs: Any) -> None:
        return None


def _position(body: Any) -> int | None:
    """Return where a body that is a file stands, if `requests` can rewind it."""
    if hasattr(body, "seek") and hasattr(body, "__iter__"):
        with suppress(OSError, AttributeError):
            return int(body.tell())
    return None


def _redirects(request: PreparedRequest) -> list[int]:
    return [hook.request for hook in request.hooks["response"] if isinstance(hook, _Redirected)]


def _from_fallback(response: Any, request: PreparedRequest) -> Response:
    if not isinstance(response, Response):
        raise ConfigError(
            f"An adapter's fallback must return a requests.Response, not {type(response).__name__}."
        )
    response.request = response.request or request
    response.url = response.url or request.url or ""
    return response
