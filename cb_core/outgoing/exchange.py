"""One request as a call: its attempts, what may be sent again, and what `last_good` keeps."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from typing import Any

from cb_core.calls.admission import CallSite, apply_fault
from cb_core.calls.call import Call, awaited
from cb_core.calls.last_good import Entry
from cb_core.calls.options import Answer
from cb_core.calls.permit import CallPermit, Stream
from cb_core.calls.timeout import AsyncTimeout, make_job, on_a_thread
from cb_core.circuit.declaration import RETRIES, TIMEOUT
from cb_core.circuit.libraries import response_status
from cb_core.errors import CallTimeoutError, ConfigError, RejectedError
from cb_core.fleet.settings import Fault
from cb_core.outgoing import writes
from cb_core.outgoing.body import Body
from cb_core.outgoing.errors import last_status
from cb_core.outgoing.keeping import Keeping
from cb_core.outgoing.request import IDEMPOTENT, READS, REDIRECTS, Reply, Request, sending
from cb_core.outgoing.time_limit import TimeLimit
from cb_core.util.event_loops import AWAITING, BLOCKING, finish
from cb_core.util.logs import log_bug

# Where a client does not say whether its caller streams, these are taken to have no end,
_ENDLESS = ("text/event-stream", "application/x-ndjson", "application/jsonl", "multipart/x-mixed")
_SMALL = 2**20  # and a body of up to this many bytes is fetched so that it can be retried.
# The client itself goes on from these. It may need the socket, and may ignore a broken body.
_INTERIM = (101, *REDIRECTS, 401, 407)


def transmit(request: Request, limit: TimeLimit | None, permit: CallPermit | None) -> Any:
    token = sending.set(request)
    try:
        return request.send(limit)
    except Exception as error:
        if permit and not (limit and limit.explains(error)):
            excuse(request, error, permit)
        raise
    finally:
        sending.reset(token)


async def transmit_async(
    request: Request, limit: TimeLimit | None, permit: CallPermit | None
) -> Any:
    outer = sending.get()
    sending.set(request)
    try:
        return await request.send(limit)
    except BaseException as error:
        if permit and request.has_timed_out():
            permit.raised(TimeoutError())
        elif permit:
            excuse(request, error, permit)
        raise
    finally:
        sending.set(outer)  # Not a token's reset: the collector may close it in another context.


def judge_head(request: Request, response: Any, permit: CallPermit) -> None:
    try:
        status = request.status(response)
        if status < 300 and status not in permit.policy.failure_statuses:
            return
        is_write = request.method not in READS or request.follows_a_write
        if is_write and status in REDIRECTS and "location" in response.headers:
            writes.expect_redirect(request.url, response.headers["location"])
        permit.responded(response, recovers=True)
    except Exception as error:
        permit.ignore()
        log_bug("The request is not counted: judging its response", error)


def excuse(request: Request, error: BaseException, permit: CallPermit) -> None:
    """Settle the attempt if the error that ended its sending is no failure of the host."""
    try:
        # urllib3 raises when its retries run out, also for a status such as 429.
        status = last_status(error)
        if status and not (status in permit.policy.failure_statuses or permit.options.failures):
            permit.success()
        elif request.is_own_doing(error) or request.will_be_repeated(error):
            permit.ignore()
    except Exception as bug:
        permit.ignore()
        log_bug("The request is not counted: judging its error", bug)


def watch(request: Request, response: Any, body: Body) -> Any:
    try:
        return request.watch(response, body)
    except Exception as error:
        body.permit.ignore()
        log_bug("The request is not counted: watching its response", error)
        return response


class Exchange(Call):
    def __init__(self, site: CallSite, request: Request) -> None:
        super().__init__(site, request.send, (request.native,), {})
        self._request = request
        self._can_resend = request.can_resend()  # Before a file's position moves.
        self._response: Any = None  # The last attempt's,
        self._whole: Any = None  # and the same with its body, if that was fetched.

    def send(self) -> Any:
        try:
            response = self.run()
        except RejectedError as error:
            if not self._is_refused_redirect(error):
                raise
        else:
            if response is self._response:
                return response
            self._drop_response()
            return self._from_fallback(response)
        raise self._refused_redirect()

    async def send_async(self) -> Any:
        try:
            response = await self.run_async()
        except RejectedError as error:
            if not self._is_refused_redirect(error):
                raise
        except BaseException:  # Such as a cancellation in the pause before a retry.
            await awaited(self._drop_response())
            raise
        else:
            if response is self._response:
                return response
            await awaited(self._drop_response())
            return self._from_fallback(response)
        raise self._refused_redirect()

    # One attempt.

    def run_attempt(self, permit: CallPermit) -> Any:
        if permit.fault:
            self._drop_response()
            finish(apply_fault(BLOCKING, permit, self._patience(permit), self._injected_error))
        limit, stream = self._limit(permit), Stream(permit)
        # Unless its caller streams, the call lasts until the client has read the whole body.
        stream.has_begun = self._request.is_streamed is False
        with stream, _as_timeout(permit, limit):
            self._drop_response()
            self._response = self._transmit(permit, limit)
            judge_head(self._request, self._response, permit)
            if self._wants_body(permit):
                self._whole = self._request.read(self._response, limit)
            self._judge_whole(permit)
        return self._watch(stream.permit, limit)

    async def run_attempt_async(self, permit: CallPermit) -> Any:
        if permit.fault:
            await awaited(self._drop_response())
            await apply_fault(AWAITING, permit, self._patience(permit), self._injected_error)
        limit, stream = self._limit(permit), Stream(permit)
        timeout: AbstractAsyncContextManager[None] = (
            AsyncTimeout(permit) if limit else nullcontext()
        )
        with stream, _as_timeout(permit, limit):
            async with timeout:
                await awaited(self._drop_response())
                self._response = await self._transmit_async(permit, limit)
                judge_head(self._request, self._response, permit)
                if self._wants_body(permit):
                    self._whole = await self._request.read(self._response, limit)
            self._judge_whole(permit)
        return self._watch(stream.permit, limit)

    async def _transmit_async(self, permit: CallPermit, limit: TimeLimit | None) -> Any:
        if permit.fault and isinstance(permit.fault.error, int):
            return self._injected_response(permit.fault.error)
        return await transmit_async(self._request, limit, permit)

    def _limit(self, permit: CallPermit) -> TimeLimit | None:
        seconds = self.can_time_out() and permit.time_limit()
        return TimeLimit(seconds) if seconds else None

    def _transmit(self, permit: CallPermit, limit: TimeLimit | None) -> Any:
        request = self._request
        if permit.fault and isinstance(permit.fault.error, int):
            return self._injected_response(permit.fault.error)
        if self.retries:
            request.rewind()
        if not (limit and permit.needs_thread):
            return transmit(request, limit, permit)
        arrived: list[Any] = []  # Popping is atomic, so one thread gets the response.
        is_wanted = True

        def close_if_late() -> None:
            with suppress(IndexError):
                if not is_wanted:
                    request.close(arrived.pop())

        def work() -> None:
            arrived.append(transmit(request, limit, None))
            close_if_late()

        try:
            on_a_thread(permit, make_job(work, limit.seconds), limit.seconds)
            return arrived.pop()
        finally:
            is_wanted = False
            close_if_late()

    def _wants_body(self, permit: CallPermit) -> bool:
        """Tell whether a guard needs the body now. If none does, the client reads it later."""
        is_streamed, headers = self._request.is_streamed, self._response.headers
        if is_streamed or self._request.status(self._response) in _INTERIM:
            return False
        if permit.failed:  # Its slot is freed as the attempt ends, so the wait must come first.
            return is_streamed is False and bool(permit.slot) and not self.options.only_watches
        if is_streamed is None and headers.get("content-type", "").lower().startswith(_ENDLESS):
            return False
        if self.options.is_failure or (self.options.last_good and self._request.method in READS):
            return True
        length = headers.get("content-length", "")
        is_small = length.isdecimal() and len(length) < 10 and int(length) <= _SMALL
        may_retry = permit.policy.retries and self.may_repeat(self._response)
        may_recover = bool(may_retry or isinstance(self.options.fallback, dict))
        return may_recover and (is_small or is_streamed is False)

    def _judge_whole(self, permit: CallPermit) -> None:
        if not permit.failed and self.options.is_failure:
            permit.returned(self._response if self._whole is None else self._whole, self.fn)

    def _watch(self, permit: CallPermit, limit: TimeLimit | None) -> Any:
        if self._whole is None and (permit.unsettled or limit):
            self._response = watch(self._request, self._response, Body(permit, limit))
        else:
            permit.success()
        return self._response

    def _drop_response(self) -> Any:
        response, self._response, self._whole = self._response, None, None
        return None if response is None else self._request.close(response)

    def can_time_out(self) -> bool:
        return TIMEOUT in self.options.named

    def times_out_on_a_thread(self) -> bool:
        return self._request.needs_thread and self._can_resend and self.can_time_out()

    # Rehearsals. A fault comes as the client's own error or response would.

    def _patience(self, permit: CallPermit) -> float | None:
        limits = (self.can_time_out() and permit.time_limit(), self._request.read_timeout())
        return min(filter(None, limits), default=None)

    def _injected_error(self, fault: Fault) -> Exception | None:
        if fault.error_type is TimeoutError:
            return self.options.errors.timeout(self.site.ref.name, fault.latency or 0)
        return self._request.broken(f"injected {fault.error}") if fault.error_type else None

    def _injected_response(self, status: int) -> Any:
        headers = {"Content-Length": "0", "Breakerboard-Injected": "true"}
        return self._request.adopt(
            self._request.restore(Reply(status, "Injected", headers, None, b""))
        )

    # Retries.

    def may_repeat(self, outcome: object) -> bool:
        request = self._request
        error = outcome.__cause__ if isinstance(outcome, CallTimeoutError) else outcome
        never_left = isinstance(error, BaseException) and request.never_left(error)
        is_safe = request.method in IDEMPOTENT or never_left
        return is_safe and self._can_resend and RETRIES in self.options.named

    def deserves_retry(self, permit: CallPermit, outcome: object) -> bool:
        # A 429 is no failure, but is retried if it has Retry-After.
        is_throttled = outcome is self._response and response_status(outcome) == 429
        return permit.needs_recovery or (is_throttled and "retry-after" in self._response.headers)

    # Fallbacks.

    def _is_refused_redirect(self, error: BaseException) -> bool:
        is_ours = self.permit is None and isinstance(error, RejectedError)
        return is_ours and self._request.follows_a_write

    def _refused_redirect(self) -> Exception:
        """Not a rejection, and not chained to one: that would say that nothing ran."""
        name = self.site.state().name
        return self._request.broken(
            f"The request was sent, but breaker {name!r} refused its redirect or retry."
        )

    def choose_fallback(self, error: BaseException) -> Answer | None:
        return None if self._is_refused_redirect(error) else super().choose_fallback(error)

    def _from_fallback(self, response: Any) -> Any:
        kind = self._request.response_type
        if not isinstance(response, kind):
            package = kind.__module__.partition(".")[0]
            raise ConfigError(
                f"This fallback must return a {package}.{kind.__name__}, "
                f"not {type(response).__name__}."
            )
        return self._request.adopt(response)

    def place(self, entry: Entry) -> None:
        self._keeping = Keeping(entry, self._request, self.site.state().context.clock)

    def note_result(self, entry: Entry, result: Any) -> None:
        if self.has_run():
            is_failure = bool(self.permit and self.permit.failed)
            self._keeping.answered(result, self._whole, is_failure=is_failure)

    def note_error(self, entry: Entry, error: BaseException) -> None:
        if self._response is not None:  # Its body broke.
            self._keeping.answered(self._response, None, is_failure=True)
        elif self.retries or not self._request.never_left(error):
            self._keeping.unanswered()

    def from_cache(self, cached: Any) -> Any:
        return self._keeping.restore(cached)


@contextmanager
def _as_timeout(permit: CallPermit, limit: TimeLimit | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if limit and limit.explains(error):
            raise permit.timed_out(limit.seconds, own_wait=limit.own_wait) from error
        raise
