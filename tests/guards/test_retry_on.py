import asyncio
from contextlib import suppress

import pytest

from cb_core import CircuitOpenError, ConfigError
from tests.support.calls import Down, boom


class Throttled(Exception):
    status_code = 429
    headers = {"Retry-After": "3"}


def attempts(breakers, error, *, is_async=False, **options):
    made = []

    def work():
        made.append(True)
        raise error

    breaker = breakers.get("a", retries=2, **options)
    with suppress(type(error)):
        asyncio.run(breaker.call_async(work)) if is_async else breaker.call(work)
    return len(made)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("retry_on", "error", "expected"),
    [
        (ConnectionError, ConnectionResetError(), 3),
        (ConnectionError, Down(), 1),
        ([KeyError, Down], Down(), 3),
        (" ConnectionError, tests.support.calls.Down", Down(), 3),
        (lambda error: "again" in str(error), Down("again"), 3),
        (lambda error: "again" in str(error), Down("never"), 1),
        (Down, ExceptionGroup("", [Down(), Down()]), 3),
        (Down, ExceptionGroup("", [Down(), KeyError()]), 1),
        (Exception, CircuitOpenError("inner"), 1),
        (lambda error: True, GeneratorExit(), 1),
    ],
)
def test_only_what_it_names_is_retried(breakers, retry_on, error, expected, is_async):
    assert attempts(breakers, error, retry_on=retry_on, is_async=is_async) == expected


def test_an_error_that_is_not_retried_still_counts(breakers):
    attempts(breakers, Down(), retry_on=KeyError)
    assert breakers.get("a").status().failures == 1


def test_it_may_name_an_error_that_the_circuit_ignores(breakers, clock):
    began = clock.monotonic()
    assert attempts(breakers, Throttled(), retry_on=Throttled) == 3
    assert (breakers.get("a").status().calls, clock.monotonic() - began >= 6) == (0, True)


def test_a_predicate_that_raises_leaves_the_caller_its_own_error(breakers, caplog):
    assert attempts(breakers, Down(), retry_on=lambda _: 1 / 0) == 1
    assert "retry_on of breaker 'a' raised ZeroDivisionError" in caplog.text


def test_it_needs_retries_and_a_function(breakers, make_registry):
    with pytest.raises(ConfigError, match="Add retries=2"):
        breakers.protect("a", retry_on=Down)(boom)
    with pytest.raises(ConfigError, match="Protect a function"):
        breakers.get("a", retries=0, retry_on=Down).acquire()
    with pytest.raises(ConfigError, match="belongs in code"):
        make_registry(breakers={"a": {"retry_on": Down}})
