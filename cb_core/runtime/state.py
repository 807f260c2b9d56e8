"""One breaker's live state in this worker, shared by every call site that uses its name."""

from math import inf

from cb_core.circuit import machine
from cb_core.circuit.machine import BYSTANDER, Refusal, State, Ticket
from cb_core.circuit.window import Counts
from cb_core.config.declaration import Layer
from cb_core.config.priorities import Priority, ambient
from cb_core.errors import RejectedError
from cb_core.events import CallFailed, CallRejected
from cb_core.fleet.publisher import HEARTBEAT_SECONDS
from cb_core.fleet.records import Mode, Origins, WorkerReport
from cb_core.guards.shedding import Shedder
from cb_core.history import failure_groups
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.fast_path import FastPath
from cb_core.runtime.live_circuit import JUDGED, LiveCircuit
from cb_core.runtime.options import CallOptions
from cb_core.util.process import PerProcess, locked
from cb_core.util.values import YEAR

LANE_SECONDS = 1.0  # How long calls may wait to be folded while more keep coming.
ABANDONED_SECONDS = 3600.0  # A circuit that nobody has probed for this long may be dropped.
_REFUSED, _SHADOWED = Counts(refused=1), Counts(shadowed=1)


class BreakerState(LiveCircuit):
    """Admits calls, takes their outcomes, and reports on them."""

    def __init__(self, name: str, around: WorkerContext, layer: Layer) -> None:
        super().__init__(name, around, layer)
        self.guards = PerProcess(lambda: around.new_guards(name, self.made_at_run_time))
        self.holders: list[None] = []  # One for each request that it must not be dropped under.
        self._shedder = Shedder(name, self.meter.recent)

    def _new_lane(self, ticket: Ticket) -> FastPath:
        lane = FastPath(self.around.now, ticket)
        lane.cell = self
        return lane

    # Calls.

    def admit(self, options: CallOptions, *, may_shed: bool = True) -> Ticket:
        """Admit a call or raise its rejection, and open the lane for the next ones if it may be."""
        level = options.priority or ambient()
        with locked():
            self._fold(self.lane)
            if level is not Priority.NORMAL:
                self.meter.rank(level)
            now = self.around.now()
            mode = self._settings.mode_at(now)
            rules = self.around.rules and self._shedder.in_force(self.around.rules, now)
            shed = self._shedder.refusal(rules, level, now) if rules and may_shed else None
            verdict = shed or self._decide(mode, now, options.probe)
            if isinstance(verdict, Refusal):
                refused = Counts(refused=1, shed=1) if shed else _REFUSED
                self._note(_SHADOWED if mode is Mode.SHADOW else refused, now)
            if not rules:
                self._set_lane(mode, verdict, now)
        try:
            self.announce()
        except BaseException:  # A listener was aborted, and no permit will give the probe back.
            if isinstance(verdict, Ticket):
                self.ignore(verdict)
            raise
        if isinstance(verdict, Ticket):
            return verdict
        kind, blame = (options.errors.shed, "") if shed else (options.errors.open, self._blame())
        self.refuse(
            kind(self.name, verdict.retry_after, blame or None, verdict.reason),
            shadow=mode is Mode.SHADOW,
        )
        return BYSTANDER

    def _set_lane(self, mode: Mode, verdict: Ticket | Refusal, now: float) -> None:
        """Let the next calls have this one's verdict, if nothing but time can change it."""
        if self.around.sync.has_first_calls(self.name):
            return
        lane, expiry = self.lane, inf if mode is Mode.AUTO else self._settings.until
        until = min(self.around.sync.trusted_until(now), expiry, now + LANE_SECONDS)
        is_open = mode is Mode.AUTO and machine.state_at(self._circuit, now) is State.OPEN
        if isinstance(verdict, Ticket):
            if self._admits_all(mode, now):
                lane.open_until = until
                is_plain = not (self.policy.has_guards or self.meter.has_priorities)
                lane.until = until if is_plain else -inf
        elif (is_open or mode is Mode.FORCED_OPEN) and not self.meter.has_priorities:
            end = self._circuit.retry_at if is_open else expiry
            lane.bar = (self.name, end, verdict.retry_after, self._blame() or None, verdict.reason)
            lane.barred_until = min(until, end - 0.001)

    def refuse(self, error: RejectedError, *, shadow: bool) -> None:
        """Announce a rejection and, unless it is only a shadow of one, raise it."""
        self.around.listeners.emit(CallRejected(self.name, error, shadow))
        if not shadow:
            try:
                self.around.sync.flush_outcome(self.name)
                raise error
            finally:
                del error  # Or this frame and the error's traceback would keep each other alive.

    def note(self, counts: Counts) -> None:
        """Count what a guard did."""
        with locked():
            self._note(counts, self.around.now())

    def is_shadow(self) -> bool:
        return self._settings.mode_at(self.around.now()) is Mode.SHADOW

    def lets_calls_through(self) -> bool:
        mode = self._settings.mode_at(self.around.now())
        is_closed = self._circuit.state is State.CLOSED
        return is_closed if mode is Mode.AUTO else mode is not Mode.FORCED_OPEN

    def _decide(self, mode: Mode, now: float, may_probe: bool) -> Ticket | Refusal:
        if mode in JUDGED:
            after, transition, verdict = machine.admit(
                self._circuit, self.policy, now, may_probe=may_probe
            )
            if self._member.following and self.around.probes:
                transition = None  # The fleet announces its own.
                if isinstance(verdict, Ticket):
                    if lease := self.around.probes.claim(self.name):
                        self._member.probes[verdict] = (self._fleet.phase, lease)
                    else:
                        after, _, verdict = machine.admit(
                            self._circuit, self.policy, now, may_probe=False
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

    def _blame(self) -> str:
        return (self._member.following and self._fleet.last_error) or self._last_error

    def would_probe(self) -> bool:
        """Tell whether a call would be the fleet's probe, if this worker had the lease."""
        now = self.around.now()
        if not self._member.following or self._settings.mode_at(now) not in JUDGED:
            return False
        return isinstance(machine.admit(self._circuit, self.policy, now)[2], Ticket)

    def is_probing(self, ticket: Ticket) -> bool:
        """Tell whether calls made inside the ticket's call are part of a probe."""
        now = self.around.now()
        forced_open = self._settings.mode_at(now) is Mode.FORCED_OPEN
        return not forced_open and machine.is_probing(self._circuit, ticket, now)

    def is_ramping(self, ticket: Ticket) -> bool:
        """Tell whether the ticket was admitted on a ramp that is still being climbed."""
        ramping = not machine.admits_all(self._circuit, self.policy, self.around.now())
        return ramping and ticket != BYSTANDER and ticket == self.lane.ticket

    def succeed(self, ticket: Ticket, started: float, took: float) -> None:
        lane = self.lane
        if ticket == lane.ticket:
            lane.succeed(took, lane.now())
        else:
            self._settle(ticket, [took], started)
        if lane.open_until == -inf:  # It is not opened for a process's first calls.
            self.around.sync.flush_outcome(self.name, is_probe=bool(ticket.probe))

    def fail(self, ticket: Ticket, started: float, event: CallFailed, retry_after: float) -> None:
        now = self.around.now()
        group = failure_groups.group(event.error, event.description)
        first = now - self._last_error_at > HEARTBEAT_SECONDS
        with locked():
            self._last_error, self._last_error_at = event.description, now
            self.around.recorder.fail(self.subject, now, group, event.description)
            # A server may ask for any pause, but a stored report holds only plausible times.
            self._apply(ticket, [event.duration], started, 1, min(retry_after, YEAR))
            self.news += 1
        if first or ticket.probe:
            self.around.sync.hurry()
        self.around.listeners.emit(event)
        self.announce()
        self.around.sync.flush_outcome(self.name, is_probe=bool(ticket.probe))

    def ignore(self, ticket: Ticket) -> None:
        if ticket.probe:
            self._settle(ticket, [], 0.0)
            self.around.sync.flush_outcome(self.name, is_probe=True)

    # Reports.

    def activity(self) -> int:
        guards = self.guards.peek()
        waiting = len(self.lane.durations) + len(self.lane.refused)
        return self.meter.activity + waiting + (guards.bulkhead.changes if guards else 0)

    def slots_in_use(self) -> int:
        guards = self.guards.peek()
        return len(guards.bulkhead.taken) if guards else 0

    def report(self) -> WorkerReport:
        with locked():
            self._fold(self.lane)
            now, current, member = self.around.now(), self._circuit, self._member
            traffic, origins = current.traffic.at(now, self.policy.window), self.declared.origins
            return WorkerReport(
                name=self.name,
                at=now,
                state=current.state,
                since=current.since,
                retry_at=-inf if current.state is State.CLOSED else current.retry_at,
                reason=current.reason,
                last_success=current.last_success,
                last_error=self._blame(),
                last_error_at=self._last_error_at,
                counts=traffic.total,
                reset=self._settings.reset,
                declared=self.declared.fields if self.made_at_run_time else None,
                tally=member.tally if self._is_in_fleet() else None,
                era=member.era,
                slots=self.slots_in_use(),
                origins=origins if self.made_at_run_time else Origins(origins.allows),
                options=self.declared.options,
                group=self.subject.group or "",
                began=traffic.buckets[0][0] if traffic.buckets else now,
                latency=self.meter.recent.all(),
            )

    def is_idle(self, now: float) -> bool:
        """Tell whether dropping this breaker would lose nothing that protects a call."""
        if self._settings.tuning or self._settings.mode_at(now) is not Mode.AUTO:
            return False
        if self.slots_in_use():
            return False
        if self._circuit.state is not State.CLOSED:
            return now - self._circuit.retry_at > ABANDONED_SECONDS
        return now - self._last_error_at > self.policy.window
