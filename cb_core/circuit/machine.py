"""The state machine. Every function takes a circuit and returns the next one.

There is no I/O, lock, clock or randomness here: the time and random draws are arguments.
"""

from enum import StrEnum
from math import inf
from typing import Literal, NamedTuple

from cb_core.circuit import trip_rules
from cb_core.circuit.counts import Counts, Window
from cb_core.circuit.policy import Policy, is_paced
from cb_core.circuit.trip_rules import NO_TALLY, Outcome, Tally
from cb_core.util.clock import backoff

CALLS_PER_PROBE = 60  # That a busy breaker refuses, unless its cool-down is set.
PAUSE_PER_PROBE = 4  # Times a failed probe's duration, unless the cool-down is set.
RAMP_FLOOR = 0.1  # The share of calls admitted as a ramp-up begins.


class State(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


class Admission(NamedTuple):
    """A call may start. Its outcome moves the circuit only in the generation that admitted it."""

    generation: int
    probe: int = 0  # The lease's number, if the call is a probe.


NO_EVIDENCE = Admission(-1)  # For a call that counts as traffic, but cannot move the circuit.


class Refusal(NamedTuple):
    reason: str
    retry_after: float = 1.0
    # Chooses the error's type and the counter. All but the first are the guards'.
    kind: Literal["open", "full", "shed", "limited", "rate"] = "open"
    in_shadow_mode_too: bool = False  # Otherwise shadow mode only counts it.


class Transition(NamedTuple):
    old: State
    new: State
    reason: str


class Circuit(NamedTuple):
    state: State = State.CLOSED  # As of the last transition; `state_at` adds the passing of time.
    generation: int = 0  # Grows on opening and on closing.
    since: float = -inf  # When it last closed, or left closed.
    traffic: Window = Window()  # Every call and refusal, whatever the state.
    last_success: float = -inf

    # While closed.
    tally: Tally = NO_TALLY
    hold_until: float = -inf  # Just after closing, a busy breaker does not open until then.
    ramp_credit: float | None = None  # None: there is no ramp to climb.

    # While open or half-open.
    reason: str = ""
    retry_at: float = 0.0
    failed_probes: int = 0
    good_probes: int = 0
    probes_issued: int = 0
    leases: tuple[tuple[int, float], ...] = ()  # Each running probe's number and expiry.


Step = tuple[Circuit, Transition | None]


def state_at(circuit: Circuit, now: float) -> State:
    if circuit.state is State.OPEN and now >= circuit.retry_at:
        return State.HALF_OPEN
    return circuit.state


def admits_all(circuit: Circuit, policy: Policy, now: float) -> bool:
    ramping = circuit.ramp_credit is not None and now < circuit.since + policy.ramp_up
    return circuit.state is State.CLOSED and not ramping


def success_may_open(circuit: Circuit, policy: Policy) -> bool:
    """Tell whether a quick success could open it, by being the call that fills the window."""
    total = circuit.tally.window.total
    return total.calls < policy.minimum_calls and bool(total.failures or total.slow)


def can_absorb(circuit: Circuit, failures: int, policy: Policy, until: float) -> bool:
    """Tell whether it stays closed until then through that many failures, each after a success."""
    tally, spans = circuit.tally, (policy.window, trip_rules.burst_span(policy))

    def at_worst(window: Window, span: float) -> Counts:
        """Good calls leave the window meanwhile, and bad ones stay."""
        total = window.total
        return Counts(window.at(until, span).total.calls, total.failures + failures, total.slow)

    window, burst = map(at_worst, (tally.window, tally.burst), spans)
    evidence = trip_rules.Evidence(1, inf, True, window, burst)
    judges_shares = burst.calls >= trip_rules.BURST_FACTOR * policy.minimum_calls
    return judges_shares and trip_rules.reason_to_open(evidence, policy) is None


def is_probing(circuit: Circuit, admission: Admission, now: float) -> bool:
    """Tell whether the admitted call holds a live lease."""
    expiry = dict(circuit.leases).get(admission.probe, -inf)
    return admission.generation == circuit.generation and now < expiry


def observe(circuit: Circuit, counts: Counts, policy: Policy, now: float) -> Circuit:
    """Count traffic without judging it."""
    return circuit._replace(traffic=circuit.traffic.add(counts, now, policy.window))


def admit(
    circuit: Circuit, policy: Policy, now: float, *, may_probe: bool = True
) -> tuple[Circuit, Transition | None, Admission | Refusal]:
    """Decide whether a call may start."""
    if admits_all(circuit, policy, now):
        return circuit, None, Admission(circuit.generation)
    if circuit.state is State.CLOSED:
        return _admit_on_ramp(circuit, policy, now)
    if state_at(circuit, now) is State.OPEN:
        return circuit, None, Refusal(f"it is open ({circuit.reason})", circuit.retry_at - now)

    transition = None
    if circuit.state is State.OPEN:
        transition = Transition(State.OPEN, State.HALF_OPEN, "the cool-down ended")
        circuit = circuit._replace(state=State.HALF_OPEN)
    leases = tuple(lease for lease in circuit.leases if now < lease[1])
    if not may_probe or len(leases) >= policy.half_open_max_calls:
        wait = min([policy.reset_timeout, *(expiry - now for _, expiry in leases)])
        return circuit, transition, Refusal(f"it is waiting for a probe ({circuit.reason})", wait)
    number = circuit.probes_issued + 1
    leases = (*leases, (number, now + policy.lease))
    circuit = circuit._replace(probes_issued=number, leases=leases)
    return circuit, transition, Admission(circuit.generation, number)


def _admit_on_ramp(
    circuit: Circuit, policy: Policy, now: float
) -> tuple[Circuit, None, Admission | Refusal]:
    # Each call earns the share now allowed, and a whole credit admits one.
    elapsed = now - circuit.since
    credit = (circuit.ramp_credit or 0.0) + max(RAMP_FLOOR, elapsed / policy.ramp_up)
    if credit >= 1:
        return circuit._replace(ramp_credit=credit - 1), None, Admission(circuit.generation)
    refusal = Refusal("it is ramping up after an outage", min(1.0, policy.ramp_up - elapsed))
    return circuit._replace(ramp_credit=credit), None, refusal


def settle(circuit: Circuit, admission: Admission, outcome: Outcome, policy: Policy) -> Step:
    """Take in how an admitted call ended."""
    if outcome.counts.calls and not outcome.is_running:
        circuit = observe(circuit, outcome.counts, policy, outcome.ended)
    if admission.generation != circuit.generation:
        return circuit, None
    if admission.probe:
        return _settle_probe(circuit, admission, outcome, policy)
    if not outcome.counts.calls:
        return circuit, None
    return _settle_call(circuit, outcome, policy)


def _settle_call(circuit: Circuit, outcome: Outcome, policy: Policy) -> Step:
    counts, now = outcome.counts, outcome.ended
    tally = circuit.tally.add(outcome, policy)
    last_success = circuit.last_success if outcome.is_failure else now
    circuit = circuit._replace(tally=tally, last_success=last_success)
    # Old successes that leave the window raise the share of failures, which is no reason to open
    # on a quick success.
    calls = tally.window.total.calls
    fills_the_window = calls - counts.calls < policy.minimum_calls <= calls
    if not (outcome.is_failure or fills_the_window or counts.slow):
        return circuit, None

    traffic = circuit.traffic.total
    busy = traffic.calls + traffic.refused - tally.run >= trip_rules.BUSY_CALLS
    if busy and policy.failure_threshold == "auto" and now < circuit.hold_until:
        return circuit, None
    run_seconds = now - max(tally.run_started, last_success)
    evidence = trip_rules.Evidence(
        tally.run, run_seconds, busy, tally.window.total, tally.burst.total
    )
    reason = trip_rules.reason_to_open(evidence, policy)
    return trip(circuit, reason, outcome, policy) if reason else (circuit, None)


def _settle_probe(circuit: Circuit, admission: Admission, outcome: Outcome, policy: Policy) -> Step:
    counts, now = outcome.counts, outcome.ended
    leases = tuple(lease for lease in circuit.leases if lease[0] != admission.probe)
    replaced = leases == circuit.leases
    circuit = circuit._replace(leases=leases)
    if counts.failures or (counts.slow and policy.slow_call_rate):
        if replaced:  # The probe that took over its lease decides.
            return circuit, None
        reason = "the probe failed" if counts.failures else "the probe was slow"
        return trip(circuit, reason, outcome, policy)
    if not counts.calls:
        return circuit, None
    circuit = circuit._replace(good_probes=circuit.good_probes + 1, last_success=now)
    if circuit.good_probes < policy.success_threshold:
        return circuit, None
    closed = _next_generation(circuit)._replace(
        since=now,
        # Just after closing, fast failures come back before slow successes do.
        hold_until=now + max(trip_rules.AUTO_SECONDS, 2 * (now - outcome.started)),
        ramp_credit=1.0 if policy.ramp_up else None,
    )
    return closed, Transition(State.HALF_OPEN, State.CLOSED, "the probe succeeded")


def trip(
    circuit: Circuit, reason: str, outcome: Outcome, policy: Policy
) -> tuple[Circuit, Transition]:
    """Open, for a cool-down that starts when `outcome` ended."""
    now, was_closed = outcome.ended, circuit.state is State.CLOSED
    failed_probes = 0 if was_closed else circuit.failed_probes + 1
    longest = min(policy.longest_cool_down, _busy_cool_down(circuit, outcome, policy))
    if is_paced(policy):  # A probe that fails at once costs little, so it need not be rare.
        took = outcome.ended - outcome.started
        longest = min(longest, max(policy.reset_timeout, PAUSE_PER_PROBE * took))
    cool_down = backoff(policy.reset_timeout, failed_probes, longest, policy.backoff)
    cool_down *= 1 + outcome.jitter_draw * policy.jitter
    asked = min(max(outcome.retry_after, circuit.tally.quiet_until - now), policy.longest_cool_down)
    opened = _next_generation(circuit)._replace(
        state=State.OPEN,
        since=now if was_closed else circuit.since,
        reason=reason,
        retry_at=now + max(cool_down, asked),
        failed_probes=failed_probes,
    )
    return opened, Transition(circuit.state, State.OPEN, reason)


def _busy_cool_down(circuit: Circuit, outcome: Outcome, policy: Policy) -> float:
    """Where calls are many, frequent probes are a tiny share of them and end an outage sooner."""
    if not is_paced(policy) or (circuit.state is State.CLOSED and not policy.adaptive):
        return inf
    traffic = circuit.traffic.at(outcome.ended, policy.window).total
    demand = max(
        outcome.demand, (traffic.calls + traffic.refused + traffic.shadowed) / policy.window
    )
    calls_per_probe, shortest = (30, 1.0) if policy.adaptive else (CALLS_PER_PROBE, 3.5)
    return max(shortest, calls_per_probe / demand) if demand else inf


def _next_generation(circuit: Circuit) -> Circuit:
    return Circuit(
        generation=circuit.generation + 1,
        traffic=circuit.traffic,
        last_success=circuit.last_success,
    )


def copy_of(circuit: Circuit, model: Circuit, policy: Policy) -> Circuit:
    """Take on another circuit's state and deadline, but none of its probes."""
    if model.state is State.CLOSED:
        return closed_since(_next_generation(circuit), model, policy)
    return _next_generation(circuit)._replace(
        state=State.OPEN,
        since=model.since,
        reason=model.reason,
        retry_at=model.retry_at,
        failed_probes=model.failed_probes,
        good_probes=model.good_probes,
    )


def closed_since(circuit: Circuit, model: Circuit, policy: Policy) -> Circuit:
    """Join the hold and the ramp-up that began when another circuit closed."""
    ramp_credit = 1.0 if policy.ramp_up else None
    return circuit._replace(since=model.since, hold_until=model.hold_until, ramp_credit=ramp_credit)


def without_calls(circuit: Circuit) -> Circuit:
    """Keep the state and its deadlines, and forget the calls and probes that were made."""
    return circuit._replace(traffic=Window(), tally=NO_TALLY, leases=())


def reset(circuit: Circuit, now: float) -> Step:
    """Close at once and forget every call."""
    fresh = Circuit(generation=circuit.generation + 1, since=now)
    if circuit.state is State.CLOSED:
        return fresh, None
    return fresh, Transition(circuit.state, State.CLOSED, "an operator reset it")
