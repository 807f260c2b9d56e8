"""One breaker's live state in this worker, shared by every call site that uses its name."""

import logging
from collections.abc import Callable, Iterable, Mapping
from math import inf
from random import SystemRandom
from typing import Any, NamedTuple

from cb_core import circuit
from cb_core.circuit import BYSTANDER, Circuit, Outcome, Refusal, State, Step, Ticket
from cb_core.events import CallFailed, CallRejected, StateChanged
from cb_core.fleet.publisher import HEARTBEAT_SECONDS
from cb_core.fleet.records import NO_SETTINGS, Mode, Settings, WorkerReport
from cb_core.fleet.sync import Sync
from cb_core.listeners import Listeners
from cb_core.options import NO_DECLARATION, CallOptions, Declaration, Layer
from cb_core.outcomes import Matcher
from cb_core.policy import Policy
from cb_core.process import locked
from cb_core.window import Counts

log = logging.getLogger("breakerboard")

BUFFER = 1024  # Successes that may wait to be folded into the circuit,
LANE_SECONDS = 1.0  # and for how long while calls keep coming.
ABANDONED_SECONDS = 3600.0  # A circuit that nobody has probed for this long may be dropped.

# Not the module's own generator, which the user may have seeded.
_luck = SystemRandom().random


class Surroundings(NamedTuple):
    """What a cell needs from its worker."""

    now: Callable[[], float]
    defaults: Layer
    sync: Sync
    listeners: Listeners
    journal: Callable[[StateChanged], None]


class Lane:
    """All that a healthy call touches. It takes no lock.

    A call that starts before `until` is admitted on `ticket`, and a success only leaves its
    duration here. Anything unusual lowers `until`, which sends calls to `Cell.admit`.
    """

    __slots__ = ("cell", "durations", "ended", "limit", "now", "slow", "ticket", "until")

    cell: "Cell"  # Unset on a lane that admits nothing.

    def __init__(self, now: Callable[[], float], ticket: Ticket) -> None:
        self.now = now
        self.ticket = ticket
        self.until = -inf
        self.durations: list[float] = []
        self.ended = -inf  # When the newest success did.
        self.slow = inf  # A success that took longer,
        self.limit = 0  # or that makes the buffer longer, must call `cell.fold` at once.


