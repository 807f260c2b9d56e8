"""Keep one test's breakers from the next under Django's runner, which has no hook for that."""

import functools
import sys
import traceback
import unittest
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from cb_core.util.process import under_pytest
from cb_django import conf


@functools.cache
def install() -> None:
    if under_pytest():
        return  # The plugin does it.
    from cb_core.testing.isolation import Isolation, isolated

    run = unittest.TestCase.run
    # A runner of the project's own may be noticed only in the middle of a test.
    unfinished = [Isolation()] if _is_inside(run) else []

    @functools.wraps(run)
    def run_isolated(test: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        while unfinished:
            unfinished.pop().end()
        keeps = getattr(test, "keep_breakers", False) or not conf.under_test()
        with nullcontext() if keeps else isolated():
            return run(test, *args, **kwargs)

    unittest.TestCase.run = run_isolated  # type: ignore[assignment,method-assign]


def _is_inside(function: Callable[..., object]) -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is function.__code__ for stack in stacks for frame, _ in stack)
