"""The Sentry recipe. The SDK patches much of Python, so each test has a process of its own."""

import json
import textwrap

import pytest

from tests.recipes.pages import recipe
from tests.support.projects import script

pytestmark = pytest.mark.slow

START = """
import contextlib, json, os, sys
import requests, sentry_sdk.transport
from cb_core import RejectedError
from tests.support.calls import eventually

class Printer(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            os.write(1, json.dumps(event).encode() + b"\\n")

url = sys.argv[1]
start_sentry(url.replace("//", "//key@") + "/1", transport=Printer)
changes = []
breakers.subscribe(lambda event: isinstance(event, StateChanged) and changes.append(event))

@breakers.protect("rates", failure_threshold=2)
def rate():
    requests.get(url, timeout=30).raise_for_status()

def call_until_opened(times, fleet=True):
    def enough():
        with contextlib.suppress(requests.HTTPError, RejectedError):
            rate()
        return sum(each.fleet == fleet and each.new == "open" for each in changes) >= times
    eventually(enough, 90)
"""


@pytest.fixture
def sent(tmp_path, upstream):
    """Run a program after the recipe, and return the events that the SDK would send."""
    upstream.answer(500)

    def run(program, source=None):
        source = (source or recipe("integrations.md", "Sentry")) + START + textwrap.dedent(program)
        done = script(source, upstream.url, cwd=tmp_path)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def test_rejections_are_dropped_and_other_errors_carry_breadcrumbs(sent):
    events = sent("""
        def wrapped():
            try:
                rate()
            except RejectedError as error:
                raise RuntimeError("an SDK's own error") from error

        def bug():
            try:
                rate()
            except RejectedError:
                {}["missing"]

        def report(*calls):
            for call in calls:
                try:
                    call()
                except Exception:
                    sentry_sdk.capture_exception()

        report(rate)
        breakers.control.force_open("rates")
        eventually(lambda: breakers.get("rates").status().mode == "forced_open")
        report(rate, wrapped, bug)
    """)
    kinds = [event["exception"]["values"][-1]["type"] for event in events]
    assert kinds == ["HTTPError", "KeyError"]
    crumbs = events[-1]["breadcrumbs"]["values"]
    failure, *refusals = [each["message"] for each in crumbs if each["category"] == "breaker"]
    assert failure.startswith("rates: HTTPError")
    assert refusals == ["rates: refused"] * 3


def test_an_outage_is_one_event_whatever_its_probes_and_workers(sent, upstream):
    [event] = sent("""
        sentry_sdk.set_user({"id": "whoever made the first call"})
        breakers.get("rates", reset_timeout=0.2)
        call_until_opened(3)
    """)
    assert (event["message"], event["level"]) == ("Breaker rates opened", "error")
    assert event["fingerprint"] == ["breaker-opened", "rates"]
    assert "500" in event["extra"]["last_error"]
    assert "user" not in event
    hits = upstream.hits
    assert sent("call_until_opened(1)") == []  # A second worker, in the same outage.
    assert upstream.hits > hits


def test_shadow_mode_sends_nothing(sent):
    assert sent("breakers.control.shadow('rates'); call_until_opened(1)") == []


@pytest.mark.parametrize(("test", "count"), [(" and event.fleet", 0), ("", 1)])
def test_a_store_in_memory_needs_the_test_of_fleet_left_out(sent, test, count):
    source = recipe("integrations.md", "Sentry").replace("sqlite:///breakers.db", "memory://")
    events = sent("call_until_opened(1, fleet=False)", source.replace(" and event.fleet", test))
    assert len(events) == count
