"""A call site, and the one way in which its attempts are admitted.

An attempt meets the gates, the circuit, the limiter, its share of the workers and then the other
guards, of which its quota is the last. In a rehearsal it may then be given a fault.
"""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from math import inf
from typing import Any, cast

from cb_core.calls.options import CallOptions
from cb_core.calls.permit import CallPermit, entered
from cb_core.calls.runs import current_run, note_refusal
from cb_core.circuit.counts import Counts
from cb_core.circuit.declaration import NO_DECLARATION, REQUIRES_OPT_IN, TIMEOUT, Declaration
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.circuit.machine import NO_EVIDENCE, Refusal
from cb_core.circuit.outcomes import without_text
from cb_core.errors import CircuitOpenError, ConfigError
from cb_core.fleet.settings import Fault, Mode
from cb_core.fleet.sync import flushed
from cb_core.guards import Wait
from cb_core.guards.worker_share import Claim, has_seat, serving
from cb_core.util.event_loops import BLOCKING, Waits, finish
from cb_core.util.text import MAX_GROUP, MAX_NAME, clean_name, quoted
from cb_core.worker import ambient, deadlines
from cb_core.worker.ambient import NORMAL
from cb_core.worker.meter import FastPath
from cb_core.worker.state import BreakerPath, BreakerState
from cb_core.worker.wiring import Worker

# The path of no breaker.
SHUT: BreakerPath = FastPath(cast(BreakerState, None), time.monotonic, NO_EVIDENCE)
_CAN_TIME_OUT = NO_DECLARATION.allowing(TIMEOUT)
_LEAST_LEFT = 0.005  # A wait for a slot ends this long before the deadline.
_REPLAY_WAIT = 1.0  # For a turn under `rate_limit`. For a later one, the replayer itself waits.
_PAUSE = 1.0  # Seconds of an injected delay, after which it looks whether the rehearsal has ended.


class BreakerRef:
    """Where the call sites of one name find its fast path.

    In Django and Flask a call site exists before its breaker does, and which breaker it means can
    change. So a reference begins with a path that is shut, and the general path fills it in.
    """

    __slots__ = ("__weakref__", "fast_path", "find_worker", "is_fixed", "name")

    def __init__(
        self, name: str, find_worker: Callable[[], Worker], is_fixed: Callable[[Worker], bool]
    ) -> None:
        self.name = name
        self.fast_path = SHUT
        self.find_worker = find_worker
        self.is_fixed = is_fixed  # Will every caller find this worker?

    @classmethod
    def to(cls, worker: Worker, name: str) -> "BreakerRef":
        """Refer to a breaker of one worker, for one call."""
        return cls(name, lambda: worker, lambda _: True)


class CallSite:
    __slots__ = ("options", "ref")

    def __init__(self, ref: BreakerRef, options: CallOptions) -> None:
        self.ref = ref
        self.options = options

    @classmethod
    def at_run_time(
        cls,
        worker: Worker,
        name: str,
        group: str,
        options: CallOptions,
        declaration: Declaration,
        *,
        is_key: bool = False,
    ) -> "CallSite | None":
        """Make the site of one call to a host's or a key's breaker, unless there is no room."""
        ref = BreakerRef.to(worker, name)
        state = worker.runtime_names.use(name, group, declaration, ref, is_key=is_key)
        if state is None:
            return None
        ref.fast_path = state.fast_path
        return cls(ref, options)

    def state(self) -> BreakerState:
        return self.ref.find_worker().states[self.ref.name]

    def observe(self) -> CallPermit:
        """Return a permit for work that is past refusing, so that its outcome is counted."""
        state = self.state()
        return CallPermit(state, state.fast_path.admission, self.options, state.context.now())

    def acquire(self) -> CallPermit:
        """`admit`, for a blocking caller."""
        return admit_at_once(self.ref.fast_path, self.options) or finish(self.admit(BLOCKING))

    async def admit(self, waits: Waits) -> CallPermit:
        """Return a permit, or raise the rejection or an injected error."""
        permit = await pass_guards(waits, await self.pass_circuit(waits))
        await apply_fault(waits, permit)
        return permit

    async def pass_circuit(self, waits: Waits, *, can_time_out: bool = False) -> CallPermit:
        """It `can_time_out` if it is a coroutine that may be cancelled."""
        if deadlines.around() and (outer := deadlines.inherited()) and outer.left() <= 0:
            raise self.options.errors.timeout(self.ref.name, outer.seconds)
        permit = _pass_circuit_fast(self.ref.fast_path, self.options)
        if can_time_out:
            state = permit.state if permit else self.state()
            if TIMEOUT not in state.declaration.allows:
                state.declare(_CAN_TIME_OUT)  # Only now is it known that async code calls it.
        if permit:
            return permit
        worker = self.ref.find_worker()
        may_probe = _may_probe(worker.states[self.ref.name], self.options)
        await worker.sync.refresh(waits, worker.wants_lease(self.ref.name, may_probe))
        try:
            return self._ask_circuit(worker)
        except Exception:
            await flushed(waits)
            raise

    def _ask_circuit(self, worker: Worker) -> CallPermit:
        ref = self.ref
        state = worker.states[ref.name]
        if state.declaration.is_only_watched and not self.options.only_watches:
            # Not sooner, since a handle may be only for reading the status.
            state.declare(NO_DECLARATION.enforcing())
        if state.has_expired_switch:
            worker.table.resume_earlier_switch(state)
        if state.declared.fields:
            _warn_of_idle_guards(state)
        try:
            return _pass_circuit(state, self.options)
        finally:
            if ref.is_fixed(worker):
                ref.fast_path = state.fast_path
                if not ref.is_fixed(worker):  # That changed between those two lines.
                    ref.fast_path = SHUT


