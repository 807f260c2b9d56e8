"""One request as a call: its attempts, what may be sent again, and what `last_good` keeps."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import requests
from requests import PreparedRequest, Response
from requests.structures import CaseInsensitiveDict

from cb_core.calls import admission
from cb_core.calls.call import Call
from cb_core.errors import ConfigError, RejectedError
from cb_core.guards.last_good import Entry, Found, LastGood
from cb_core.guards.retry import retry_after
from cb_core.requests import body
from cb_core.requests.deadline import Deadline
from cb_core.runtime import permit as permits
from cb_core.runtime.options import Answer, CallOptions
from cb_core.runtime.permit import Permit, Stream
from cb_core.runtime.state import BreakerState
from cb_core.runtime.worker import Worker

READS = ("GET", "HEAD", "OPTIONS")
IDEMPOTENT = (*READS, "PUT", "DELETE", "TRACE")


@dataclass(slots=True)
class Site:
    _worker: Worker
    _own: BreakerState
    _options: CallOptions

    def _cell(self) -> BreakerState:
        return self._own

    def _pass(self) -> Permit:
        if permit := permits.from_lane(self._own.lane, self._options):
            return permit
        self._worker.sync.wait(self._worker.wants_lease(self._own.name, self._options.probe))
        return permits.admit(self._own, self._options)

    async def _pass_async(self) -> Permit:
        return self._pass()


class Exchange(Call):
    def __init__(
        self,
        site: Site,
        transmit: Callable[[Deadline | None], Response],
        request: PreparedRequest,
        stream: bool,
        credentials: object,
    ) -> None:
        super().__init__(site, transmit, (request,), {})
        self._request = request
        self._stream = stream
        self._credentials = credentials  # What says who is asking, besides the request.
        self._response: Response | None = None  # The last attempt's.

    def send(self) -> Response:
        try:
            response: Response = self.run()
        except RejectedError as error:
            if not self._is_refused_redirect(error):
                raise
        else:
            is_real = response is self._response
            return response if is_real else _completed(response, self._request)
        # Not a rejection, and not chained to one: that would say that nothing ran.
        name = self._site._cell().name
        raise requests.ConnectionError(
            f"The request was sent, but breaker {name!r} refused its redirect."
        )

    def _admit(self) -> Permit:
        return admission.seat(self._site._pass())

    def _attempt(self, permit: Permit) -> Response:
        seconds = permit._cell.policy.timeout
        deadline, stream = Deadline(seconds) if seconds else None, Stream(permit)
        with stream:
            try:
                response = self._exchange(permit, deadline)
            except Exception as error:
                if deadline and deadline.has_passed():
                    raise permit._timed_out(deadline.seconds) from error
                raise
        is_watched = stream.permit._unsettled or deadline
        if not (is_watched and body.watch(response.raw, stream, deadline)):
            stream.permit.success()
        return response

    def _exchange(self, permit: Permit, deadline: Deadline | None) -> Response:
        if self._retries:
            self._prepare_again()
        response: Response = self._fn(deadline)
        self._response = response
        is_write = self._request.method not in READS
        if is_write and response.is_redirect and not _redirects(self._request):
            self._request.register_hook("response", _Redirected(id(self._request)))

        failed = response.status_code in permit._cell.policy.failure_statuses
        if failed:
            permit._fail(None, f"HTTP {response.status_code}", retry_after(response))
        # A session forgives a redirect's broken body, so that is not ours to raise.
        if not (self._stream or response.is_redirect) and (permit._slot or not failed):
            _ = response.content  # Otherwise a cut body would raise after we had counted a success.
        return response if failed else permit._returned(response)

    # Retries.

    def _may_repeat(self) -> bool:
        request = self._request
        is_whole = isinstance(request.body, bytes | str | None)
        can_rewind = isinstance(request._body_position, int) and hasattr(request.body, "seek")
        return request.method in IDEMPOTENT and (is_whole or can_rewind)

    def _is_bad(self, permit: Permit, outcome: object) -> bool:
        # No outage, but the server has said when to come back.
        is_throttled = isinstance(outcome, Response) and outcome.status_code == 429
        return permit._failed or (is_throttled and retry_after(outcome) > 0)

    def _prepare_again(self) -> None:
        if self._response is not None:
            self._response.close()
        if not isinstance(self._request.body, bytes | str | None):
            requests.utils.rewind_body(self._request)

    # Fallbacks.

    def _is_refused_redirect(self, error: BaseException) -> bool:
        is_ours = self._permit is None and isinstance(error, RejectedError)
        return is_ours and _redirects(self._request) not in ([], [id(self._request)])

    def _fallback(self, error: BaseException) -> Answer | None:
        return None if self._is_refused_redirect(error) else super()._fallback(error)

    def _entry(self, last_good: LastGood) -> Entry | None:
        request = self._request
        if self._stream or request.method not in READS:
            return None
        source = (request.method, self._credentials)
        if last_good.key:
            return self._entry_for(last_good, source, (request,))
        headers = frozenset(request.headers.lower_items())
        return self._entry_for(last_good, source, (request.url, headers, request.body))

    def _to_keep(self, result: Response) -> Found:
        if not (super()._to_keep(result) and 200 <= result.status_code < 300):
            return None
        # Not the response itself, which holds the request and so its credentials.
        headers = {k: v for k, v in result.headers.items() if k.lower() != "set-cookie"}
        fields = (result.status_code, result.reason, headers, result.encoding, result.content)
        return ((*fields, self._time()),)

    def _from_kept(self, kept: Any) -> Response:
        if self._response is not None:
            self._response.close()
        response = Response()
        response.status_code, response.reason, headers, response.encoding, content, at = kept
        response.headers, response.raw = CaseInsensitiveDict(headers), io.BytesIO(content)
        response.headers["Breakerboard-Age"] = str(max(0, round(self._time() - at)))
        return response

    def _time(self) -> float:
        return self._site._cell().around.clock.time()


@dataclass(frozen=True)
class _Redirected:
    """A hook that only marks a write. The copies that follow its redirects share its hooks."""

    request: int

    def __call__(self, response: Response, **kwargs: Any) -> None:
        return None


def _redirects(request: PreparedRequest) -> list[int]:
    return [hook.request for hook in request.hooks["response"] if isinstance(hook, _Redirected)]


def _completed(response: Any, request: PreparedRequest) -> Response:
    if not isinstance(response, Response):
        raise ConfigError(
            f"An adapter's fallback must return a requests.Response, not {type(response).__name__}."
        )
    response.request = response.request or request
    response.url = response.url or request.url or ""
    return response
