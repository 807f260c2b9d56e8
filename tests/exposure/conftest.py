from contextlib import contextmanager

import pytest

from cb_core import RejectedError
from cb_core.calls.runs import Run


@pytest.fixture(autouse=True)
def runs_on_the_fake_clock(clock, monkeypatch):
    monkeypatch.setattr("cb_core.calls.runs.monotonic", clock.monotonic)


@contextmanager
def view(name="page"):
    """A request, which is answered as a framework would."""
    run = Run("view", lambda: name)
    try:
        yield run
    except Exception as error:
        run.end_with_status(503 if isinstance(error, RejectedError) else 500)
    finally:
        run.end()


def table(breakers, *fields):
    rows = breakers.control.exposure()
    return {(row.caller, row.name): tuple(getattr(row, key) for key in fields) for row in rows}


def only(breakers):
    (row,) = breakers.control.exposure()
    return row