def admit_plainly(path: BreakerPath, options: CallOptions) -> CallPermit | None:
    """Return a permit if the call may simply run. Nothing needs its block to be entered."""
    now = path.now()
    if now < path.until:
        return CallPermit(path.state, path.admission, options, now, path)
    if now < path.plain_until and not deadlines.around():
        permit = CallPermit(path.state, path.admission, options, now, path)
        return _on_a_calm_worker(permit) if has_seat() else permit
    return None


def admit_at_once(path: BreakerPath, options: CallOptions) -> CallPermit | None:
    """Return a permit or raise the rejection, if the fast path can tell which without a wait."""
    permit = pass_circuit_at_once(path, options)
    try:
        if permit and not permit.fast_path:
            ask_guards(permit)
    except BaseException:
        cast(CallPermit, permit).give_back()
        raise
    return permit


def pass_circuit_at_once(path: BreakerPath, options: CallOptions) -> CallPermit | None:
    """The first half of that. Unless the permit has a `fast_path`, it has yet to `ask_guards`."""
    if path is SHUT or deadlines.around():
        return None
    policy = path.state.policy
    if policy.max_wait or policy.deadline or not (permit := _pass_circuit_fast(path, options)):
        return None
    if policy.rate_limit:
        return _with_a_turn(permit)
    if options.is_evidence and not (policy.max_concurrent or policy.timeout):
        permit.fast_path = path
    return _on_a_calm_worker(permit) if has_seat() else permit


def _with_a_turn(permit: CallPermit) -> CallPermit | None:
    """Take a turn under `rate_limit`, or give the permit back if the general path must."""
    if has_seat() and not _on_a_calm_worker(permit):
        return None
    is_simple = not (permit.policy.max_concurrent or entered())
    if is_simple and permit.state.context.quotas().take_at_once(permit):
        permit.has_turn_to_lend = True
        return permit
    permit.give_back()
    return None


async def _pass_quota(waits: Waits, permit: CallPermit, since: float) -> None:
    """The first call of the same breaker inside another is that call, and has its turn."""
    state = permit.state
    if outer := next((o for o in entered() if o.state is state and o.has_turn_to_lend), None):
        outer.has_turn_to_lend, permit.has_turn_to_lend = False, True
        return
    longest = max(permit.policy.max_wait, _REPLAY_WAIT if permit.replay else 0)
    left = (permit.deadline.left() if permit.deadline else inf) - _LEAST_LEFT
    longest -= permit.started - since
    permit.may_wait = not state.is_shadowed(permit.options.only_watches) and waits.are_possible
    permit.is_paused = True
    turn = await state.context.quotas().take(waits, permit, longest, left)
    if isinstance(turn, Refusal):
        refuse(permit, turn)
    elif turn > 0 and permit.may_wait:
        await waits.sleep(state.context.clock, turn)
    permit.is_paused, permit.has_turn_to_lend = False, True
    permit.started = state.context.now()


def _claim_worker(permit: CallPermit) -> Claim | None:
    seat, state, options = serving.seat, permit.state, permit.options
    if seat and state.policy.worker_share:
        enforces = not state.is_shadowed(options.only_watches)
        if claim := Claim.make(seat, state.name, is_route=options.is_route, enforces=enforces):
            permit.claim, permit.guards = claim, (*permit.guards, claim)
            if permit.query:
                claim.note_statement(permit.query.statement)
    return permit.claim


