"""Leave to make one call, and the settling of its outcome."""

from contextvars import ContextVar
from operator import attrgetter
from types import TracebackType
from typing import Self, TypeVar, cast
from weakref import ref

from cb_core.circuit import outcomes
from cb_core.circuit.machine import BYSTANDER, Ticket
from cb_core.circuit.window import Counts
from cb_core.config.priorities import NORMAL, ambient
from cb_core.errors import CallTimeoutError, CircuitOpenError
from cb_core.events import CallFailed
from cb_core.fleet.flush import flushed
from cb_core.guards.bulkhead import Slot
from cb_core.runtime.fast_path import FastPath
from cb_core.runtime.options import CallOptions
from cb_core.runtime.state import BreakerState
from cb_core.util.logs import log_bug
from cb_core.util.text import scrub

T = TypeVar("T")

# Weak, or a block whose end a signal handler cut short would keep its slot for the thread's life.
_entered: ContextVar[tuple["ref[Permit]", ...]] = ContextVar("breakerboard_permits", default=())


class entered:
    @staticmethod
    def get() -> list["Permit"]:
        """Return the permits whose blocks this thread or task is inside, outermost first."""
        blocks = _entered.get()
        return (
            [permit for each in blocks if (permit := each()) and permit._inside] if blocks else []
        )


class Permit:
    """Leave to make one call. The first outcome given stands, and later ones do nothing.

    As a context manager it settles itself by how the block ends.
    """

    # Defaults stand here and not in `__init__`, where every call would pay for them.
    _failed = _succeeded = _inside = False
    _took: float | None = None  # For a stream: the time to its first item.
    _counted = False  # For a stream: its success is already counted.
    _outer: "Permit | None" = None  # The probe that this call is part of.
    _inner_success = False
    _inner_failure = ""
    _slot: Slot | None = None  # Held until it is settled and its block has ended.
    _watch: object = None  # Abandons it if the end of its block is cut short.
    _below: "Permit | None" = None  # Of the enclosing block with the same handle and frame.

    def __init__(
        self, cell: BreakerState, ticket: Ticket, options: CallOptions, started: float
    ) -> None:
        self._cell = cell
        self._ticket = ticket
        self._options = options
        self._started = self._waiting_since = started
        self._unsettled = [True]  # Popping is atomic, so one of two racing threads wins.

    def success(self) -> None:
        if not self._claim() or self._counted:
            return
        self._succeeded = True  # The call did, whatever it shows of the dependency.
        if self._outer:
            self._outer._inner_success = True
        elif self._inner_failure and not self._inner_success:
            # The probe's function hid its failures, and nothing in it showed a recovery.
            self._count_failure(None, self._inner_failure)
        else:
            self._cell.succeed(self._ticket, self._started, self._duration())

    def failure(self, error: BaseException | str | None = None) -> None:
        """Count a failure, whatever `failures` and `ignore` would make of it."""
        if isinstance(error, BaseException):
            self._fail(error, self._options.describe(error))
        else:
            self._fail(None, scrub(str(error or "")) or "marked as a failure")

    def ignore(self) -> None:
        if not self._claim():
            return
        if self._inner_failure and not self._inner_success:
            self._count_failure(None, self._inner_failure)
        else:
            self._cell.ignore(self._ticket)

    def __enter__(self) -> Self:
        self._inside = True
        outer = _entered.get()
        _entered.set((*_still_inside(outer), ref(self)) if outer else (ref(self),))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave()
        if error is None:
            self.success()
        else:
            self._raised(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)
        await flushed.__aexit__(kind, error, traceback)

    # For the rest of the package.

    def _leave(self) -> None:
        # Not a token's reset: a generator may leave in another context than it entered.
        self._inside = False
        blocks = _entered.get()
        _entered.set(() if blocks == (ref(self),) else _still_inside(blocks))
        if not self._unsettled:
            self._release()

    def _release(self) -> None:
        if self._slot:
            self._slot.release()
        self._watch = None

    def _abandon(self) -> None:
        """Free all that a call holds, at whichever step it was interrupted. It counts nothing.

        The garbage collector may call this on any thread, so it tells nobody.
        """
        self._inside = False
        if self._claim() and self._ticket.probe:
            self._cell.dropped_probes.append(self._ticket)
        self._release()

    def _let_go(self) -> None:
        """Count a stream that its reader left early as a success, or only failures would count.

        The garbage collector may call this on any thread, so it tells nobody.
        """
        if not self._claim() or self._counted:
            return
        lane = self._cell.lane
        if self._outer:
            self._outer._inner_success = True
        elif self._ticket.probe:
            self._cell.dropped_probes.append(self._ticket)
        elif self._ticket == lane.ticket:
            lane.ended = lane.now()
            lane.durations.append(self._duration())

    def _returned(self, result: T) -> T:
        """Show a result to `is_failure`, and hand it back."""
        if self._options.is_failure is not None:
            try:
                failed = bool(self._options.is_failure(result))
            except Exception as error:
                self._predicate_raised(error)
            else:
                if failed:
                    self._fail(None, f"is_failure refused the result ({type(result).__name__})")
        return result

    def _raised(self, error: BaseException) -> None:
        if not self._unsettled:
            return
        cell, options = self._cell, self._options
        try:
            failed = outcomes.is_failure(
                error,
                cell.around.now() - self._waiting_since,
                cell.policy,
                cell.matcher("failures", options),
                cell.matcher("ignore", options),
            )
        except Exception as bug:
            self._predicate_raised(bug)
            return
        if failed:
            self.failure(error)
        else:
            self.ignore()

    def _timed_out(self, seconds: float) -> CallTimeoutError:
        """Count the failure, whatever `failures` names, and return the error to raise."""
        error = self._options.errors.timeout(self._cell.name, seconds)
        self._cell.note(Counts(timeouts=1))
        self._fail(error, f"CallTimeoutError: no answer in {seconds:g} s")
        return error

    def _fail(self, error: BaseException | None, description: str, retry_after: float = 0) -> None:
        if not self._claim():
            return
        self._failed = True
        if self._outer:
            self._outer._inner_failure = description
        else:
            self._count_failure(error, description, retry_after)

    def _count_failure(
        self, error: BaseException | None, description: str, retry_after: float = 0
    ) -> None:
        event = CallFailed(self._cell.name, error, description, self._duration())
        ticket = self._ticket
        if not self._options.failure_is_evidence:
            self._cell.ignore(ticket)
            ticket = BYSTANDER
        self._cell.fail(ticket, self._started, event, retry_after)

    def _predicate_raised(self, error: Exception) -> None:
        self.ignore()
        log_bug(f"The call is not counted: a predicate of breaker {self._cell.name!r}", error)

    def _claim(self) -> bool:
        try:
            self._unsettled.pop()
        except IndexError:
            return False
        if not self._inside:
            self._release()
        return True

    def _duration(self) -> float:
        return self._cell.around.now() - self._started if self._took is None else self._took


