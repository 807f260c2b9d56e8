"""One breaker's state in this process, shared by every call site that uses its name.

It runs the state machine under the registry's lock, keeps the fast path in step with the circuit,
the operator and the fleet, and tells listeners only after it has released the lock.
"""

import os
from math import inf

from cb_core.circuit import machine
from cb_core.circuit.machine import NO_EVIDENCE, Circuit, Refusal, State, Step, Ticket
from cb_core.circuit.policy import running_policy
from cb_core.circuit.tally import Outcome
from cb_core.circuit.window import Counts
from cb_core.config.declaration import NO_DECLARATION, Declaration, Layer
from cb_core.config.priorities import Priority
from cb_core.errors import RejectedError
from cb_core.events import CallFailed, CallRejected, StateChanged, listeners
from cb_core.fleet import declarations
from cb_core.fleet.announcer import announce
from cb_core.fleet.declarations import CIRCUIT_FIELDS, NOTHING, Declared
from cb_core.fleet.fleet_circuit import NO_FLEET, FleetCircuit
from cb_core.fleet.injection import ALLOWED, MARK, Fault, Injection
from cb_core.fleet.member import Member
from cb_core.fleet.probes import NO_LEASE
from cb_core.fleet.records import (
    HEARTBEAT_SECONDS,
    NO_SETTINGS,
    Mode,
    Origins,
    Settings,
    WorkerReport,
)
from cb_core.guards.base import Guarded, Rejection
from cb_core.guards.shedding import Dials
from cb_core.history import failure_groups, intervals
from cb_core.history.recorder import Subject
from cb_core.runtime import deadlines
from cb_core.runtime.context import WorkerContext
from cb_core.runtime.fast_path import BUFFER, Failure, FastPath, drain
from cb_core.runtime.meter import Meter
from cb_core.runtime.options import CallOptions
from cb_core.util.process import PerProcess, chance
from cb_core.util.values import YEAR

FAST_PATH_SECONDS = 1.0  # How long buffered calls may wait to be counted while more keep coming.
BUFFERED_FAILURES = 32
QUIET_CALLS = 10  # Fewer successes than this may wait for the next report to be counted.
ABANDONED_SECONDS = 3600.0  # A circuit that nobody has probed for this long may be dropped.
_CIRCUIT_MODES = (Mode.AUTO, Mode.SHADOW)  # The modes in which the circuit runs.

Path = FastPath["BreakerState"]