def hold_worker(permit: CallPermit) -> CallPermit:
    """Put a call that is past refusing on the scoreboard, where it counts against later ones."""
    if claim := _claim_worker(permit):
        claim.start()
    return permit


def _on_a_calm_worker(permit: CallPermit) -> CallPermit | None:
    """Claim the worker, or give the permit back if the general path must apply `worker_share`."""
    claim = _claim_worker(permit)
    if claim is None or claim.start_if_calm(permit.policy.worker_share or 1):
        return permit
    permit.give_back()
    return None


async def _pass_worker_share(waits: Waits, permit: CallPermit) -> None:
    state, share = permit.state, permit.policy.worker_share or 1
    if (claim := _claim_worker(permit)) is None or claim.start_if_calm(share):
        return
    is_shadow = state.is_shadowed(permit.options.only_watches)
    may_be_cut = permit.may_be_cut and not is_shadow
    while state.mode is not Mode.FORCED_CLOSED:
        query = permit.query
        answer = query.decide(claim, share) if query else claim.decide(share, may_be_cut=may_be_cut)
        if isinstance(answer, Refusal):
            if claim.is_lasting:
                state.note_pressure(answer.reason)
            refuse(permit, answer)
        if not isinstance(answer, Wait) or is_shadow or not waits.are_possible:
            break
        if permit.deadline and permit.deadline.left() < answer.seconds + _LEAST_LEFT:
            refuse(permit, Refusal("its calls hold their share of the workers", kind="full"))
        await waits.until(*answer)
        permit.started = state.context.now()  # A wait is no part of the call's duration.
    claim.start()


def _pass_circuit_fast(path: BreakerPath, options: CallOptions) -> CallPermit | None:
    now = path.now()
    level = options.priority or (ambient.ambient() if ambient.blocks_are_used else NORMAL)
    if now < path.admits_until:
        admission = path.admission if options.is_evidence else NO_EVIDENCE
        permit = CallPermit(path.state, admission, options, now)
        if level is not NORMAL:
            permit.priority = level
            path.state.meter.note_priority(level)
        return permit
    if now < path.refuses_until and options.errors.open is CircuitOpenError and level is NORMAL:
        if current_run():
            note_refusal(path.state, options)
        raise path.rejection(now)
    return None


def _pass_circuit(state: BreakerState, options: CallOptions) -> CallPermit:
    """Return a permit or raise the rejection. A call inside a probe is part of that probe."""
    permit = CallPermit(state, NO_EVIDENCE, options, state.context.now())
    permit.priority = options.priority or ambient.ambient()
    outers = [outer for outer in entered() if outer.state is state]
    for outer in outers:
        if state.is_probing(outer.admission):
            permit.probe = outer
            return permit
        if state.is_ramping(outer.admission):  # Or the outer call would spend all the credit.
            permit.admission = outer.admission
            return permit
    if permit.priority is not NORMAL:
        state.meter.note_priority(permit.priority)
    # A nested call has been through the gates and the limiter once.
    if state.context.gates and not outers and (refusal := state.ask_gates(permit)):
        refuse(permit, refusal)
        return permit
    admission = state.admit(may_probe=_may_probe(state, options))
    if isinstance(admission, Refusal):
        if _is_spared(state, options):
            state.spared_at = permit.started
        else:
            refuse(permit, admission)
        admission = NO_EVIDENCE
    permit.admission = admission if options.is_evidence else NO_EVIDENCE
    permit.started = state.context.now()
    is_limited = state.limiter and not (outers or admission.probe or admission is NO_EVIDENCE)
    if is_limited and (refusal := state.ask_limiter(permit)):
        refuse(permit, refusal)
    if state.rehearsal.is_on and not (outers or permit.replay):
        with state.context.locked():
            is_probe = bool(admission.probe)
            permit.fault = state.rehearsal.draw(permit.priority, state.policy, is_probe=is_probe)
    return permit


def _is_spared(state: BreakerState, options: CallOptions) -> bool:
    return options.has_healthy_endpoint and state.spares_endpoints()


def _may_probe(state: BreakerState, options: CallOptions) -> bool:
    """An endpoint that never failed shows no recovery, so it probes only if no other does."""
    is_bystander = _is_spared(state, options) and not options.has_recovered_endpoint
    return options.probe and (not is_bystander or state.lacks_probes())