class LanePermit(Permit):
    """For a block that has no guard. It is made without `__init__`, from as little as will do."""

    __slots__ = ("_options", "_started", "_unsettled", "lane")

    lane: FastPath
    _cell = cast(BreakerState, property(attrgetter("lane.cell")))
    _ticket = cast(Ticket, property(attrgetter("lane.ticket")))
    _waiting_since = cast(float, property(attrgetter("_started")))


def _still_inside(blocks: tuple[ref[Permit], ...]) -> tuple[ref[Permit], ...]:
    return tuple([each for each in blocks if (permit := each()) and permit._inside])


def admit(cell: BreakerState, options: CallOptions) -> Permit:
    """Return a permit or raise the rejection. A call inside a probe is part of that probe."""
    is_nested = False  # Then it has been through the shedding once.
    for outer in entered.get():
        if outer._cell is not cell:
            continue
        is_nested = True
        if cell.is_probing(outer._ticket):
            permit = Permit(cell, BYSTANDER, options, cell.around.now())
            permit._outer = outer
            return permit
        if cell.is_ramping(outer._ticket):  # Or the outer call would spend all the credit.
            return Permit(cell, outer._ticket, options, cell.around.now())
    return Permit(cell, cell.admit(options, may_shed=not is_nested), options, cell.around.now())


def from_lane(lane: FastPath, options: CallOptions) -> Permit | None:
    """Return a permit or raise the rejection, if the lane can tell which."""
    now = lane.now()
    if now < lane.open_until:
        if (level := options.priority or ambient()) is not NORMAL:
            lane.cell.meter.rank(level)
        return Permit(lane.cell, lane.ticket, options, now)
    is_plain = options.errors.open is CircuitOpenError and (options.priority or ambient()) is NORMAL
    if now < lane.barred_until and is_plain:
        raise lane.rejection(now)
    return None


class Stream:
    """Settles the permit of a call that gives items. Enter it around each wait for one.

    The call's duration is the time to its first item, and that item settles a probe: a long
    stream must not keep every other call waiting.
    """

    def __init__(self, permit: Permit) -> None:
        self.permit = permit
        self.has_begun = False

    def __enter__(self) -> None:
        self.permit._waiting_since = self.permit._cell.around.now()
        self.permit.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.permit._leave()
        if isinstance(error, StopIteration | StopAsyncIteration):
            self.permit.success()
        elif isinstance(error, GeneratorExit) and self.has_begun:
            self.permit._let_go()
        elif error is not None:
            self.permit._raised(error)
        elif not self.has_begun:
            self._begin()

    def _begin(self) -> None:
        self.has_begun = True
        first = self.permit
        first._took = first._duration()
        if first._ticket.probe and first._unsettled:
            slot, first._slot = first._slot, None
            first.success()
            # A later break counts as the failure of an ordinary call.
            cell = first._cell
            self.permit = Permit(cell, cell.lane.ticket, first._options, cell.around.now())
            self.permit._took, self.permit._counted, self.permit._slot = 0.0, True, slot
