"""One breaker's state in this process, shared by every call site that uses its name."""

from math import inf

from cb_core import events
from cb_core.calls.options import CallOptions
from cb_core.circuit import machine
from cb_core.circuit.counts import Counts
from cb_core.circuit.declaration import NO_DECLARATION, Declaration, Layer
from cb_core.circuit.machine import NO_EVIDENCE, Refusal, State, Ticket
from cb_core.circuit.outcomes import without_text
from cb_core.circuit.policy import running_policy
from cb_core.errors import RejectedError
from cb_core.events import CallFailed
from cb_core.features.history import layout
from cb_core.features.shedding import Dials
from cb_core.fleet import policies
from cb_core.fleet.fleet_circuit import NO_FLEET, FleetCircuit
from cb_core.fleet.policies import CIRCUIT_FIELDS, NOTHING, Declared
from cb_core.fleet.records import (
    HEARTBEAT_SECONDS,
    Mode,
    Origins,
    Settings,
    WorkerReport,
)
from cb_core.fleet.settings import ALLOWED, Fault, mark
from cb_core.guards import Guarded, Rejection
from cb_core.util.process import PerProcess
from cb_core.util.values import YEAR
from cb_core.worker import deadlines
from cb_core.worker.ambient import Priority, note_rejection
from cb_core.worker.context import WorkerContext
from cb_core.worker.local_circuit import CIRCUIT_MODES, FAST_PATH_SECONDS, CircuitState
from cb_core.worker.meter import FastPath

Path = FastPath["BreakerState"]


