"""One breaker's circuit in this process: how outcomes move it, and the fast path that follows it.

It runs the state machine under the registry's lock, and tells listeners only after releasing that.

During a rehearsal the breaker leaves the fleet. It sends no evidence and decides alone, so injected
faults cannot open the circuit of a worker that does not allow them. The fleet's is always real.
"""

import os
from dataclasses import dataclass, field
from math import inf
from typing import Any, Self

from cb_core.circuit import machine
from cb_core.circuit.counts import Counts
from cb_core.circuit.machine import NO_EVIDENCE, Circuit, State, Step, Ticket
from cb_core.circuit.policy import Policy
from cb_core.circuit.trip_rules import NO_TALLY, Outcome, Tally
from cb_core.errors import RejectedError
from cb_core.events import CallRejected, StateChanged, announce
from cb_core.features.history import Subject, layout
from cb_core.fleet.fleet_circuit import NO_FLEET, TICK, FleetCircuit
from cb_core.fleet.probes import NO_LEASE
from cb_core.fleet.records import (
    BUCKETS,
    HEARTBEAT_SECONDS,
    NO_SETTINGS,
    Mode,
)
from cb_core.fleet.settings import Injection
from cb_core.util.process import chance
from cb_core.worker import deadlines
from cb_core.worker.context import WorkerContext
from cb_core.worker.meter import BUFFER, Failure, FastPath, Meter, drain

# Keep a breaker's circuit in this worker in step with the fleet's. Used under the lock.
# While the fleet's circuit is not closed, the worker's is a copy of it. So a call checks one
# circuit only, and a worker that loses the store already holds the state that it must carry on
# from.


@dataclass(slots=True, eq=False, repr=False)
class Member:
    fleet: FleetCircuit = NO_FLEET
    following: bool = False  # The worker's circuit is a copy, and its probes are the fleet's.
    last_closing: float = 0.0
    tally: Tally = NO_TALLY  # This worker's evidence for the fleet.
    probes: dict[Ticket, tuple[str, int]] = field(default_factory=dict)  # Transition id and lease.
    _began: float = inf  # When the tally did.
    _floor: int = 0  # The generation in which it did. Calls admitted earlier are left out.

    def count(self, ticket: Ticket, outcome: Outcome, policy: Policy) -> None:
        if outcome.counts.calls and ticket.generation >= self._floor and not self.following:
            self.tally = self.tally.add(outcome, policy, BUCKETS)
            self._began = min(self._began, outcome.ended)

    def start_afresh(self, own: Circuit) -> None:
        """Forget the evidence, now that the worker's circuit has closed or been replaced."""
        self.tally, self._began, self._floor = NO_TALLY, inf, own.generation
        self.following = self.following and own.state is not State.CLOSED

    def follow(self, own: Circuit, fleet: FleetCircuit, policy: Policy) -> Circuit:
        """Take the fleet's circuit, and return what the worker's own becomes."""
        known, self.fleet = self.fleet, fleet
        if not fleet.is_closed:
            if fleet.transition_id != known.transition_id:
                self.following = True
                return self._copy(own, policy)
            if self.following and own.good_probes < fleet.circuit.good_probes:
                return own._replace(good_probes=fleet.circuit.good_probes)
            return own

        was_following, self.following = self.following, False
        if fleet.last_closing <= self.last_closing:
            return own  # It never opened, or its record is gone: this worker decides.
        self.last_closing = fleet.last_closing
        if was_following or self._began < fleet.circuit.since - TICK:
            return self._copy(own, policy)
        if own.state is State.CLOSED and own.since < fleet.circuit.since - TICK:
            return machine.closed_since(own, fleet.circuit, policy)  # Running calls still count.
        return own

    def _copy(self, own: Circuit, policy: Policy) -> Circuit:
        copy = machine.copy_of(own, self.fleet.circuit, policy)
        self.probes.clear()
        self.start_afresh(copy)
        return copy


# One breaker's circuit in this process: how outcomes move it, and the fast path that follows it.

FAST_PATH_SECONDS = 1.0  # How long buffered calls may wait to be counted while more keep coming.
BUFFERED_FAILURES = 32
QUIET_CALLS = 10  # Fewer successes than this may wait for the next report to be counted.
CIRCUIT_MODES = (Mode.AUTO, Mode.SHADOW)  # The modes in which the circuit runs.