class BreakerState:
    def __init__(self, name: str, context: WorkerContext, layer: Layer) -> None:
        self.name = name
        self.context = context
        self.layer = layer  # Its entry in the settings.
        self.declaration = NO_DECLARATION  # What code says of it.
        self.declared = self._layered()
        self.policy = running_policy(self.declared.fields)
        self.meter = Meter(Subject(name), context.recorder)
        self.guards = PerProcess(
            lambda: context.new_guards(name, self._names, self.meter.recent, self.made_at_run_time)
        )
        self.fast_path: Path = FastPath(self, context.now, Ticket(0))
        self.news = 0  # Grows with everything that the fleet should hear of at once.
        self.parent = ""  # For a key's breaker: the name that `protect` was given.
        self.users: set[object] = set()  # Weak references to running calls, which keep it.
        self.dropped_probes: list[Ticket] = []  # By the garbage collector.
        self._settings = NO_SETTINGS
        self._declared_by_others = NOTHING
        self._circuit = Circuit()
        self._member = Member()
        self._fleet = NO_FLEET  # As the store has it, whether or not this worker takes part.
        self._last_error, self._last_error_at = "", -inf
        self._run = 0  # Failures since the last success. The circuit forgets them as it opens.
        self._run_began = self._run_ended = -inf
        self._fault_dials = Dials()
        self._blind_spot = ""  # A call site whose work it cannot follow.
        self._unannounced: list[StateChanged] = []
        self._mode_ends = inf  # Of the mode in which the fast path was opened.
        self._pid = os.getpid()

    # What code, the operator and the fleet say.

    @property
    def made_at_run_time(self) -> bool:
        return self.meter.subject.group is not None

    def _names(self) -> list[str]:
        """Those by which an operator's rule can mean it."""
        return [self.name, self.parent] if self.parent else [self.name]

    @property
    def mode(self) -> Mode:
        return self._settings.mode_under(self.policy, self.context.now())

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
        return declarations.layered(context.defaults, code, self.layer)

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
            self.follow(fleet)
            self.fast_path.shut()

    def follow(self, fleet: FleetCircuit) -> None:
        """Obey the fleet's circuit."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            self._fleet, member = fleet, self._member
            if not self.policy.shared:
                fleet = NO_FLEET
            if self.meter.limiter:
                self.meter.limiter.follow(fleet.limit, self.context.offset())
            is_polled = fleet.is_closed and fleet.poll_id != member.fleet.poll_id
            after = member.follow(self._circuit, fleet, self.policy)
            if self.meter.activity and (is_polled or after.generation != self._circuit.generation):
                self.news += 1
            self._take((after, None))

    # Admitting calls.

    def admit(self, options: CallOptions) -> Ticket:
        """Admit a call or raise its rejection, and let the fast path answer the next ones."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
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
        self.refuse(
            options.errors.open(
                self.name, answer.retry_after, self._error_to_show() or None, answer.reason
            ),
            Counts(refused=1),
            shadow=mode is Mode.SHADOW,
        )
        return NO_EVIDENCE

    def refuse(self, error: RejectedError, counts: Counts, *, shadow: bool) -> None:
        """Count, announce and raise a rejection. In shadow mode it is not raised."""
        self.note(Counts(shadowed=1) if shadow else counts)
        self.announce_rejection(error, shadow=shadow)
        if not shadow:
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

    def draw_fault(self, level: Priority) -> Fault | None:
        """Return the fault that a rehearsal has for this call, if any."""
        injection = self._injection_here()
        if injection is None:
            return None
        with self.context.locked():
            is_chosen = self._fault_dials.next(level) < injection.fault.share
        return injection.fault if is_chosen else None

    def _injection_here(self) -> Injection | None:
        injection = self._settings.injection and self._settings.injection_at(self.context.now())
        is_allowed = injection and (injection.is_a_tests or self.context.allows_injection)
        return injection if is_allowed else None

    def is_rehearsing(self) -> bool:
        """Tell whether a rehearsal, in any worker, is why calls are refused now."""
        is_still_open = self._circuit.state is not State.CLOSED and MARK in self._error_to_show()
        is_live = self._settings.injection_at(self.context.now()) is not None
        return (is_live or is_still_open) and self.mode is not Mode.FORCED_OPEN

    def lets_calls_through(self) -> bool:
        mode, is_closed = self.mode, self._circuit.state is State.CLOSED
        return is_closed if mode is Mode.AUTO else mode is not Mode.FORCED_OPEN

    def would_probe(self) -> bool:
        """Tell whether a call would be the fleet's probe, if this worker had the lease."""
        if not self._member.following or self.mode not in _CIRCUIT_MODES:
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
        if mode in _CIRCUIT_MODES:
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

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if self._injection_here():
            return False
        if mode not in _CIRCUIT_MODES:
            return mode is Mode.FORCED_CLOSED
        is_limited = self.meter.limiter and self.meter.limiter.is_limiting
        return not is_limited and machine.admits_all(self._circuit, self.policy, now)

    def _error_to_show(self) -> str:
        """Return the last error: the fleet's while this worker follows it, otherwise its own."""
        return (self._member.following and self._fleet.last_error) or self._last_error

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
    ) -> None:
        context, group = self.context, failure_groups.group(error, description)
        now = context.now()
        is_first = now - self._last_error_at > HEARTBEAT_SECONDS
        with context.locked():
            self._last_error, self._last_error_at = description, now
            context.recorder.fail(self.meter.subject, now, group, description)
            self.news += 1
            if is_injected := MARK in description:
                self._note(Counts(injected=1), now)
            is_buffered = not retry_after and self._buffer_failure(ticket, started, took, now)
            if not is_buffered:
                # A server may ask for any pause, but a stored report holds only plausible times.
                self._apply(ticket, [took], started, 1, min(retry_after, YEAR))
        if is_first or ticket.probe:
            context.sync.hurry()
        if listeners.anyone_listens:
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

    def has_failed_lately(self) -> bool:
        return self.context.now() - self._last_error_at <= self.policy.window

    def announce(self) -> None:
        """Log and emit the transitions made so far. Never called on the sync thread."""
        if not self._unannounced:
            return
        with self.context.locked():
            changes, self._unannounced = self._unannounced, []
        self.context.sync.hurry()
        for change in changes:
            announce(change, self.context.listeners)

    def announce_rejection(self, error: RejectedError, *, shadow: bool) -> None:
        self.context.listeners.emit(
            CallRejected(self.name, error, shadow, injected=self.is_rehearsing())
        )

    def _note(self, counts: Counts, now: float) -> None:
        if (counts.refused or counts.fallbacks) and self.is_rehearsing():
            counts = counts._replace(injected=counts.refused, injected_fallbacks=counts.fallbacks)
        counts = self.meter.note(counts, now)
        self._circuit = machine.observe(self._circuit, counts, self.policy, now)

    def _settle(self, ticket: Ticket, took: list[float], started: float) -> None:
        with self.context.locked():
            self._apply(ticket, took, started)
        if ticket.probe:
            self.context.sync.hurry()
        self.announce()

    def _apply(
        self, ticket: Ticket, took: list[float], started: float, failures: int = 0, wait: float = 0
    ) -> None:
        self._count_buffered(self.fast_path)  # The calls that came first must count first.
        now = self.context.now()
        counts = self.meter.calls(took, now, self.policy, failures) if took else Counts()
        self._step(ticket, Outcome(counts, started, now, wait, chance.random()))

    def _step(self, ticket: Ticket, outcome: Outcome) -> None:
        if not ticket.probe and self._settings.mode_at(outcome.ended) is Mode.FORCED_CLOSED:
            ticket = NO_EVIDENCE
        self._count_run(outcome)
        member, probes = self._member, self.context.probes
        after, transition = machine.settle(self._circuit, ticket, outcome, self.policy)
        if probes:
            is_alert = self.meter.limiter and self.meter.limiter.is_alert
            if outcome.counts.slow or is_alert or (member.tally.run and outcome.counts.calls):
                self.news += 1
            if self.context.sync.is_fair_evidence(self.name):
                member.count(ticket, outcome, self.policy)
            if transition and transition.new is State.CLOSED:
                member.start_afresh(after)
            if held := member.probes.pop(ticket, None):
                probes.finish(self.name, *held, outcome, self._last_error)
                transition = transition if held[1] == NO_LEASE else None
        self._take((after, transition))

    def _count_run(self, outcome: Outcome) -> None:
        if outcome.is_failure:
            is_stale = outcome.started - self._run_ended > self.policy.window
            if not self._run or (is_stale and self._circuit.state is State.CLOSED):
                self._run, self._run_began = 0, outcome.ended
            self._run, self._run_ended = self._run + 1, outcome.ended
        elif outcome.counts.calls:
            self._run = 0

    def _take(self, step: Step) -> None:
        """Make the machine's answer the present state, and bring the fast path in line with it."""
        before, (self._circuit, transition) = self._circuit, step
        now = self.context.now()
        mode = self._settings.mode_under(self.policy, now)
        if transition:
            cool_down = self._circuit.retry_at - now if transition.new is State.OPEN else None
            change = StateChanged(
                self.name,
                *transition,
                cool_down,
                self._last_error or None,
                mode is Mode.SHADOW,
                injected=MARK in self._last_error or bool(self._injection_here()),
            )
            self._unannounced.append(change)
            self.context.journal(change)
            if before.state is not State.CLOSED and not (self._is_in_fleet() or self.policy.shadow):
                self.context.recorder.interval(
                    self.meter.subject, intervals.OPEN, before.since, now
                )
            self.news += 1

        if self._circuit.state is State.CLOSED and self._circuit.generation != before.generation:
            self._run = 0
        is_judged = self._circuit.state is State.CLOSED and mode in _CIRCUIT_MODES
        ticket = Ticket(self._circuit.generation) if is_judged else NO_EVIDENCE
        if ticket != self.fast_path.ticket:
            self._replace_fast_path(ticket, now)
        path = self.fast_path
        path.slow = self.policy.slow_call or inf
        path.limit = 0 if machine.success_may_open(self._circuit, self.policy) else BUFFER
        if limiter := self.meter.limiter:
            if self._circuit.generation != before.generation:
                limiter.circuit_moved(now, is_open=self._circuit.state is not State.CLOSED)
            path.slow = min(path.slow, limiter.slow)
            path.limit = 0 if limiter.is_alert else path.limit
        if not self._admits_all(mode, now):
            path.shut()

    def _is_in_fleet(self) -> bool:
        return self.policy.shared and self.context.probes is not None

    # The fast path.

    def count_buffered(self, path: Path) -> None:
        with self.context.locked():
            self._count_buffered(path)
        self.announce()

    def drain(self) -> None:
        """Count the calls in the fast path's buffers, and leave any announcing to a caller."""
        with self.context.locked():
            self._count_buffered(self.fast_path)

    def drain_unless_quiet(self) -> None:
        """A few successes cost as much to count as a thousand, so let them add up."""
        path = self.fast_path
        path.began = min(path.began, path.ended) if path.durations else inf
        # They count as of the newest, which must move none by more than a twelfth of the window.
        longest = min(HEARTBEAT_SECONDS, self.policy.window / 12)
        is_few = len(path.durations) < QUIET_CALLS and not (path.failures or path.refused)
        if not is_few or self._member.tally.run or self.context.now() - path.began >= longest:
            self.drain()

    def renew_fast_path(self, until: float) -> None:
        """Keep an open fast path open, now that the store has been read. Call it under the lock."""
        path = self.fast_path
        if path.admits_until > -inf:
            path.admits_until = until = min(until, self._mode_ends)
            # Calls on the plain path do not look at their priority.
            is_plain = not (self.policy.has_guards or self.meter.has_priorities)
            path.plain_until = until if is_plain else -inf
            path.until = -inf if deadlines.are_in_use else path.plain_until

    def _prepare_fast_path(self, mode: Mode, answer: Ticket | Refusal, now: float) -> None:
        """Let the next calls have this one's answer, if nothing but time can change it."""
        context, path = self.context, self.fast_path
        is_shedding = context.rules and self.guards.get().shedder.in_force(now)
        if is_shedding or context.sync.has_first_calls(self.name):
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
                self._error_to_show() or None,
                answer.reason,
            )
            path.refuses_until = min(until, end - 0.001)

    def _buffer_failure(self, ticket: Ticket, started: float, took: float, now: float) -> bool:
        """Leave a failure to be counted with the successes, if it cannot open the circuit."""
        path = self.fast_path
        failures, successes = path.failures, len(path.durations)
        if ticket != path.ticket or now >= path.admits_until or took > path.slow:
            return False
        if failures:
            follows_a_success = successes > failures[-1].successes_before
            is_safe = follows_a_success and len(failures) < BUFFERED_FAILURES
            is_safe = is_safe and now < failures[0].ended + FAST_PATH_SECONDS
        else:
            until = now + FAST_PATH_SECONDS
            is_safe = successes > 0 and machine.can_absorb(
                self._circuit, BUFFERED_FAILURES, self.policy, until
            )
        if is_safe:
            failures.append(Failure(started, took, now, successes))
        return is_safe

    def _count_buffered(self, path: Path) -> None:
        if self._pid != os.getpid():
            # The parent's probes are not running here, and the fleet has the parent's evidence.
            self._pid, self._circuit = os.getpid(), machine.without_calls(self._circuit)
            self._member.start_afresh(self._circuit)
            self._member.probes.clear()
        if path.refused:
            times = drain(path.refused)
            self._note(Counts(refused=len(times)), times[-1])
        if path.durations:
            durations, failures, path.failures = drain(path.durations), path.failures, []
            # A failure that no success has followed may begin a run, so it is counted alone.
            is_last = failures and failures[-1].successes_before == len(durations)
            last = failures.pop() if is_last else None
            durations += [failure.duration for failure in failures]
            counts = self.meter.calls(durations, path.ended, self.policy, len(failures))
            began, path.began = min(path.began, path.ended), inf
            self._step(path.ticket, Outcome(counts, began, path.ended, 0, chance.random()))
            if last:
                counts = self.meter.calls([last.duration], last.ended, self.policy, 1)
                self._step(path.ticket, Outcome(counts, last.started, last.ended))
        while self.dropped_probes:
            self._step(self.dropped_probes.pop(), Outcome(Counts(), 0.0, 0.0))

    def _replace_fast_path(self, ticket: Ticket, now: float) -> None:
        old, self.fast_path = self.fast_path, FastPath(self, self.context.now, ticket)
        old.shut()
        old.limit = 0  # So calls that are still running on it are counted as they end.
        if old.refused:
            self._note(Counts(refused=len(drain(old.refused))), now)
        if old.durations:
            late = self.meter.calls(drain(old.durations), now, self.policy)
            self._circuit = machine.observe(self._circuit, late, self.policy, now)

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
            limiter = self.meter.limiter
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
            )

    def is_idle(self, now: float, own: Settings) -> bool:
        """Tell whether dropping it would lose nothing. `own` leaves out its parent's settings."""
        if own.applies(now) or self.slots_in_use():
            return False
        if self._circuit.state is not State.CLOSED:
            return now - self._circuit.retry_at > ABANDONED_SECONDS
        return not self.has_failed_lately()