async def pass_guards(waits: Waits, permit: CallPermit, *, is_spared: bool = False) -> CallPermit:
    """Wait until every guard after the circuit admits the attempt, or raise the rejection.

    If it `is_spared`, the circuit has no say.
    """
    state, now, since = permit.state, permit.state.context.now, permit.started
    try:  # Not `with`, whose `__exit__` a signal handler could keep from running.
        if deadlines.are_in_use and not permit.deadline:
            permit.deadline = deadlines.start(state.policy.deadline, now, permit.started)
        if has_seat():
            await _pass_worker_share(waits, permit)
        if state.policy.max_wait:
            permit.may_wait = not state.is_shadowed(permit.options.only_watches)
        while wait := ask_guards(permit):
            left = (permit.deadline.left() if permit.deadline else inf) - _LEAST_LEFT
            permit.may_wait = left > 0 and can_wait(waits, permit, "max_wait")
            if permit.may_wait:
                await waits.until(wait.latch, min(wait.seconds, left))
            permit.started = now()  # A wait is no part of the call's duration.
        if state.policy.rate_limit:
            await _pass_quota(waits, permit, since)
        if (permit.waiter or permit.started > since) and not is_spared:
            _ask_circuit_again(permit)
    except BaseException:
        permit.give_back()
        raise
    return permit


def _ask_circuit_again(permit: CallPermit) -> None:
    """It may have opened while the attempt waited."""
    state = permit.state
    has_moved = permit.admission not in (NO_EVIDENCE, state.fast_path.admission)
    if (has_moved and not permit.is_probe) or state.mode is Mode.FORCED_OPEN:
        answer = state.admit(may_probe=False)
        if isinstance(answer, Refusal) and not _is_spared(state, permit.options):
            refuse(permit, answer)


def ask_guards(permit: CallPermit) -> Wait | None:
    """Raise the rejection, or say what to wait for if the attempt may wait and is not admitted."""
    state = permit.state
    if permit.needs_thread and (refusal := state.guards.get().pool.refusal(state.policy)):
        refuse(permit, refusal)
    if not (state.policy.max_concurrent or permit.waiter):
        return None
    bulkhead = state.guards.get().bulkhead
    if not permit.waiter:
        permit.guards = (*permit.guards, bulkhead)
    answer = bulkhead.admit(permit)
    if answer and isinstance(answer, Refusal):
        refuse(permit, answer)
        return None
    return answer


def refuse(permit: CallPermit, refusal: Refusal) -> None:
    """Raise the rejection, or in shadow mode only count it."""
    state, errors = permit.state, permit.options.errors
    reason, retry_after, kind, in_shadow_mode_too = refusal
    shadow = state.is_shadowed(permit.options.only_watches) and not in_shadow_mode_too
    if not shadow:
        permit.give_back()
        note_refusal(state, permit.options)
    error_type = {"open": errors.open, "full": errors.full, "rate": errors.rate}.get(
        kind, errors.shed
    )
    last_error = without_text(state.error_to_show) if kind == "open" else None
    counts = Counts(
        refused=1,
        full=int(kind == "full"),
        shed=int(kind in ("shed", "limited")),
        limited=int(kind == "limited"),
        over_quota=int(kind == "rate"),
    )
    error = error_type(state.name, retry_after, last_error or None, reason)
    if permit.options.is_pattern and kind == "open" and state.mode is Mode.AUTO:
        error._stands_for_a_failure = not state.local.is_closed
    try:
        state.refuse(error, counts, shadow=shadow)
    finally:
        del error  # Or this frame and the error's traceback would keep each other alive.


def can_wait(waits: Waits, permit: CallPermit, option: str) -> bool:
    """Warn once under an event loop that we do not know."""
    if waits.are_possible:
        return True
    name = permit.state.name
    permit.state.context.warnings.once(
        (permit.state.meter.subject.group or name, option, "event loop"),
        f"The {option} of breaker {name!r} does nothing in a coroutine that neither asyncio "
        f"nor Trio runs. Use one of them, or remove {option}.",
    )
    return False


def _warn_of_idle_guards(state: BreakerState) -> None:
    name, warn_once = state.name, state.context.warnings.once
    subject = state.meter.subject.group if state.made_at_run_time else name  # One for a group.
    for guard, why in REQUIRES_OPT_IN.items():
        if state.entry.fields.get(guard) and guard not in state.declaration.allows:
            warn_once(
                (subject, guard),
                f"The {guard} in the settings of breaker {name!r} does nothing in this process. "
                f"{why}, so the code must name {guard}= too. Routes do not support it: put "
                f"{guard}= on the call inside the view.",
            )
    limits = {"bulkhead": ["max_concurrent"], "max_wait": ["max_concurrent", "rate_limit"]}
    for field in limits.keys() & {*state.declaration.fields, *state.entry.fields}:
        if not any(getattr(state.policy, n) or n in state.declared.fields for n in limits[field]):
            warn_once(
                (subject, "bulkhead"),
                f"The {field} of breaker {name!r} does nothing without "
                f"{' or '.join(limits[field])}.",
            )