class CircuitState:
    """`BreakerState` adds the policy, the admitting of calls and the report."""

    def __init__(self, name: str, context: WorkerContext) -> None:
        self.name = name
        self.context = context
        self.policy = Policy()
        self.meter = Meter(Subject(name), context.recorder, context.totals)
        self.fast_path: FastPath[Self] = self._new_fast_path(Ticket(0))
        self.news = 0  # Grows with everything that the fleet should hear of at once.
        self.dropped_probes: list[Ticket] = []  # By the garbage collector.
        self._settings = NO_SETTINGS
        self._circuit = Circuit()
        self._member = Member()
        self._fleet = NO_FLEET  # As the store has it, whether or not this worker takes part.
        self._last_error, self._last_error_at = "", -inf
        self._last_error_is_injected = False
        self._in_rehearsal = False  # It lasts until the circuit has closed again.
        self._is_really_failing = False  # In a rehearsal: the last call that ran went badly.
        self._run = 0  # Failures since the last success. The circuit forgets them as it opens.
        self._run_began = self._run_ended = -inf
        self._unannounced: list[StateChanged] = []
        self._mode_ends = inf  # Of the mode in which the fast path was opened.
        self._pid = os.getpid()

    @property
    def mode(self) -> Mode:
        return self._settings.mode_under(self.policy, self.context.now())

    def is_rehearsing(self) -> bool:
        """Tell whether a rehearsal is why this worker refuses calls, if it does."""
        is_real = self._is_really_failing or self.mode is Mode.FORCED_OPEN
        return self._in_rehearsal and not is_real

    def _injection_here(self) -> Injection | None:
        injection = self._settings.injection and self._settings.injection_at(self.context.now())
        is_allowed = injection and (injection.is_a_tests or self.context.allows_injection)
        return injection if is_allowed else None

    def _admits_all(self, mode: Mode, now: float) -> bool:
        if self._injection_here():
            return False
        if mode not in CIRCUIT_MODES:
            return mode is Mode.FORCED_CLOSED
        is_limited = self.meter.limiter and self.meter.limiter.is_limiting
        return not is_limited and machine.admits_all(self._circuit, self.policy, now)

    def _error_to_show(self) -> str:
        """Return the last error: the fleet's while this worker follows it, otherwise its own."""
        return (self._member.following and self._fleet.last_error) or self._last_error

    def _is_in_fleet(self) -> bool:
        return self.policy.shared and self.context.probes is not None and not self._in_rehearsal

    # Telling listeners.

    def announce(self) -> None:
        """Log and emit the transitions made so far. Never called on the sync thread."""
        if not self._unannounced:
            return
        with self.context.locked():
            changes, self._unannounced = self._unannounced, []
        self.context.sync.hurry()
        for change in changes:
            announce(change, self.context.listeners)

    def announce_rejection(
        self, error: RejectedError, *, shadow: bool, injected: bool = False
    ) -> None:
        self.context.listeners.emit(CallRejected(self.name, error, shadow, injected=injected))

    # Moving the circuit.

    def _note(self, counts: Counts, now: float) -> None:
        if counts.fallbacks and self.is_rehearsing():
            counts = counts._replace(injected_fallbacks=counts.fallbacks)
        counts = self.meter.note(counts, now)
        self._circuit = machine.observe(self._circuit, counts, self.policy, now)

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
        is_real = self._in_rehearsal and self._is_real_evidence(ticket, outcome)
        is_bad = bool(outcome.counts.failures or outcome.counts.slow)
        self._is_really_failing |= is_real and is_bad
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
        if is_real and not is_bad:  # Only now, so that the closing of a real opening is real too.
            self._is_really_failing = False

    def _is_real_evidence(self, ticket: Ticket, outcome: Outcome) -> bool:
        """Tell whether an outcome in a rehearsal shows how the dependency itself is doing."""
        if not outcome.counts.calls or ticket.generation != self._circuit.generation:
            return False
        if outcome.counts.failures:
            return not self._last_error_is_injected
        injection = self._injection_here()
        return not (outcome.counts.slow and injection and injection.fault.latency)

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
                injected=self.is_rehearsing(),
            )
            self._unannounced.append(change)
            self.context.journal(change)
            was_an_outage = before.state is not State.CLOSED and not change.injected
            if was_an_outage and not (self._is_in_fleet() or self.policy.shadow):
                self.context.recorder.interval(self.meter.subject, layout.OPEN, before.since, now)
            self.news += 1

        if self._circuit.state is State.CLOSED and self._circuit.generation != before.generation:
            self._run = 0
        is_judged = self._circuit.state is State.CLOSED and mode in CIRCUIT_MODES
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

    # The fast path's buffers.

    def count_buffered(self, path: FastPath[Any]) -> None:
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

    def _count_buffered(self, path: FastPath[Any]) -> None:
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

    def _new_fast_path(self, ticket: Ticket) -> FastPath[Any]:
        return FastPath(self, self.context.now, ticket)

    def _replace_fast_path(self, ticket: Ticket, now: float) -> None:
        old, self.fast_path = self.fast_path, self._new_fast_path(ticket)
        old.shut()
        old.limit = 0  # So calls that are still running on it are counted as they end.
        if old.refused:
            self._note(Counts(refused=len(drain(old.refused))), now)
        if old.durations:
            late = self.meter.calls(drain(old.durations), now, self.policy)
            self._circuit = machine.observe(self._circuit, late, self.policy, now)
