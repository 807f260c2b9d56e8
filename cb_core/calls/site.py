"""A call site: its options, and the way from its breaker's name to that breaker's state."""

import time
from collections.abc import Callable
from typing import cast

from cb_core.calls import admission
from cb_core.circuit.machine import NO_EVIDENCE
from cb_core.config.declaration import NO_DECLARATION, REQUIRES_OPT_IN, TIMEOUT
from cb_core.fleet.flush import flushed
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.fast_path import FastPath
from cb_core.runtime.options import CallOptions
from cb_core.runtime.state import BreakerState, Path
from cb_core.runtime.worker import Worker

SHUT: Path = FastPath(cast(BreakerState, None), time.monotonic, NO_EVIDENCE)  # Of no breaker.
_CAN_TIME_OUT = NO_DECLARATION.allowing(TIMEOUT)


class BreakerRef:
    """Where the call sites of one name find its fast path.

    In Django and Flask a call site exists before its breaker does, and which breaker it means can
    change. So a reference begins with a path that is shut, and the general path fills it in.
    """

    __slots__ = ("fast_path", "find_worker", "is_fixed", "name")

    def __init__(
        self, name: str, find_worker: Callable[[], Worker], is_fixed: Callable[[Worker], bool]
    ) -> None:
        self.name = name
        self.fast_path = SHUT
        self.find_worker = find_worker
        self.is_fixed = is_fixed  # Will every caller find this worker?

    @classmethod
    def to(cls, worker: Worker, state: BreakerState) -> "BreakerRef":
        """Refer to a state that the caller has found already."""
        ref = cls(state.name, lambda: worker, lambda _: True)
        ref.fast_path = state.fast_path
        return ref


class CallSite:
    __slots__ = ("is_plain", "options", "ref")

    def __init__(self, ref: BreakerRef, options: CallOptions) -> None:
        self.ref = ref
        self.options = options
        self.is_plain = options.is_plain and not options.priority  # Its blocks need no attention.

    def state(self) -> BreakerState:
        return self.ref.find_worker().states[self.ref.name]

    def admit(self) -> Attempt:
        """Pass the circuit and every guard, or raise the rejection."""
        return admission.pass_guards(self.pass_circuit())

    async def admit_async(self, *, can_time_out: bool) -> Attempt:
        attempt = await self.pass_circuit_async(can_time_out=can_time_out)
        return await admission.pass_guards_async(attempt)

    def pass_circuit(self) -> Attempt:
        if attempt := admission.pass_circuit_fast(self.ref.fast_path, self.options):
            return attempt
        worker = self.ref.find_worker()
        worker.sync.wait(worker.wants_lease(self.ref.name, self.options.probe))
        with flushed:
            return self._pass_circuit(worker)

    async def pass_circuit_async(self, *, can_time_out: bool = True) -> Attempt:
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

    def _pass_circuit(self, worker: Worker) -> Attempt:
        ref = self.ref
        state = worker.states[ref.name]
        if state.declared.fields and not state.made_at_run_time:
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
    for guard, why in REQUIRES_OPT_IN.items():
        if state.layer.policy.get(guard) and guard not in state.declaration.allows:
            warn_once(
                (name, guard),
                f"The {guard} in the settings of breaker {name!r} does nothing in this process. "
                f"{why}, so the code must name {guard}= too. Routes do not support it: put "
                f"{guard}= on the call inside the view.",
            )
    if not state.policy.max_concurrent and "max_concurrent" not in state.declared.fields:
        for field in {"bulkhead", "max_wait"} & {*state.declaration.fields, *state.layer.policy}:
            warn_once(
                (name, "bulkhead"),
                f"The {field} of breaker {name!r} does nothing without max_concurrent.",
            )