class Cell:
    """Runs the state machine under the lock, and announces what it did after letting go."""

    def __init__(self, name: str, around: Surroundings, layer: Layer) -> None:
        self.name = name
        self.around = around
        self.declaration = NO_DECLARATION
        self.declared: Mapping[str, Any] = {**around.defaults.policy, **layer.policy}
        self.policy = Policy(**self.declared)
        self.made_at_run_time = False
        self.news = 0
        self.lane = self._new_lane(Ticket(0))
        self._layer = layer
        self._settings = NO_SETTINGS
        self._circuit = Circuit()
        self._last_error = ""
        self._last_error_at = -inf
        self._activity = 0
        self._unannounced: list[StateChanged] = []

    # Configuration.

    def declare(self, declaration: Declaration) -> None:
        with locked():
            merged = self.declaration.merged(declaration, self.name)
            if merged is not self.declaration:
                self.declaration = merged
                code = {key: value for key, (value, _) in merged.fields.items()}
                self.declared = {**self.around.defaults.policy, **code, **self._layer.policy}
                self.adopt(self._settings)

    def adopt(self, settings: Settings) -> None:
        """Obey an operator's settings. On the sync thread, so announcing is left to a caller."""
        with locked():
            self._fold(self.lane)
            was_reset = settings.reset not in ("", self._settings.reset)
            self._settings = settings
            self.policy = Policy(**{**self.declared, **settings.tuning})
            if was_reset and self._activity:
                self._last_error, self._last_error_at = "", -inf
                self.news += 1
            now = self.around.now()
            self._take(circuit.reset(self._circuit, now) if was_reset else (self._circuit, None))
            self.lane.until = -inf

    def matcher(self, option: str, options: CallOptions) -> Matcher | None:
        """Return `failures` or `ignore`: from this breaker's settings, code or the defaults."""
        if option in self._layer.matchers:
            return self._layer.matchers[option]
        in_code: Matcher | None = getattr(options, option)
        return self.around.defaults.matchers.get(option) if in_code is None else in_code

    # Calls.

    def admit(self, options: CallOptions) -> Ticket:
        """Admit a call or raise its rejection, and open the lane for the next ones if it may be."""
        with locked():
            self._fold(self.lane)
            now = self.around.now()
            mode = self._settings.mode_at(now)
            verdict = self._decide(mode, now, options.probe)
            if isinstance(verdict, Refusal):
                counts = Counts(shadowed=1) if mode is Mode.SHADOW else Counts(refused=1)
                self._circuit = circuit.observe(self._circuit, counts, self.policy, now)
                self._activity += 1
            elif self._admits_all(mode, now):
                expiry = inf if mode is Mode.AUTO else self._settings.until
                trusted = self.around.sync.trusted_until(now)
                self.lane.until = min(trusted, expiry, now + LANE_SECONDS)
        self.announce()
        if isinstance(verdict, Ticket):
            return verdict
        error = options.rejection(
            self.name, verdict.retry_after, self._last_error or None, verdict.reason
        )
        self.around.listeners.emit(CallRejected(self.name, error, mode is Mode.SHADOW))
        if mode is Mode.SHADOW:
            return BYSTANDER
        try:
            raise error
        finally:
            del error  # Or this frame and the error's traceback would keep each other alive.

    def _decide(self, mode: Mode, now: float, may_probe: bool) -> Ticket | Refusal:
        if mode in (Mode.AUTO, Mode.SHADOW):
            after, transition, verdict = circuit.admit(
                self._circuit, self.policy, now, may_probe=may_probe
            )
            self._take((after, transition))
            return verdict
        self._take((self._circuit, None))
        if mode is Mode.FORCED_CLOSED:
            return BYSTANDER
        settings = self._settings
        why = f" ({settings.reason})" if settings.reason else ""
        wait = settings.until - now if settings.until < inf else self.policy.longest_cool_down
        return Refusal(f"an operator forced it open{why}", wait)

    def is_probing(self, ticket: Ticket) -> bool:
        """Tell whether calls made inside the ticket's call are part of a probe."""
        now = self.around.now()
        forced_open = self._settings.mode_at(now) is Mode.FORCED_OPEN
        return not forced_open and circuit.is_probing(self._circuit, ticket, now)

    def is_ramping(self, ticket: Ticket) -> bool:
        """Tell whether the ticket was admitted on a ramp that is still being climbed."""
        ramping = not circuit.admits_all(self._circuit, self.policy, self.around.now())
        return ramping and ticket != BYSTANDER and ticket == self.lane.ticket

    def succeed(self, ticket: Ticket, started: float, took: float) -> None:
        lane = self.lane
        if ticket != lane.ticket:
            self._settle(ticket, self._counts([took]), started)
            return
        lane.ended = lane.now()
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            self.fold(lane)

    def fail(self, ticket: Ticket, started: float, event: CallFailed, retry_after: float) -> None:
        now = self.around.now()
        first = now - self._last_error_at > HEARTBEAT_SECONDS
        with locked():
            self._last_error, self._last_error_at = event.description, now
            counts = self._counts([event.duration])._replace(failures=1)
            self._apply(ticket, counts, started, retry_after)
            self.news += 1
        if first:
            self.around.sync.hurry()
        self.around.listeners.emit(event)
        self.announce()

    def ignore(self, ticket: Ticket) -> None:
        if ticket.probe:
            self._settle(ticket, Counts(), 0.0)

    def fold(self, lane: Lane) -> None:
        with locked():
            self._fold(lane)
        self.announce()

    def announce(self) -> None:
        """Log and emit the transitions made so far. Never called on the sync thread."""
        if not self._unannounced:
            return
        with locked():
            changes, self._unannounced = self._unannounced, []
        self.around.sync.hurry()
        for change in changes:
            _log(change)
            self.around.listeners.emit(change)

    # Reports.

    def activity(self) -> int:
        return self._activity + len(self.lane.durations)

    def report(self) -> WorkerReport:
        with locked():
            self._fold(self.lane)
            now, current = self.around.now(), self._circuit
            return WorkerReport(
                name=self.name,
                at=now,
                state=current.state,
                since=current.since,
                retry_at=-inf if current.state is State.CLOSED else current.retry_at,
                reason=current.reason,
                last_success=current.last_success,
                last_error=self._last_error,
                last_error_at=self._last_error_at,
                counts=current.traffic.at(now, self.policy.window).total,
                reset=self._settings.reset,
                declared=self.declared if self.made_at_run_time else None,
            )

    def is_idle(self, now: float) -> bool:
        """Tell whether dropping this breaker would lose nothing that protects a call."""
        if self._settings.tuning or self._settings.mode_at(now) is not Mode.AUTO:
            return False
        if self._circuit.state is not State.CLOSED:
            return now - self._circuit.retry_at > ABANDONED_SECONDS
        return now - self._last_error_at > self.policy.window

    # Under the lock.

    def _settle(self, ticket: Ticket, counts: Counts, started: float) -> None:
        with locked():
            self._apply(ticket, counts, started)
        self.announce()

    def _apply(
        self, ticket: Ticket, counts: Counts, started: float, retry_after: float = 0.0
    ) -> None:
        self._fold(self.lane)  # The successes that came first must count first.
        self._step(ticket, Outcome(counts, started, self.around.now(), retry_after, _luck()))

    def _fold(self, lane: Lane) -> None:
        if lane.durations:
            counts = self._drain(lane)
            self._step(lane.ticket, Outcome(counts, lane.ended, lane.ended, luck=_luck()))

    def _drain(self, lane: Lane) -> Counts:
        # Other threads append meanwhile, so only what was copied is deleted.
        durations = lane.durations[:]
        del lane.durations[: len(durations)]
        return self._counts(durations)

    def _counts(self, durations: list[float]) -> Counts:
        limit = self.policy.slow_call
        slow: Iterable[bool] = () if limit is None else (took > limit for took in durations)
        return Counts(calls=len(durations), slow=sum(slow), seconds=sum(durations))

    def _step(self, ticket: Ticket, outcome: Outcome) -> None:
        self._activity += outcome.counts.calls
        if not ticket.probe and self._settings.mode_at(outcome.ended) is Mode.FORCED_CLOSED:
            ticket = BYSTANDER
        self._take(circuit.settle(self._circuit, ticket, outcome, self.policy))

    def _take(self, step: Step) -> None:
        """Make the machine's answer the present state, and bring the lane in line with it."""
        self._circuit, transition = step
        now = self.around.now()
        mode = self._settings.mode_at(now)
        if transition:
            cool_down = self._circuit.retry_at - now if transition.new is State.OPEN else None
            change = StateChanged(
                self.name, *transition, cool_down, self._last_error or None, mode is Mode.SHADOW
            )
            self._unannounced.append(change)
            self.around.journal(change)
            self.news += 1

        judged = self._circuit.state is State.CLOSED and mode in (Mode.AUTO, Mode.SHADOW)
        ticket = Ticket(self._circuit.generation) if judged else BYSTANDER
        if ticket != self.lane.ticket:
            self._retire_lane(ticket, now)
        lane = self.lane
        lane.slow = self.policy.slow_call or inf
        lane.limit = 0 if circuit.success_may_open(self._circuit, self.policy) else BUFFER
        if not self._admits_all(mode, now):
            lane.until = -inf

    def _retire_lane(self, ticket: Ticket, now: float) -> None:
        # Calls still running on the old lane see its limit and fold their own successes.
        old, self.lane = self.lane, self._new_lane(ticket)
        old.until, old.limit = -inf, 0
        if old.durations:
            late = self._drain(old)
            self._activity += late.calls
            self._circuit = circuit.observe(self._circuit, late, self.policy, now)

    def _new_lane(self, ticket: Ticket) -> Lane:
        lane = Lane(self.around.now, ticket)
        lane.cell = self
        return lane

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if mode in (Mode.FORCED_OPEN, Mode.FORCED_CLOSED):
            return mode is Mode.FORCED_CLOSED
        return circuit.admits_all(self._circuit, self.policy, now)


def _log(change: StateChanged) -> None:
    shadow = " (shadow mode: nothing is refused)" if change.shadow else ""
    if change.new is State.OPEN:
        last_error = f" Last error: {change.last_error}" if change.last_error else ""
        log.warning(
            "Breaker %r opened%s: %s. Next probe in %.1f s.%s",
            *(change.name, shadow, change.reason, change.retry_after, last_error),
        )
    else:
        verb = "closed" if change.new is State.CLOSED else "is half-open"
        log.info("Breaker %r %s%s: %s.", change.name, verb, shadow, change.reason)
