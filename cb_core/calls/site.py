"""A call site: its options, and the way from its breaker's name to that breaker's state."""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, cast

from cb_core.calls import admission
from cb_core.calls.admission import strike, strike_async
from cb_core.calls.options import CallOptions
from cb_core.calls.permit import Attempt
from cb_core.circuit.declaration import NO_DECLARATION, REQUIRES_OPT_IN, TIMEOUT, Declaration
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.circuit.machine import NO_EVIDENCE
from cb_core.errors import ConfigError
from cb_core.fleet.link import flushed
from cb_core.util.text import MAX_GROUP, MAX_NAME, clean_name, quoted
from cb_core.worker import deadlines
from cb_core.worker.meter import FastPath
from cb_core.worker.state import BreakerState, Path
from cb_core.worker.wiring import Worker

SHUT: Path = FastPath(cast(BreakerState, None), time.monotonic, NO_EVIDENCE)  # Of no breaker.
_CAN_TIME_OUT = NO_DECLARATION.allowing(TIMEOUT)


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
    __slots__ = ("is_plain", "options", "ref")

    def __init__(self, ref: BreakerRef, options: CallOptions) -> None:
        self.ref = ref
        self.options = options
        self.is_plain = options.is_plain and not options.priority  # Its blocks need no attention.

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

    def observe(self) -> Attempt:
        """Return an attempt for work that is past refusing, so that its outcome is counted."""
        state = self.state()
        return Attempt(state, state.fast_path.ticket, self.options, state.context.now())

    def admit(self, *, strikes: bool = True) -> Attempt:
        """Pass the circuit and every guard, or raise the rejection or an injected error."""
        attempt = admission.pass_guards(self.pass_circuit())
        if attempt.fault and strikes:
            strike(attempt)
        return attempt

    async def admit_async(self, *, can_time_out: bool, strikes: bool = True) -> Attempt:
        attempt = await self.pass_circuit_async(can_time_out=can_time_out)
        await admission.pass_guards_async(attempt)
        if attempt.fault and strikes:
            await strike_async(attempt)
        return attempt

    def pass_circuit(self) -> Attempt:
        if deadlines.around():
            self._check_deadline()
        if attempt := admission.pass_circuit_fast(self.ref.fast_path, self.options):
            return attempt
        worker = self.ref.find_worker()
        worker.sync.wait(worker.wants_lease(self.ref.name, self.options.probe))
        with flushed:
            return self._pass_circuit(worker)

    async def pass_circuit_async(self, *, can_time_out: bool = True) -> Attempt:
        if deadlines.around():
            self._check_deadline()
        attempt = admission.pass_circuit_fast(self.ref.fast_path, self.options)
        state = attempt.state if attempt else self.state()
        if can_time_out and TIMEOUT not in state.declaration.allows:
            state.declare(_CAN_TIME_OUT)  # Only now is it known that async code calls it.
        if attempt:
            return attempt
        worker = self.ref.find_worker()
        await worker.sync.wait_async(worker.wants_lease(self.ref.name, self.options.probe))
        async with flushed:
            return self._pass_circuit(worker)

    def _check_deadline(self) -> None:
        if (outer := deadlines.inherited()) and outer.left() <= 0:
            raise self.options.errors.timeout(self.ref.name, outer.seconds)

    def _pass_circuit(self, worker: Worker) -> Attempt:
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
            return admission.pass_circuit(state, self.options)
        finally:
            if ref.is_fixed(worker):
                ref.fast_path = state.fast_path
                if not ref.is_fixed(worker):  # That changed between those two lines.
                    ref.fast_path = SHUT


def _warn_of_idle_guards(state: BreakerState) -> None:
    name, warn_once = state.name, state.context.warnings.once
    subject = state.meter.subject.group if state.made_at_run_time else name  # One for a group.
    for guard, why in REQUIRES_OPT_IN.items():
        if state.layer.policy.get(guard) and guard not in state.declaration.allows:
            warn_once(
                (subject, guard),
                f"The {guard} in the settings of breaker {name!r} does nothing in this process. "
                f"{why}, so the code must name {guard}= too. Routes do not support it: put "
                f"{guard}= on the call inside the view.",
            )
    if not state.policy.max_concurrent and "max_concurrent" not in state.declared.fields:
        for field in {"bulkhead", "max_wait"} & {*state.declaration.fields, *state.layer.policy}:
            warn_once(
                (subject, "bulkhead"),
                f"The {field} of breaker {name!r} does nothing without max_concurrent.",
            )


# `protect(name, key=...)`: choose a breaker for each call from its arguments.


class KeyedSites:
    def __init__(self, plain: CallSite, key: Callable[..., object], declared: Declaration) -> None:
        self._plain = plain
        self._name = plain.ref.name
        self._key = key
        self._declared = declared
        # Keys that find no room keep their guards and fallback, and cannot cut one another off.
        self._overflow = CallSite(plain.ref, replace(plain.options, is_evidence=False, probe=False))

    def choose(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        worker = self._plain.ref.find_worker()
        if not worker.sync.is_fresh:
            worker.sync.wait()
        return self._site(worker, args, kwargs)

    async def choose_async(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        worker = self._plain.ref.find_worker()
        if not worker.sync.is_fresh:
            await worker.sync.wait_async()
        return self._site(worker, args, kwargs)

    def _site(self, worker: Worker, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallSite:
        name = self._name_for(worker, args, kwargs)
        if name is None:
            return self._plain
        options = self._plain.options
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
