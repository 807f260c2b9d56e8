"""A reader can follow a call: it crosses few of our files."""

import sys
from contextlib import suppress
from pathlib import Path

import pytest

import cb_core
from tests.support.calls import Down, boom, eventually

ROOT = str(Path(cb_core.__file__).parent)


def files_crossed(call):
    """Return the files whose functions run on the caller's thread."""
    found = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(ROOT):
            found.add(frame.f_code.co_filename.removeprefix(ROOT))

    sys.setprofile(note)
    try:
        with suppress(Down):
            call()
    finally:
        sys.setprofile(None)
    return sorted(found - {"/testing.py"})  # That is the fake clock.


@pytest.fixture
def protected(make_registry, tmp_path, monkeypatch):
    """Make a function that has had a few healthy calls, with a real store attached."""
    # As in a program without listeners or priorities, whatever other tests have done.
    monkeypatch.setattr("cb_core.events.anyone_listens", False)
    monkeypatch.setattr("cb_core.worker.ambient.blocks_are_used", False)

    def make(**options):
        breakers = make_registry(f"sqlite:///{tmp_path}/store.db")
        call = breakers.protect("a", **options)(lambda fails=False: fails and boom())
        # A slow store may leave the first few on the general path.
        eventually(lambda: call() or breakers._refs["a"].fast_path.admits_until > 0)
        call()
        return call

    return make


def test_a_healthy_call_stays_in_the_decorator(protected):
    assert files_crossed(protected()) == ["/calls/decorator.py"]


def test_a_first_failure_crosses_twelve_files_at_most(protected):
    call = protected()
    files = files_crossed(lambda: call(True))
    assert len(files) <= 12, files


@pytest.mark.parametrize(
    "guard", [{"retries": 2}, {"max_concurrent": 5}, {"timeout": 60}], ids=lambda each: min(each)
)
def test_a_guarded_healthy_call_crosses_eight(protected, guard):
    files = files_crossed(protected(**guard))
    assert len(files) <= 8, files