class BreakerState(CircuitState):
    def __init__(self, name: str, context: WorkerContext, layer: Layer) -> None:
        super().__init__(name, context)
        self.layer = layer  # Its entry in the settings.
        self.declaration = NO_DECLARATION  # What code says of it.
        self.declared = self._layered()
        self.policy = running_policy(self.declared.fields)
        self.guards = PerProcess(
            lambda: context.new_guards(name, self._names, self.meter.recent, self.made_at_run_time)
        )
        self.parent = ""  # For a key's breaker: the name that `protect` was given.
        self.last_used = -inf  # For a name made at run time.
        self.users: set[object] = set()  # Weak references to running calls, which keep it.
        self._declared_by_others = NOTHING
        self._fault_dials = Dials()
        self._blind_spot = ""  # A call site whose work it cannot follow.

    # What code, the operator and the fleet say.

    @property
    def made_at_run_time(self) -> bool:
        return self.meter.subject.group is not None

    def _names(self) -> list[str]:
        """Those by which an operator's rule can mean it."""
        return [self.name, self.parent] if self.parent else [self.name]

    @property
    def has_expired_switch(self) -> bool:
        return self._settings.mode is not self._settings.mode_at(self.context.now())

    @property
    def untuned(self) -> Declared:
        """Where this worker gives the circuit no option of its own, it has other services'."""
        is_shared = self._settings.tuning.get("shared", self.declared.fields.get("shared", True))
        others = self._declared_by_others if is_shared else NOTHING
        return self.declared.under(others, CIRCUIT_FIELDS)

    def declare(self, declaration: Declaration) -> None:
        with self.context.locked():
            merged = self.declaration.merged(declaration, self.name)
            if merged is not self.declaration:
                self.configure(merged, self.layer)

    def configure(self, declaration: Declaration, layer: Layer) -> None:
        """Work out the policy anew from what code and settings say. Call it under the lock."""
        self.declaration, self.layer = declaration, layer
        self.declared = self._layered()
        self.adopt(self._settings, self._fleet)

    def _layered(self) -> Declared:
        context, code = self.context, self.declaration
        code = code.allowing(ALLOWED) if context.allows_injection else code
        return policies.layered(context.defaults, code, self.layer)

    def inherit(self, declared_by_others: Declared) -> None:
        with self.context.locked():
            before, self._declared_by_others = self.untuned, declared_by_others
            if self.untuned != before:
                self.adopt(self._settings, self._fleet)

    def adopt(self, settings: Settings, fleet: FleetCircuit) -> None:
        """Obey an operator's settings. On the sync thread, so announcing is left to a caller."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            was_reset = settings.reset not in ("", self._settings.reset)
            self._settings = settings
            self.policy = running_policy({**self.untuned.fields, **settings.tuning})
            if was_reset or self.policy.adaptive != bool(self.meter.limiter):
                self.meter.limiter = self.context.new_limiter() if self.policy.adaptive else None
            if self.policy.deadline:
                deadlines.note_use()
            if was_reset and self.meter.activity:
                self._last_error, self._last_error_at = "", -inf
                self.news += 1
            if was_reset:
                after, transition = machine.reset(self._circuit, self.context.now())
                # The operator's process announces the fleet's closing.
                self._take((after, None if self._member.following else transition))
                self._member.start_afresh(after)
                self._is_really_failing = False
            self.follow(fleet)
            self.fast_path.shut()

    def follow(self, fleet: FleetCircuit) -> None:
        """Obey the fleet's circuit."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            self._fleet, member = fleet, self._member
            self._begin_or_end_rehearsal()
            if self._in_rehearsal or not self.policy.shared:
                fleet = NO_FLEET
            if self.meter.limiter:
                self.meter.limiter.follow(fleet.limit, self.context.offset())
            is_polled = fleet.is_closed and fleet.poll_id != member.fleet.poll_id
            after = member.follow(self._circuit, fleet, self.policy)
            if self.meter.activity and (is_polled or after.generation != self._circuit.generation):
                self.news += 1
            self._take((after, None))

    def _begin_or_end_rehearsal(self) -> None:
        """Leave the fleet, or rejoin it. A real outage, which opens the fleet's, comes first."""
        is_closed = self._circuit.state is State.CLOSED
        is_outage = self.policy.shared and not self._fleet.is_closed and self.mode in CIRCUIT_MODES
        is_wanted = bool(self._injection_here()) or (self._in_rehearsal and not is_closed)
        if self._in_rehearsal == (is_wanted and not is_outage):
            return
        self._in_rehearsal, self._is_really_failing = not self._in_rehearsal, not is_closed
        self.news += bool(self.meter.activity)
        if not self._in_rehearsal:  # Forget what the faults taught it.
            self.meter.limiter = self.meter.limiter and self.context.new_limiter()
            if is_closed:
                self._take((machine.copy_of(self._circuit, self._circuit, self.policy), None))
            self._member.start_afresh(self._circuit)

    # Admitting calls.

    def admit(self, options: CallOptions) -> Ticket:
        """Admit a call or raise its rejection, and let the fast path answer the next ones."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            if self._in_rehearsal:
                self.follow(self._fleet)  # It may have run out.
            now = self.context.now()
            mode = self._settings.mode_under(self.policy, now)
            answer = self._decide(mode, now, options.probe)
            self._prepare_fast_path(mode, answer, now)
        try:
            self.announce()
        except BaseException:  # A listener was aborted, and no attempt will give the probe back.
            if isinstance(answer, Ticket):
                self.ignore(answer)
            raise
        if isinstance(answer, Ticket):
            return answer
        last_error = without_text(self._error_to_show()) or None
        self.refuse(
            options.errors.open(self.name, answer.retry_after, last_error, answer.reason),
            Counts(refused=1),
            shadow=self._is_shadowed(mode, options),
        )
        return NO_EVIDENCE

    def is_shadowed(self, options: CallOptions) -> bool:
        """Tell whether this call site's rejections are only counted."""
        return self._is_shadowed(self.mode, options)

    def _is_shadowed(self, mode: Mode, options: CallOptions) -> bool:
        if mode is Mode.AUTO and options.only_watches:
            # The operator and the breaker's own settings have the last word.
            return "shadow" not in self._settings.tuning and "shadow" not in self.layer.policy
        return mode is Mode.SHADOW

    def refuse(self, error: RejectedError, counts: Counts, *, shadow: bool) -> None:
        """Count, announce and raise a rejection. In shadow mode it is not raised."""
        is_by_a_rule = counts.shed > counts.limited
        if is_injected := self.is_rehearsing() and not is_by_a_rule:
            mark(error)
            counts = counts._replace(injected=1, injected_refusals=1)
        self.note(Counts(shadowed=1) if shadow else counts)
        self.announce_rejection(error, shadow=shadow, injected=is_injected)
        if not shadow:
            note_rejection(error)
            try:
                self.context.sync.flush_outcome(self.name)
                raise error
            finally:
                del error  # Or this frame and the error's traceback would keep each other alive.

    def ask_limiter(self, attempt: Guarded) -> Rejection | None:
        with self.context.locked():
            limiter = self.meter.limiter
            if not (limiter and limiter.is_limiting) or self.mode is Mode.FORCED_CLOSED:
                return None
            self.news += 1
            attempt.guards = (limiter,)
            return limiter.admit(attempt)

    def draw_fault(self, level: Priority, *, is_probe: bool) -> Fault | None:
        """Return the fault that a rehearsal has for this call, if any."""
        order = self._injection_here() if self._in_rehearsal else None
        if order is None or (is_probe and order.fault.is_excused(self.policy)):
            return None  # A made-up answer must not close the circuit.
        with self.context.locked():
            is_chosen = self._fault_dials.next(level) < order.fault.share
        return order.fault if is_chosen else None

    def injects(self, fault: Fault) -> bool:
        """Tell whether the rehearsal that had this fault is still going on."""
        order = self._injection_here()
        return order is not None and order.fault == fault

    def lets_calls_through(self) -> bool:
        mode, is_closed = self.mode, self._circuit.state is State.CLOSED
        return is_closed if mode is Mode.AUTO else mode is not Mode.FORCED_OPEN

    def would_probe(self) -> bool:
        """Tell whether a call would be the fleet's probe, if this worker had the lease."""
        if not self._member.following or self.mode not in CIRCUIT_MODES:
            return False
        return isinstance(machine.admit(self._circuit, self.policy, self.context.now())[2], Ticket)

    def is_probing(self, ticket: Ticket) -> bool:
        """Tell whether calls made inside the ticket's call are part of a probe."""
        has_lease = machine.is_probing(self._circuit, ticket, self.context.now())
        return has_lease and self.mode is not Mode.FORCED_OPEN

    def is_ramping(self, ticket: Ticket) -> bool:
        """Tell whether the ticket was admitted during a ramp-up that has not ended."""
        ramping = not machine.admits_all(self._circuit, self.policy, self.context.now())
        return ramping and ticket != NO_EVIDENCE and ticket == self.fast_path.ticket

    def _decide(self, mode: Mode, now: float, may_probe: bool) -> Ticket | Refusal:
        if mode in CIRCUIT_MODES:
            circuit, policy = self._circuit, self.policy
            after, transition, answer = machine.admit(circuit, policy, now, may_probe=may_probe)
            if self._member.following and self.context.probes:
                transition = None  # The fleet announces its own.
                if isinstance(answer, Ticket):
                    if lease := self.context.probes.claim(self.name):
                        self._member.probes[answer] = (self._fleet.transition_id, lease)
                    else:
                        after, _, answer = machine.admit(circuit, policy, now, may_probe=False)
            self._take((after, transition))
            return answer
        self._take((self._circuit, None))
        if mode is Mode.FORCED_CLOSED:
            return NO_EVIDENCE
        settings = self._settings
        why = f" ({settings.reason})" if settings.reason else ""
        wait = settings.until - now if settings.until < inf else self.policy.longest_cool_down
        return Refusal(f"an operator forced it open{why}", wait)

    def _prepare_fast_path(self, mode: Mode, answer: Ticket | Refusal, now: float) -> None:
        """Let the next calls have this one's answer, if nothing but time can change it."""
        context, path = self.context, self.fast_path
        is_shedding = context.rules and self.guards.get().shedder.in_force(now)
        if is_shedding or self._in_rehearsal or context.sync.has_first_calls(self.name):
            return
        self._mode_ends = self._settings.until if now < self._settings.until else inf
        until = min(context.sync.trusted_until(now), now + FAST_PATH_SECONDS)
        is_open = mode is Mode.AUTO and machine.state_at(self._circuit, now) is State.OPEN
        if isinstance(answer, Ticket):
            if self._admits_all(mode, now):
                path.admits_until = min(until, self._mode_ends)
                self.renew_fast_path(until)
        elif (is_open or mode is Mode.FORCED_OPEN) and not self.meter.has_priorities:
            end = self._circuit.retry_at if is_open else self._mode_ends
            path.refusal = (
                self.name,
                end,
                answer.retry_after,
                without_text(self._error_to_show()) or None,
                answer.reason,
            )
            path.refuses_until = min(until, end - 0.001)

    # Counting outcomes.

    def succeed(self, ticket: Ticket, started: float, took: float) -> None:
        path = self.fast_path
        if ticket == path.ticket:
            path.succeed(took, path.now())
        else:
            self._settle(ticket, [took], started)
        if path.admits_until == -inf:  # It is not opened for a process's first calls.
            self.context.sync.flush_outcome(self.name, is_probe=bool(ticket.probe))

    def fail(
        self,
        ticket: Ticket,
        started: float,
        took: float,
        error: BaseException | None,
        description: str,
        retry_after: float,
        *,
        is_injected: bool,
    ) -> None:
        context, (kind, place) = self.context, layout.failure_group(error, description)
        group = kind, "a rehearsal" if is_injected else place
        now = context.now()
        is_first = now - self._last_error_at > HEARTBEAT_SECONDS
        with context.locked():
            self._last_error, self._last_error_at = description, now
            context.recorder.fail(self.meter.subject, now, group, description)
            self.news += 1
            self._last_error_is_injected = is_injected
            if is_injected:
                self._note(Counts(injected=1), now)
            is_buffered = False
            if is_injected and not self._in_rehearsal:
                # It came from a call inside this one, and is no evidence against this dependency.
                self._note(Counts(calls=1, failures=1), now)
                self._apply(ticket, [], started)
            elif not retry_after and self._buffer_failure(ticket, started, took, now):
                is_buffered = True
            else:
                # A server may ask for any pause, but a stored report holds only plausible times.
                self._apply(ticket, [took], started, 1, min(retry_after, YEAR))
        if is_first or ticket.probe:
            context.sync.hurry()
        if events.anyone_listens:
            context.listeners.emit(
                CallFailed(self.name, error, description, took, injected=is_injected)
            )
        self.announce()
        if not is_buffered:
            context.sync.flush_outcome(self.name, is_probe=bool(ticket.probe))

    def ignore(self, ticket: Ticket) -> None:
        if ticket.probe:
            self._settle(ticket, [], 0.0)
            self.context.sync.flush_outcome(self.name, is_probe=True)

    def note(self, counts: Counts) -> None:
        """Count what cannot move the circuit, such as a refusal or a retry."""
        with self.context.locked():
            self._note(counts, self.context.now())

    def note_blind_spot(self, message: str) -> None:
        if not self._blind_spot:
            self._blind_spot = message
            self.news += 1
        self.meter.activity += 1

    @property
    def failed_at(self) -> float:
        return self._last_error_at

    def has_failed_lately(self) -> bool:
        return self.context.now() - self._last_error_at <= self.policy.window

    def _settle(self, ticket: Ticket, took: list[float], started: float) -> None:
        with self.context.locked():
            self._apply(ticket, took, started)
        if ticket.probe:
            self.context.sync.hurry()
        self.announce()

    # Reporting to the fleet.

    def activity(self) -> int:
        guards, path = self.guards.peek(), self.fast_path
        buffered = len(path.durations) + len(path.failures) + len(path.refused)
        return self.meter.activity + buffered + (guards.bulkhead.changes if guards else 0)

    def slots_in_use(self) -> int:
        guards = self.guards.peek()
        return len(guards.bulkhead.taken) if guards else 0

    def report(self) -> WorkerReport:
        with self.context.locked():
            self._count_buffered(self.fast_path)
            now, circuit, member = self.context.now(), self._circuit, self._member
            traffic, origins = circuit.traffic.at(now, self.policy.window), self.declared.origins
            if limiter := self.meter.limiter:
                limiter.forget_if_idle(now)
            return WorkerReport(
                name=self.name,
                at=now,
                state=circuit.state,
                since=circuit.since,
                retry_at=-inf if circuit.state is State.CLOSED else circuit.retry_at,
                reason=circuit.reason,
                last_success=circuit.last_success,
                last_error=self._error_to_show(),
                last_error_at=self._last_error_at,
                counts=traffic.total,
                reset=self._settings.reset,
                declared=self.declared.fields if self.made_at_run_time else None,
                tally=member.tally if self._is_in_fleet() else None,
                last_closing=member.last_closing,
                slots=self.slots_in_use(),
                origins=origins if self.made_at_run_time else Origins(origins.allows),
                options=self.declared.options,
                group=self.parent or self.meter.subject.group or "",
                is_keyed=bool(self.parent),
                began=traffic.buckets[0][0] if traffic.buckets else now,
                latency=self.meter.recent.all(),
                run=self._run,
                run_began=self._run_began if self._run else -inf,
                blind_spot=self._blind_spot,
                admitted=limiter.limit.admitted if limiter else 1.0,
                limit_reason=limiter.limit.reason if limiter else "",
                own_load=limiter and limiter.report(),
                injected=self.is_rehearsing(),
            )

    def is_healthy(self) -> bool:
        return self._circuit.state is State.CLOSED and not self.has_failed_lately()
