"""Each library at its defaults, on the simulation's clock."""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

import circuitbreaker
import interlock
import purgatory
from purgatory.domain.model import OpenedState

from cb_core import RejectedError

REFUSALS = (
    RejectedError,
    circuitbreaker.CircuitBreakerError,
    OpenedState,
    interlock.CircuitOpenError,
)
Guard = Callable[[Callable[[], None]], object]  # Runs a function through one process's breaker.
Contender = Callable[[Any, int, ExitStack], Guard]  # Takes the world and the process's number.


def _run(work: Callable[[], None]) -> None:
    work()


def _ours(**options: Any) -> Contender:
    def make(world: Any, number: int, stack: ExitStack) -> Guard:
        guard: Guard = world.start(f"web{number % 4}", **options).registry.protect("a")(_run)
        return guard

    return make


def _circuitbreaker(world: Any, number: int, stack: ExitStack) -> Guard:
    stack.enter_context(mock.patch("circuitbreaker.monotonic", lambda: world.now))
    guard: Guard = circuitbreaker.circuit(_run)
    return guard


def _purgatory(world: Any, number: int, stack: ExitStack) -> Guard:
    clock = SimpleNamespace(time=lambda: 1 + world.now)
    stack.enter_context(mock.patch("purgatory.domain.model.time", clock))
    guard: Guard = purgatory.SyncCircuitBreakerFactory()("a")(_run)
    return guard


def _interlock(world: Any, number: int, stack: ExitStack) -> Guard:
    clock: Any = SimpleNamespace(monotonic=lambda: world.now)
    return interlock.CircuitBreaker(name="a", clock=clock).call


PEERS: dict[str, Contender] = {
    "circuitbreaker": _circuitbreaker,
    "purgatory": _purgatory,
    "interlock-cb": _interlock,
}
CONTENDERS: dict[str, Contender] = {
    "none": lambda *_: _run,
    **PEERS,
    "plain": _ours(),
    "adaptive": _ours(adaptive=True),
}
