"""What has no public hook in Django, asgiref or unittest. Each use says why it is needed.

tests/django/test_internals.py fails if one of these private names changes.
"""

import functools
import sys
import unittest
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from pathlib import Path
from typing import Any

import asgiref.sync
from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import Signal

from cb_core.util.process import under_pytest


def live_receivers(signal: Signal, sender: object) -> list[Callable[..., Any]]:
    """Return the receivers, so that each can be called separately.

    `send_robust` would log a receiver's bug with the dependency's exception, secrets and all, and
    cannot call an async receiver from an async view.
    """
    blocking, asynchronous = signal._live_receivers(sender)
    return [*blocking, *asynchronous]


def adopt_context() -> None:
    """Let this thread see the language, time zone and URLconf in a context copied from another.

    asgiref hides them until it has moved them, and its public way needs an event loop per call.
    """
    asgiref.sync._restore_context(copy_context())


def watch_queries(wrapper: Callable[..., Any], applies: Callable[[str], bool]) -> None:
    """Give an execute wrapper, for good, to each thread's connections whose alias it applies to."""

    def add(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
        if applies(connection.alias) and wrapper not in connection.execute_wrappers:
            # First, because a `with execute_wrapper(...)` around us will pop the last.
            connection.execute_wrappers.insert(0, wrapper)

    connection_created.connect(add, weak=False, dispatch_uid=wrapper)
    for connection in connections.all(initialized_only=True) if settings.configured else ():
        add(connection)


def under_test() -> bool:
    """Tell whether this process runs tests, also before the runner has set anything up.

    `mail.outbox` would not do: the locmem backend makes one on a staging server too.
    """
    # setup_test_environment(), which every runner calls, leaves this behind until the teardown.
    test_state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(test_state, "saved_data") or is_test_runner()


def is_test_runner() -> bool:
    """Tell whether this process exists to run tests: it is pytest, or `manage.py test`."""
    return under_pytest() or (sys.argv[1:2] == ["test"] and is_management_command())


def is_management_command() -> bool:
    program = Path(sys.argv[0])
    return program.stem in ("manage", "django-admin") or program.match("django/__main__.py")


@functools.cache  # Once.
def isolate_tests() -> None:
    """Wrap every test in `isolated`. Django's runner has no hook for that, so patch unittest."""
    if under_pytest():
        return  # The plugin does it.
    from cb_core.testing import Isolation, isolated

    run, stop_test = unittest.TestCase.run, unittest.TestResult.stopTest
    has_wrapped_a_test = has_ended_a_test = False

    @functools.wraps(stop_test)
    def note_end(result: unittest.TestResult, test: unittest.TestCase) -> None:
        nonlocal has_ended_a_test
        has_ended_a_test = True
        stop_test(result, test)

    @functools.wraps(run)
    def run_isolated(test: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_wrapped_a_test
        if has_ended_a_test and not has_wrapped_a_test:
            Isolation().end()  # A project's own runner was detected in the middle of that test.
        has_wrapped_a_test = True
        keeps = getattr(test, "keep_breakers", False) or not under_test()
        with nullcontext() if keeps else isolated():
            return run(test, *args, **kwargs)

    unittest.TestCase.run = run_isolated  # type: ignore[assignment,method-assign]
    unittest.TestResult.stopTest = note_end  # type: ignore[assignment,method-assign]
