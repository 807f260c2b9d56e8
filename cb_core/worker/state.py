"""One breaker's state in this process, shared by every call site that uses its name.

It moves the circuit under the registry's lock, keeps the fast path in line with it, and tells
listeners only after releasing the lock.
"""

import os
from functools import partial
from math import inf
from typing import NamedTuple

from cb_core import events
from cb_core.circuit import machine, outcomes
from cb_core.circuit.counts import Counts
from cb_core.circuit.declaration import NO_DECLARATION, Declaration
from cb_core.circuit.libraries import mark_as_injected
from cb_core.circuit.machine import NO_EVIDENCE, Admission, Circuit, Refusal, State, Transition
from cb_core.circuit.policy import running_policy
from cb_core.circuit.trip_rules import Outcome
from cb_core.errors import RejectedError
from cb_core.events import CallFailed, CallRejected, StateChanged
from cb_core.fleet.circuits import NO_FLEET, FleetCircuit
from cb_core.fleet.policies import CIRCUIT_FIELDS, NOTHING, ServicePolicy
from cb_core.fleet.records import OPEN
from cb_core.fleet.reports import HEARTBEAT_SECONDS, WorkerReport
from cb_core.fleet.settings import ALLOWED, NO_SETTINGS, Mode, Settings
from cb_core.guards import Guarded, Sampler, worker_share
from cb_core.guards.bulkhead import Bulkhead, HostSlots
from cb_core.guards.pool import Pool
from cb_core.guards.retry import RetryBudget
from cb_core.util.process import PerProcess, chance
from cb_core.util.values import YEAR
from cb_core.worker import callers, deadlines
from cb_core.worker.ambient import note_rejection
from cb_core.worker.context import Limiter, WorkerContext
from cb_core.worker.in_flight import InFlight
from cb_core.worker.local_circuit import LocalCircuit
from cb_core.worker.meter import (
    BUFFER,
    FAST_PATH_SECONDS,
    Batch,
    FastPath,
    Interval,
    Meter,
    Subject,
    drain,
)
from cb_core.worker.rehearsal import RehearsalState

BreakerPath = FastPath["BreakerState"]

QUIET_CALLS = 10  # Fewer successes than this may wait for the next report to be counted.
_CIRCUIT_MODES = (Mode.AUTO, Mode.SHADOW)  # The modes in which the circuit runs.
_LEAST_ROOM = 32  # For failures in the fast path's buffer. A busy breaker has more.
PRESSURE_SECONDS = 5.0  # For which a refusal for want of workers, or a spared call, is reported.
_IGNORED = Batch([], 0, 0.0, 0.0)


class Guards(NamedTuple):
    pool: Pool
    bulkhead: Bulkhead
    sampler: Sampler  # For the gates.


