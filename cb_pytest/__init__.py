"""Breakerboard's pytest plugin. It imports nothing of ours until the project's own code has."""

from __future__ import annotations  # Old versions of pytest lack the types that we name.

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from cb_core import Registry
    from cb_core.registry.base import BaseRegistry
    from cb_core.testing import FakeClock

_is_loaded = False  # By pytest. Versions before 8.2 leave no other sign that they are running.


def pytest_addoption(parser: pytest.Parser) -> None:
    global _is_loaded
    _is_loaded = True
    parser.addini("keep_breakers", "Let breakers keep their state between tests", "bool", False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "keep_breakers: do not undo what this test does to breakers")


@pytest.fixture(autouse=True)
def _breakerboard_isolation(request: pytest.FixtureRequest) -> Iterator[None]:
    if request.config.getini("keep_breakers") or request.node.get_closest_marker("keep_breakers"):
        yield
    elif "cb_core" in sys.modules:
        from cb_core.testing import isolated

        with isolated():
            yield
    else:
        yield
        if "cb_core" in sys.modules:  # The test has imported it.
            from cb_core.testing import Isolation

            Isolation().end()


@pytest.fixture
def breaker_clock() -> Iterator[FakeClock]:
    """A clock that moves only by `advance`. All breakers in memory run on it during the test."""
    from cb_core.testing import FakeClock, isolated

    with isolated(clock := FakeClock()):
        yield clock


@pytest.fixture
def breaker_registry(breaker_clock: FakeClock) -> Iterator[Registry]:
    """A new registry in memory, on `breaker_clock` and without jitter."""
    from cb_core import Registry

    with closing(Registry(clock=breaker_clock, defaults={"jitter": 0})) as registry:
        yield registry


@pytest.fixture
def breaker_override() -> Iterator[Callable[[BaseRegistry, str, str], None]]:
    """Call it like `cb_core.testing.override`. The mode holds until the test ends."""
    from cb_core.testing import override

    with ExitStack() as stack:

        def hold(breakers: BaseRegistry, name: str, mode: str) -> None:
            stack.enter_context(override(breakers, name, mode))

        yield hold