class InjectedStatusError(Exception):
    """Stands for an HTTP error, where the call is no HTTP client's."""

    def __init__(self, status_code: int) -> None:
        super().__init__(status_code)
        self.status_code = status_code

    def __str__(self) -> str:
        return f"HTTP {self.status_code}, injected by a rehearsal"


def _plain_error(fault: Fault) -> Exception | None:
    if isinstance(fault.error, int):
        return InjectedStatusError(fault.error)
    return fault.error_type("injected by a rehearsal") if fault.error_type else None


async def apply_fault(
    waits: Waits,
    permit: CallPermit,
    limit: float | None = None,
    make_error: Callable[[Fault], Exception | None] = _plain_error,
) -> None:
    """Wait out a rehearsal's delay, and raise its error, or the timeout at `limit`."""
    state, fault = permit.state, permit.fault
    if not fault:
        return
    delay = left = min(fault.latency or 0, limit or inf)
    try:
        while left > 0:
            await waits.sleep(state.context.clock, min(left, _PAUSE))
            left -= _PAUSE
            if left > 0 and state.rehearsal.fault != fault:  # It has ended, so the work goes ahead.
                permit.fault, permit.started = None, state.context.now()
                return
    except BaseException as error:
        permit.raised(error)
        raise
    for waiting in {permit, *entered()}:
        waiting.injected_seconds += delay
    if limit and delay >= limit:
        permit.is_injected = True
        raise permit.timed_out(limit)
    permit.delay, permit.is_injected = delay, fault.error is not None
    if injected := make_error(fault):
        # It stands for the dependency's failure, whichever types `failures` names.
        permit.raised(injected) if fault.is_excused(permit.policy) else permit.failure(injected)
        raise injected


class KeyedSites:
    """`protect(name, key=...)`: chooses a breaker for each call from its arguments."""

    def __init__(self, plain: CallSite, key: Callable[..., object], declared: Declaration) -> None:
        self._plain = plain
        self._name = plain.ref.name
        self._key = key
        self._declared = declared
        # Keys that find no room keep their guards and fallback, and cannot cut one another off.
        self._overflow = CallSite(plain.ref, replace(plain.options, is_evidence=False, probe=False))

    async def choose(
        self, waits: Waits, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> CallSite:
        worker, options = self._plain.ref.find_worker(), self._plain.options
        if not worker.sync.is_fresh:
            await worker.sync.refresh(waits)
        if (name := self._name_for(worker, args, kwargs)) is None:
            return self._plain
        site = CallSite.at_run_time(worker, name, self._name, options, self._declared, is_key=True)
        return site or self._overflow

    def _name_for(
        self, worker: Worker, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> str | None:
        # The warning shows neither the key nor an error's text: either may hold a user's data.
        try:
            key = self._key(*args, **kwargs)
        except Exception as error:
            if is_abort(error):
                raise
            problem = f"raised {type(error).__name__}"
        else:
            key = key.value if isinstance(key, Enum) else key
            problem = f"returned {type(key).__name__}"
            if isinstance(key, str | int) or "uuid.UUID" in lineage(key):
                try:
                    return clean_name(f"{self._name}/{clean_name(str(key))}")
                except ValueError:
                    problem = "returned text that is no valid name"
        worker.context.warnings.once(
            self,
            f"The key function of breaker {self._name!r} {problem}, so the call runs under "
            f"{self._name!r} itself. It should return a whole number, a UUID, or printable text "
            f"without '*' of up to {MAX_NAME - len(self._name) - 1} characters.",
        )
        return None


def check_key(name: str, key: object, *, parks: bool) -> None:
    if not callable(key) or inspect.iscoroutinefunction(key):
        raise ConfigError(
            f"Invalid key={quoted(key)}: expected a plain function of the call's arguments, "
            "such as key=lambda shard, query: shard."
        )
    if len(name) > MAX_GROUP:
        raise ConfigError(f"With key, a name can have {MAX_GROUP} characters. Give a shorter one.")
    if parks:
        raise ConfigError(
            "park cannot go with key, since there would be no limit to the number of backlogs. "
            "Put park on a function of its own that calls this one."
        )