class BreakerState:
    def __init__(self, name: str, context: WorkerContext, entry: Declaration) -> None:
        self.name = name
        self.context = context
        self.entry = entry  # In the program's settings.
        self.declaration = NO_DECLARATION  # What code says of it.
        self.declared = self._service_policy()
        self.policy = running_policy(self.declared.fields)
        self.local = LocalCircuit(name, context.probes)
        self.rehearsal = RehearsalState(context.now)
        self.meter = Meter(Subject(name), context.ledger)
        self.limiter: Limiter | None = None  # While the policy is adaptive.
        self.guards = PerProcess(self._new_guards)
        self.retry_budget = RetryBudget(context.locked)
        self.in_flight = InFlight()
        self.fast_path: BreakerPath = FastPath(
            self, context.now, Admission(0), self.in_flight.starts
        )
        self.spared_at = -inf  # When it last let a healthy endpoint past its open circuit.
        self._pressure, self._pressed_at = "", -inf  # Why it refuses calls for want of workers.
        self.news = 0  # Grows with everything that the fleet should hear of at once.
        self.last_error, self.failed_at = "", -inf
        self.dropped_probes: list[Admission] = []  # By the garbage collector.
        self.parent = ""  # For a key's breaker: the name that `protect` was given.
        self.last_used = -inf  # For a name made at run time.
        self.users: set[object] = set()  # Weak references to running calls, which keep it.
        self._settings = NO_SETTINGS  # An operator's.
        self._modes = Mode.AUTO, Mode.AUTO  # Before and after `_settings.until`.
        self._mode_ends = inf  # Of the mode in which the fast path was opened.
        self._fleet = NO_FLEET  # As the store has it, whether or not this worker takes part.
        self._declared_by_others = NOTHING
        self._blind_spot = ""  # A call site whose work it cannot follow.
        self._unannounced: list[StateChanged] = []
        self._pid = os.getpid()

    def _new_guards(self) -> Guards:
        context, name = self.context, self.name
        warn = partial(context.warnings.once, HostSlots)
        host_slots = HostSlots(lambda: context.host_key() + name, self.made_at_run_time, warn)
        locked = context.locked
        return Guards(Pool(name, locked), Bulkhead(host_slots, locked), Sampler())

    # What code, the operator and the fleet say.

    @property
    def made_at_run_time(self) -> bool:
        return self.meter.subject.group is not None

    @property
    def names(self) -> list[str]:
        """Those by which an operator can mean it."""
        return [self.name, self.parent] if self.parent else [self.name]

    @property
    def mode(self) -> Mode:
        return self._modes[self.context.now() >= self._settings.until]

    @property
    def has_expired_switch(self) -> bool:
        return self._settings.mode is not self._settings.mode_at(self.context.now())

    @property
    def untuned(self) -> ServicePolicy:
        """Where this worker gives the circuit no option of its own, it has other services'."""
        is_shared = self._settings.tuning.get("shared", self.declared.fields.get("shared", True))
        others = self._declared_by_others if is_shared else NOTHING
        return self.declared.under(others, CIRCUIT_FIELDS)

    @property
    def has_own_timeout(self) -> bool:
        """Tell whether an operator or its own settings give it one, and not code or defaults."""
        return bool(self._settings.tuning.get("timeout", self.entry.fields.get("timeout")))

    def declare(self, declaration: Declaration) -> None:
        with self.context.locked():
            merged = self.declaration.merged(declaration, self.name)
            if merged is not self.declaration:
                self.configure(merged, self.entry)

    def configure(self, declaration: Declaration, entry: Declaration) -> None:
        """Work out the policy anew from what code and settings say. Call it under the lock."""
        self.declaration, self.entry = declaration, entry
        self.declared = self._service_policy()
        self.adopt(self._settings, self._fleet)

    def _service_policy(self) -> ServicePolicy:
        context, code = self.context, self.declaration
        code = code.allowing(ALLOWED) if context.allows_injection else code
        return ServicePolicy.of(context.defaults, code, self.entry)

    def inherit(self, declared_by_others: ServicePolicy) -> None:
        with self.context.locked():
            before, self._declared_by_others = self.untuned, declared_by_others
            if self.untuned != before:
                self.adopt(self._settings, self._fleet)

    def adopt(self, settings: Settings, fleet: FleetCircuit) -> None:
        """Obey an operator's settings. On the sync thread, so announcing is left to a caller."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            was_reset = settings.reset not in ("", self._settings.reset)
            self._settings, ordered = settings, settings.rehearsal
            self.policy = policy = running_policy({**self.untuned.fields, **settings.tuning})
            self._modes = settings.mode_under(policy, -inf), settings.mode_under(policy, inf)
            is_allowed = ordered and (ordered.is_a_tests or self.context.allows_injection)
            self.rehearsal.ordered = ordered if is_allowed else None
            if was_reset or policy.adaptive != bool(self.limiter):
                self._new_limiter()
            if policy.deadline:
                deadlines.note_use()
            if was_reset:
                self._reset()
            self.follow(fleet)
            self.fast_path.shut()

    def _new_limiter(self) -> None:
        make = self.context.new_limiter
        self.limiter = make() if make and self.policy.adaptive else None

    def _reset(self) -> None:
        if self.meter.activity:
            self.last_error, self.failed_at = "", -inf
            self.news += 1
        before = self.local.circuit
        self._moved(before, self.local.reset(self.context.now()))
        self.rehearsal.is_really_failing = False

    def follow(self, fleet: FleetCircuit) -> None:
        """Obey the fleet's circuit."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            self._fleet, local = fleet, self.local
            self._begin_or_end_rehearsal()
            if self.rehearsal.is_on or not self.policy.shared:
                fleet = NO_FLEET
            if self.limiter:
                self.limiter.follow(fleet)
            is_polled = fleet.is_closed and fleet.poll_id != local.fleet.poll_id
            before = local.circuit
            local.follow(fleet, self.policy)
            if self.meter.activity and (is_polled or local.circuit.generation != before.generation):
                self.news += 1
            self._moved(before)

    def _begin_or_end_rehearsal(self) -> None:
        is_outage = self.policy.shared and not self._fleet.is_closed and self.mode in _CIRCUIT_MODES
        if self.rehearsal.begin_or_end(is_closed=self.local.is_closed, is_outage=is_outage):
            self.news += bool(self.meter.activity)
            if not self.rehearsal.is_on:  # Forget what the faults taught it.
                self._new_limiter()
                before = self.local.circuit
                self.local.forget_evidence(self.policy)
                self._moved(before)

    # Admitting calls.

    def admit(self, *, may_probe: bool) -> Admission | Refusal:
        """Ask the circuit, and let the fast path give the next calls the same answer."""
        with self.context.locked():
            self._count_buffered(self.fast_path)
            if self.rehearsal.is_on:
                self.follow(self._fleet)  # It may have run out.
            now, before, transition = self.context.now(), self.local.circuit, None
            mode = self._modes[now >= self._settings.until]
            if mode in _CIRCUIT_MODES:
                transition, answer = self.local.admit(self.policy, now, may_probe=may_probe)
            else:
                answer = NO_EVIDENCE if mode is Mode.FORCED_CLOSED else self._forced_refusal(now)
            self._moved(before, transition)
            self._open_fast_path(mode, answer, now)
        try:
            self.announce()
        except BaseException:  # A listener was aborted, and no attempt will give the probe back.
            if isinstance(answer, Admission):
                self.ignore(answer)
            raise
        return answer

    def ask_gates(self, permit: Guarded) -> Refusal | None:
        with self.context.locked():
            self._count_buffered(self.fast_path)  # A gate may go by the latency.
            asked = self.names, self.meter.recent, permit, self.guards.get().sampler
            return next(filter(None, (gate.refusal(*asked) for gate in self.context.gates)), None)

    def ask_limiter(self, permit: Guarded) -> Refusal | None:
        with self.context.locked():
            limiter = self.limiter
            if not (limiter and limiter.is_limiting) or self.mode is Mode.FORCED_CLOSED:
                return None
            self.news += 1
            return limiter.admit(permit, self.in_flight)

    def _forced_refusal(self, now: float) -> Refusal:
        settings = self._settings
        why = f" ({settings.reason})" if settings.reason else ""
        wait = settings.until - now if settings.until < inf else self.policy.longest_cool_down
        return Refusal(f"an operator forced it open{why}", wait)

    def is_shadowed(self, only_watches: bool) -> bool:
        """Tell whether a call site's rejections are only counted."""
        mode = self.mode
        if mode is Mode.AUTO and only_watches:
            # The operator and the breaker's own settings have the last word.
            return "shadow" not in self._settings.tuning and "shadow" not in self.entry.fields
        return mode is Mode.SHADOW

    def refuse(self, error: RejectedError, counts: Counts, *, shadow: bool) -> None:
        """Count, announce and raise a rejection. In shadow mode it is not raised."""
        is_by_a_rule = counts.shed > counts.limited or counts.over_quota
        if is_injected := self.is_rehearsing() and not is_by_a_rule:
            mark_as_injected(error)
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

    def is_rehearsing(self) -> bool:
        """Tell whether a rehearsal is why this worker refuses calls, if it does."""
        rehearsal = self.rehearsal
        return rehearsal.is_on and not (
            rehearsal.is_really_failing or self.mode is Mode.FORCED_OPEN
        )

    def lets_calls_through(self) -> bool:
        mode = self.mode
        return self.local.is_closed if mode is Mode.AUTO else mode is not Mode.FORCED_OPEN

    def spares_endpoints(self) -> bool:
        """Tell whether HTTP statuses are why its circuit is not closed.

        Another kind of failure here stops that for a cool-down, by when a probe should know more.
        """
        if self.local.is_closed or self.mode not in _CIRCUIT_MODES or self.rehearsal.is_on:
            return False
        is_recent = self.context.now() - self.failed_at < self.policy.reset_timeout
        own = self.last_error if is_recent else self.error_to_show
        return self.error_to_show.startswith("HTTP ") and own.startswith("HTTP ")

    def lacks_probes(self) -> bool:
        """Tell whether its open circuit has been waiting for a probe for a whole window."""
        return self.context.now() >= self.local.circuit.retry_at + self.policy.window

    def would_probe(self) -> bool:
        """Tell whether a call would be the fleet's probe, if this worker had the lease."""
        *_, answer = machine.admit(self.local.circuit, self.policy, self.context.now())
        is_following = self.local.is_following and self.mode in _CIRCUIT_MODES
        return is_following and isinstance(answer, Admission)

    def is_probing(self, admission: Admission) -> bool:
        """Tell whether calls made inside the admitted one are part of a probe."""
        has_lease = machine.is_probing(self.local.circuit, admission, self.context.now())
        return has_lease and self.mode is not Mode.FORCED_OPEN

    def is_ramping(self, admission: Admission) -> bool:
        """Tell whether the call was admitted during a ramp-up that has not ended."""
        ramping = not machine.admits_all(self.local.circuit, self.policy, self.context.now())
        return ramping and admission != NO_EVIDENCE and admission == self.fast_path.admission

    @property
    def error_to_show(self) -> str:
        """The last error: the fleet's while this worker follows it, otherwise its own."""
        return (self.local.is_following and self._fleet.last_error) or self.last_error

    # Counting outcomes.

    def succeed(self, admission: Admission, started: float, took: float) -> None:
        path = self.fast_path
        if admission == path.admission:
            path.succeed(took, path.now())
        else:
            self._settle(admission, Batch([took], 0, started, path.now()))
        if path.admits_until == -inf:  # It is not opened for a process's first calls.
            self.context.sync.flush_outcome(self.name, is_probe=bool(admission.probe))

    def fail(
        self,
        admission: Admission,
        started: float,
        took: float,
        error: BaseException | None,
        description: str,
        retry_after: float,
        *,
        is_injected: bool,
    ) -> None:
        context, (kind, place) = self.context, outcomes.failure_group(error, description)
        place, now = "a rehearsal" if is_injected else place, context.now()
        is_first = now - self.failed_at > HEARTBEAT_SECONDS
        if started <= self.in_flight.counted_until and not admission.probe:
            admission = NO_EVIDENCE  # It was evidence already, while it was stuck.
        with context.locked():
            self.last_error, self.failed_at = description, now
            self.rehearsal.injected_last_error = is_injected
            self.news += 1
            context.ledger.add_failure((self.meter.subject, kind, place, description), now)
            is_plain = not (is_injected or retry_after)
            is_buffered = is_plain and self._buffer_failure(admission, started, took, now)
            if is_injected:
                self._note(Counts(injected=1), now)
            if is_injected and not self.rehearsal.is_on:
                # It came from a call inside this one, and is no evidence against this dependency.
                self._note(Counts(calls=1, failures=1), now)
                self._apply(admission, _IGNORED)
            elif not is_buffered:
                # A server may ask for any pause, but a stored report holds only plausible times.
                self._apply(admission, Batch([took], 1, started, now), min(retry_after, YEAR))
        if is_first or admission.probe:
            context.sync.hurry()
        if events.anyone_listens:
            failed = CallFailed(self.name, error, description, took, injected=is_injected)
            context.listeners.emit(failed)
        if not is_buffered:
            self.announce()
            context.sync.flush_outcome(self.name, is_probe=bool(admission.probe))

    def ignore(self, admission: Admission) -> None:
        if admission.probe:
            self._settle(admission, _IGNORED)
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

    def note_pressure(self, reason: str) -> None:
        """It is refusing calls for want of workers, which the fleet is to hear of."""
        now = self.context.now()
        self.news += now - self._pressed_at > PRESSURE_SECONDS
        self._pressure, self._pressed_at = reason, now

    def watch_calls(self) -> None:
        """Count the stuck calls as failures, and have long ones reported. Called in each round."""
        if not self.in_flight.needs_a_look:
            return
        with self.context.locked():
            self._count_buffered(self.fast_path)
            now, latency = self.context.now(), self.meter.recent.all()
            self.news += self.in_flight.is_news(now, latency)
            for started in self.in_flight.newly_stuck(now, latency, self.policy):
                if self.local.is_closed and started > self.local.circuit.since:
                    self._count_as_stuck(started, now)

    def _count_as_stuck(self, started: float, now: float) -> None:
        self.last_error, self.failed_at = f"Stuck (no answer in {now - started:.0f} s)", now
        outcome = Outcome(Counts(1, 1), started, now, 0, chance.random(), is_running=True)
        before, admission = self.local.circuit, self.fast_path.admission
        self.news += 1
        self._moved(
            before,
            self.local.settle(admission, outcome, self.policy, self.last_error, is_fair=True),
        )

    def has_failed_lately(self) -> bool:
        return self.context.now() - self.failed_at <= self.policy.window

    def _settle(self, admission: Admission, batch: Batch) -> None:
        with self.context.locked():
            self._apply(admission, batch)
        if admission.probe:
            self.context.sync.hurry()
        self.announce()

    # Moving the circuit, under the lock.

    def _note(self, counts: Counts, now: float) -> None:
        if counts.fallbacks and self.is_rehearsing():
            counts = counts._replace(injected_fallbacks=counts.fallbacks)
        self.local.observe(self.meter.note(counts, now), self.policy, now)

    def _measure(self, batch: Batch) -> Counts:
        if self.limiter:
            self.limiter.count(batch)
        return self.meter.measure(batch, self.policy)

    def _apply(self, admission: Admission, batch: Batch, retry_after: float = 0) -> None:
        self._count_buffered(self.fast_path)  # The calls that came first must count first.
        self._step(admission, batch._replace(ended=self.context.now()), retry_after)

    def _step(self, admission: Admission, batch: Batch, retry_after: float = 0) -> None:
        counts = self._measure(batch) if batch.durations else Counts()
        outcome = Outcome(counts, batch.started, batch.ended, retry_after, chance.random())
        mode = self._modes[batch.ended >= self._settings.until]
        if mode is Mode.FORCED_CLOSED and not admission.probe:
            admission = NO_EVIDENCE
        local, rehearsal, before = self.local, self.rehearsal, self.local.circuit
        is_rehearsed = rehearsal.is_on and admission.generation == before.generation
        is_failing = rehearsal.shows_failing(outcome) if is_rehearsed else None
        rehearsal.is_really_failing |= bool(is_failing)
        is_alert = self.limiter and self.limiter.is_alert
        if self.context.probes and (counts.slow or is_alert or (local.tally.run and counts.calls)):
            self.news += 1
        is_fair = self.context.sync.is_fair_evidence(self.name)
        self._moved(
            before, local.settle(admission, outcome, self.policy, self.last_error, is_fair=is_fair)
        )
        if is_failing is False:  # Only now, so that the closing of a real opening is real too.
            rehearsal.is_really_failing = False

    def _moved(self, before: Circuit, transition: Transition | None = None) -> None:
        """Note the circuit's transition, if any, and bring the fast path in line with it."""
        circuit, mode, now = self.local.circuit, self.mode, self.context.now()
        if transition:
            self._note_transition(before, transition, now)
        is_judged = circuit.state is State.CLOSED and mode in _CIRCUIT_MODES
        admission = Admission(circuit.generation) if is_judged else NO_EVIDENCE
        if admission != self.fast_path.admission:
            self._replace_fast_path(admission, now)
        path = self.fast_path
        path.slow = self.policy.slow_call or inf
        path.limit = 0 if machine.success_may_open(circuit, self.policy) else BUFFER
        if limiter := self.limiter:
            if circuit.generation != before.generation:
                limiter.circuit_moved(now, is_open=circuit.state is not State.CLOSED)
            path.slow = min(path.slow, limiter.slow)
            path.limit = 0 if limiter.is_alert else path.limit
        if not self._admits_all(mode, now):
            path.shut()

    def _note_transition(self, before: Circuit, transition: Transition, now: float) -> None:
        change = StateChanged(
            self.name,
            *transition,
            self.local.circuit.retry_at - now if transition.new is State.OPEN else None,
            self.last_error or None,
            self.mode is Mode.SHADOW,
            injected=self.is_rehearsing(),
        )
        self._unannounced.append(change)
        self.context.on_transition(change)
        was_an_outage = before.state is not State.CLOSED and not change.injected
        if was_an_outage and not (self._is_in_fleet() or self.policy.shadow):
            self.context.ledger.add(Interval(self.meter.subject, OPEN, before.since, now))
        self.news += 1

    # Telling listeners.

    def announce(self) -> None:
        """Log and emit the transitions made so far. Never called on the sync thread."""
        if not self._unannounced:
            return
        with self.context.locked():
            changes, self._unannounced = self._unannounced, []
        self.context.sync.hurry()
        for change in changes:
            events.announce(change, self.context.listeners)

    def announce_rejection(
        self, error: RejectedError, *, shadow: bool, injected: bool = False
    ) -> None:
        self.context.listeners.emit(CallRejected(self.name, error, shadow, injected=injected))

    # The fast path.

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if self.rehearsal.ordered and self.rehearsal.fault:
            return False
        if mode not in _CIRCUIT_MODES:
            return mode is Mode.FORCED_CLOSED
        is_limited = self.limiter and self.limiter.is_limiting
        return not is_limited and machine.admits_all(self.local.circuit, self.policy, now)

    def _open_fast_path(self, mode: Mode, answer: Admission | Refusal, now: float) -> None:
        """Let the next calls have this one's answer, if nothing but time can change it."""
        context, path, circuit = self.context, self.fast_path, self.local.circuit
        is_gated = any(gate.applies(self.names, self.meter.recent, now) for gate in context.gates)
        if is_gated or self.rehearsal.is_on or context.sync.has_first_calls(self.name):
            return
        self._mode_ends = self._settings.until if now < self._settings.until else inf
        until = min(context.sync.trusted_until(now), now + FAST_PATH_SECONDS)
        is_open = mode is Mode.AUTO and machine.state_at(circuit, now) is State.OPEN
        if isinstance(answer, Admission):
            if self._admits_all(mode, now):
                path.admits_until = min(until, self._mode_ends)
                self.renew_fast_path(until)
        elif (is_open or mode is Mode.FORCED_OPEN) and not self.meter.has_priorities:
            end = circuit.retry_at if is_open else self._mode_ends
            last_error = outcomes.without_text(self.error_to_show) or None
            path.refusal = self.name, end, answer.retry_after, last_error, answer.reason
            path.refuses_until = min(until, end - 0.001)

    def renew_fast_path(self, until: float) -> None:
        """Keep an open fast path open, now that the store has been read. Call it under the lock."""
        path = self.fast_path
        if path.admits_until > -inf:
            path.admits_until = until = min(until, self._mode_ends)
            # Calls on the plain path do not look at their priority.
            is_plain = not (self.policy.has_guards or self.meter.has_priorities)
            path.plain_until = until if is_plain else -inf
            must_look = deadlines.are_in_use or worker_share.any_seat or callers.expected
            path.until = -inf if must_look else path.plain_until

    def _replace_fast_path(self, admission: Admission, now: float) -> None:
        old, self.fast_path = (
            self.fast_path,
            FastPath(self, self.context.now, admission, self.in_flight.starts),
        )
        old.shut()
        old.limit = 0  # So calls that are still running on it are counted as they end.
        if old.refused:
            self._note(Counts(refused=len(drain(old.refused))), now)
        if old.durations:
            late = self._measure(Batch(drain(old.durations), 0, now, now))
            self.local.observe(late, self.policy, now)

    def _buffer_failure(
        self, admission: Admission, started: float, took: float, now: float
    ) -> bool:
        """Leave a failure to be counted with the successes, if it cannot open the circuit."""
        path = self.fast_path
        if admission != path.admission or now >= path.admits_until:
            return False
        if path.durations and not path.failures:
            until = now + FAST_PATH_SECONDS
            circuit = self.local.circuit
            room = max(_LEAST_ROOM, circuit.tally.burst.total.calls // 20)
            is_safe = machine.can_absorb(circuit, room, self.policy, until)
            path.room_for_failures, path.failures_until = room * is_safe, until
        return path.keep_failure(started, took, now)

    def count_buffered(self, path: BreakerPath) -> None:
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
        if not is_few or self.local.tally.run or self.context.now() - path.began >= longest:
            self.drain()

    def _count_buffered(self, path: BreakerPath) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.local.forget_calls()
        if path.refused:
            times = drain(path.refused)
            self._note(Counts(refused=len(times)), times[-1])
        for batch in path.batches() if path.durations else ():
            self._step(path.admission, batch)
        while self.dropped_probes:
            self._step(self.dropped_probes.pop(), _IGNORED)

    # Reporting to the fleet.

    def _is_in_fleet(self) -> bool:
        return self.policy.shared and self.context.probes is not None and not self.rehearsal.is_on

    def activity(self) -> int:
        guards, path = self.guards.peek(), self.fast_path
        buffered = len(path.durations) + len(path.failures) + len(path.refused)
        return self.meter.activity + buffered + (guards.bulkhead.changes if guards else 0)

    def slots_in_use(self) -> int:
        guards = self.guards.peek()
        return len(guards.bulkhead.taken) if guards else 0

    def is_busy(self) -> bool:
        """Tell whether calls are running, even ones whose callers have given up."""
        return bool(self.in_flight or self.slots_in_use())

    def forget_calls(self) -> None:
        """In a forked child: the parent's calls do not run here."""
        self.in_flight = InFlight()
        self.fast_path.running = self.in_flight.starts
        self.fast_path.forget()

    def report(self) -> WorkerReport:
        with self.context.locked():
            self._count_buffered(self.fast_path)
            now, local, circuit = self.context.now(), self.local, self.local.circuit
            traffic = circuit.traffic.at(now, self.policy.window)
            latency = self.meter.recent.all()
            running = self.in_flight.snapshot(now, latency)
            report = WorkerReport(
                name=self.name,
                at=now,
                state=circuit.state,
                since=circuit.since,
                retry_at=-inf if local.is_closed else circuit.retry_at,
                reason=circuit.reason,
                reset=self._settings.reset,
                injected=self.is_rehearsing(),
                tally=local.tally if self._is_in_fleet() else None,
                last_closing=local.last_closing,
                counts=traffic.total,
                began=traffic.buckets[0][0] if traffic.buckets else now,
                latency=latency,
                last_success=circuit.last_success,
                last_error=self.error_to_show,
                last_error_at=self.failed_at,
                run=local.run,
                run_began=local.run_began if local.run else -inf,
                slots=self.slots_in_use(),
                in_flight=running.calls,
                overdue=running.overdue,
                longest_in_flight=round(running.longest, 3),
                is_sparing=now - self.spared_at < PRESSURE_SECONDS,
                blind_spot=self._blind_spot,
                options=self.declared.options,
                allows=self.declared.allows,
                group=self.parent or self.meter.subject.group or "",
                is_keyed=bool(self.parent),
            )
            if self.made_at_run_time:
                report.declared, report.sources = self.declared.fields, self.declared.sources
            if self.limiter:
                self.limiter.add_to(report)
            if now - self._pressed_at < PRESSURE_SECONDS:
                lately = circuit.traffic.at(now, PRESSURE_SECONDS).total
                refused = (lately.refused + lately.shadowed) / (lately.calls + lately.refused or 1)
                report.admitted = min(max(1 - refused, 0.0), 0.99)
                report.limit_reason, report.is_short_of_workers = self._pressure, True
            self.context.sign(report)
            return report
