"""One request as a call: its attempts, what may be sent again, and what `last_good` keeps."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from cb_core.calls.admission import CallSite, apply_fault
from cb_core.calls.call import Call, awaited
from cb_core.calls.last_good import Entry
from cb_core.calls.last_good.answers import READS
from cb_core.calls.options import Answer
from cb_core.calls.permit import CallPermit, Stream
from cb_core.calls.runs import Sighting
from cb_core.calls.timeout import AsyncTimeout, make_job, on_a_thread
from cb_core.circuit.declaration import RETRIES, TIMEOUT
from cb_core.circuit.libraries import INJECTED_HEADER, mark_as_refused, response_status
from cb_core.errors import CallTimeoutError, ConfigError, RejectedError
from cb_core.fleet.settings import Fault
from cb_core.outgoing import endpoints, sdks
from cb_core.outgoing.body import Body, TimeLimit
from cb_core.outgoing.errors import last_status
from cb_core.outgoing.keeping import Keeping
from cb_core.outgoing.request import (
    IDEMPOTENT,
    REDIRECTS,
    Reply,
    Request,
    Write,
    sending,
)
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.logs import log_bug

# Where a client does not say whether its caller streams, these are taken to have no end,
_ENDLESS = ("text/event-stream", "application/x-ndjson", "application/jsonl", "multipart/x-mixed")
_SMALL = 2**20  # and a body of up to this many bytes is fetched so that it can be retried.
# The client itself goes on from these. It may need the socket, and may ignore a broken body.
_INTERIM = (101, *REDIRECTS, 401, 407)


def transmit(request: Request, limit: TimeLimit | None, permit: CallPermit | None) -> Any:
    token = sending.set(request)
    try:
        if limit is None or request.needs_thread:
            return request.send(limit)
        with limit.applied():
            return request.send(limit)
    except Exception as error:
        if permit and not (limit and limit.explains(error)):
            _judge_error(request, error, permit)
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
        if permit:
            _judge_error(request, error, permit)
        raise
    finally:
        sending.set(outer)  # Not a token's reset: the collector may close it in another context.


def judge_head(request: Request, response: Any, permit: CallPermit) -> None:
    try:
        status = request.status(response)
        has_failed = status in permit.policy.failure_statuses
        if not permit.fault:
            endpoints.note(request, permit, has_failed=has_failed)
        if status < 300 and not (has_failed or permit.policy.rate_limit):
            return
        request.note_redirect(response)
        permit.responded(response, recovers=True)
    except Exception as error:
        permit.ignore()
        log_bug("The request is not counted: judging its response", error)


def _judge_error(request: Request, error: BaseException, permit: CallPermit) -> None:
    """Settle the attempt if the error that ended its sending is not what it seems."""
    try:
        # urllib3 raises when its retries run out, also for a status such as 429.
        status = last_status(error)
        if status and not (status in permit.policy.failure_statuses or permit.options.failures):
            permit.note_quota(error, is_429=status == 429)
            permit.success()
        elif request.has_timed_out(error):
            permit.raised(TimeoutError())
        elif request.is_excused(error):
            permit.ignore()
    except Exception as bug:
        permit.ignore()
        log_bug("The request is not counted: judging its error", bug)


def watch(request: Request, response: Any, permit: CallPermit, limit: TimeLimit | None) -> None:
    body = Body(permit, limit)
    try:
        request.watch(response, body)
    except Exception as error:
        permit.ignore()
        log_bug("The request is not counted: watching its response", error)


def note_timeout(request: Request, sighting: Sighting) -> None:
    with suppress(Exception):  # A timeout that cannot be read is the client's to refuse.
        sighting.note_timeout(request.has_timeout())


def _transmit_on_a_thread(request: Request, limit: TimeLimit, permit: CallPermit) -> Any:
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


class Exchange(Call):
    """Its waits for the client are written twice, so that a blocking one runs in no coroutine."""

    def __init__(self, site: CallSite, request: Request, write: Write | None) -> None:
        super().__init__(site, request.send, (request.native,), {})
        self._request = request
        self._write = write
        self._can_resend = request.can_resend()  # Before a file's position moves.
        self._response: Any = None  # The last attempt's,
        self._whole: Any = None  # and the same with its body, if that was fetched.

    def send(self) -> Any:
        with self._minding_writes():
            response = self.run()
            if response is self._response:
                return response
            self._drop_response()
            return self._from_fallback(response)
        raise self._refused_after_a_write()

    async def send_async(self) -> Any:
        with self._minding_writes():
            response = None
            try:
                response = await self.run_async()
            finally:  # Also after a cancellation in the pause before a retry.
                if response is not self._response:
                    await awaited(self._drop_response())
            return self._from_fallback(response) if self._response is None else response
        raise self._refused_after_a_write()

    # One attempt.

    def _admitted(self, permit: CallPermit) -> CallPermit:
        if permit.sighting:
            # An operator's timeout may be taken off, so whoever reads the exposure adds that.
            state, is_named = permit.state, TIMEOUT in self.options.named
            declared = state.declared.fields if is_named else state.entry.fields
            if (declared.get("timeout") and permit.policy.timeout) or (
                is_named and permit.deadline
            ):
                permit.sighting.note_timeout(True)
            note_timeout(self._request, permit.sighting)
        return super()._admitted(permit)

    def run_attempt(self, permit: CallPermit) -> Any:
        if permit.fault:
            finish(self._rehearse(BLOCKING, permit))
        with self._attempt(permit) as limit:
            self._drop_response()
            self._response = self._transmit(permit, limit)
            judge_head(self._request, self._response, permit)
            if self._wants_body(permit):
                self._whole = self._request.read(self._response, limit)
        return self._response

    async def run_attempt_async(self, permit: CallPermit) -> Any:
        if permit.fault:
            await self._rehearse(AWAITING, permit)
        with self._attempt(permit) as limit:
            async with AsyncTimeout(permit) if limit else nullcontext():
                await awaited(self._drop_response())
                self._response = await awaited(self._transmit(permit, limit))
                judge_head(self._request, self._response, permit)
                if self._wants_body(permit):
                    self._whole = await self._request.read(self._response, limit)
        return self._response

    @contextmanager
    def _attempt(self, permit: CallPermit) -> Iterator[TimeLimit | None]:
        """The block that gets a response. It settles the permit, or leaves that to the body."""
        seconds = permit.time_limit() if self.can_time_out() else permit.cut_after
        limit, stream = TimeLimit(seconds) if seconds else None, Stream(permit)
        # Unless its caller streams, the call lasts until the client has read the whole body.
        stream.has_begun = self._request.is_streamed is False
        with stream:
            try:
                yield limit
            except Exception as error:
                if limit and limit.explains(error):
                    raise limit.timed_out(permit) from error
                raise
            if not permit.failed and self.options.is_failure:
                permit.returned(self._response if self._whole is None else self._whole, self.fn)
        if self._whole is None and (stream.permit.unsettled or limit):
            watch(self._request, self._response, stream.permit, limit)
        else:
            stream.permit.success()

    def _transmit(self, permit: CallPermit, limit: TimeLimit | None) -> Any:
        """Return the response, or for an async client perhaps an awaitable."""
        request = self._request
        if permit.fault and isinstance(status := permit.fault.error, int):
            headers = {"Content-Length": "0", INJECTED_HEADER: "true"}
            return request.adopt(request.restore(Reply(status, "Injected", headers, None, b"")))
        if self.retries:
            request.rewind()
        if limit and (permit.needs_thread or (permit.cut_after and request.needs_thread)):
            return _transmit_on_a_thread(request, limit, permit)
        return (transmit_async if request.is_async else transmit)(request, limit, permit)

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

    def _drop_response(self) -> Any:
        response, self._response, self._whole = self._response, None, None
        return None if response is None else self._request.close(response)

    def can_time_out(self) -> bool:
        # A pattern's requests never asked for a timeout, so they take only one meant for them.
        return TIMEOUT in self.options.named or self.site.state().has_own_timeout

    def only_reads(self) -> bool:
        return self._request.method in READS and not self._request.follows_a_write

    def times_out_on_a_thread(self) -> bool:
        return self._request.needs_thread and self._can_resend and self.can_time_out()

    # Rehearsals. A fault comes as the client's own error or response would.

    async def _rehearse(self, waits: Waits, permit: CallPermit) -> None:
        await awaited(self._drop_response())
        limits = (self.can_time_out() and permit.time_limit(), self._request.read_timeout())
        patience = min(filter(None, limits), default=None)
        await apply_fault(waits, permit, patience, self._injected_error)

    def _injected_error(self, fault: Fault) -> Exception | None:
        if fault.error_type is TimeoutError:
            return self.options.errors.timeout(self.site.ref.name, fault.latency or 0)
        return self._request.broken(f"injected {fault.error}") if fault.error_type else None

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

    # Writes and fallbacks.

    @contextmanager
    def _minding_writes(self) -> Iterator[None]:
        """Note a write that the block sends, and swallow a rejection that would deny one."""
        try:
            yield
        except RejectedError as rejection:
            sdks.stop_retries()
            if self._write:
                rejection._may_be_a_retry = self._write.may_be_a_retry
            if not self._denies_a_write(rejection):
                raise
        finally:
            if self._write and self.permit:
                self._write.note_sent(self.permit.state.context.now())

    def _denies_a_write(self, error: BaseException) -> bool:
        is_ours = self.permit is None and isinstance(error, RejectedError)
        return is_ours and self._request.follows_a_write

    def _refused_after_a_write(self) -> Exception:
        """Not a rejection, and not chained to one: that would say that nothing ran."""
        name = self.site.state().name
        message = f"The request was sent, but breaker {name!r} refused its redirect or retry."
        return mark_as_refused(self._request.broken(message))

    def choose_fallback(self, error: BaseException) -> Answer | None:
        return None if self._denies_a_write(error) else super().choose_fallback(error)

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
