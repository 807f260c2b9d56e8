"""`cb_core.otel`, with the real SDK."""

import asyncio

import pytest
import requests
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from cb_core import CallTimeoutError, RejectedError, otel
from tests.monitoring.test_prometheus import samples
from tests.support.calls import Down, fail, rejection, succeed
from tests.support.http import Canned
from tests.support.projects import script
from tests.support.statuses import show_as_limited
from tests.support.stores import FaultyStore


class Traces:
    def __init__(self):
        self.exporter, self.provider = (
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("shop").start_as_current_span

    def events(self):
        return [
            (event.name, {k.removeprefix("breakerboard."): v for k, v in event.attributes.items()})
            for span in self.exporter.get_finished_spans()
            for event in span.events
            if event.name != "exception"
        ]


@pytest.fixture
def traces(breakers):
    for _ in range(2):  # The second changes nothing.
        otel.instrument(breakers, metrics=False)
    return Traces()


@pytest.fixture
def collect():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def collect(breakers):
        otel.instrument(breakers, meter_provider=provider)
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            (metric.name.removeprefix("breakerboard."), *point.attributes.values()): point.value
            for metric in scope.metrics
            for point in metric.data.data_points
        }

    return collect


def test_a_refused_requests_trace_shows_why(traces, mount):
    session, instrumentor = mount("pay", inner=Canned()), RequestsInstrumentor()
    instrumentor.instrument(tracer_provider=traces.provider)
    try:
        for _ in range(5):
            session.get("http://down.invalid/")
        pytest.raises(requests.ConnectionError, session.get, "http://down.invalid/")
    finally:
        instrumentor.uninstrument()
    why = {"reason": "it is open (5 failures in a row)", "retry_after": 5, "last_error": "HTTP 500"}
    details = {"breaker": "pay", **why, "error.type": "RequestRejectedError"}
    assert traces.events() == [("breakerboard.rejection", details)]
    assert traces.exporter.get_finished_spans()[-1].events[0].name == "breakerboard.rejection"


def test_each_refusal_shows_and_one_in_shadow_mode_is_told_apart(breakers, traces):
    fail(breakers.get("a"), 5)
    fail(breakers.get("b", shadow=True), 5)
    protected = breakers.protect("a")(lambda: None)
    pytest.raises(RejectedError, protected)  # Outside any span.
    with traces.span("view"):
        for _ in range(2):
            pytest.raises(RejectedError, protected)
        succeed(breakers.get("b"))
        succeed(breakers.get("healthy"))
    names = [name.removeprefix("breakerboard.") for name, _ in traces.events()]
    assert names == ["rejection", "rejection", "shadow_rejection"]


def test_retries_and_fallbacks_show_without_the_errors_text(breakers, traces):
    @breakers.protect("a", retries=1, retry_delay=0, fallback={Down: lambda error: "cached"})
    def fetch():
        raise Down("https://pay.invalid/?key=hunter2")

    with traces.span("view"):
        assert fetch() == "cached"
    assert traces.events() == [
        ("breakerboard.retry", {"breaker": "a", "retry": 1, "delay": 0, "error.type": "Down"}),
        ("breakerboard.fallback", {"breaker": "a", "error.type": "Down"}),
    ]


def test_a_timeout_shows_once_for_the_breaker_that_set_it(breakers, traces):
    @breakers.protect("outer")
    @breakers.protect("inner", timeout=0.001)
    async def hang():
        await asyncio.Event().wait()

    with traces.span("view"), pytest.raises(CallTimeoutError):
        asyncio.run(hang())
    details = {"breaker": "inner", "timeout": 0.001, "error.type": "CallTimeoutError"}
    assert traces.events() == [("breakerboard.timeout", details)]


def test_the_metrics_are_those_that_prometheus_gets(breakers, mail, collect, monkeypatch):
    fail(breakers.get("a", shadow=True), 7)
    mail.park("ann")
    show_as_limited(monkeypatch, "mail", 0.4)
    for calls in (1, 2):
        succeed(breakers.get("b"))
        found = collect(breakers)
        # Prometheus's parser gives labels in the order of their names.
        assert {(key[0], frozenset(key[1:])): value for key, value in found.items()} == {
            (key[0].removesuffix("_total"), frozenset(key[1:])): value
            for key, value in samples(breakers).items()
        }
        assert found["calls", "b", "success"] == calls
    assert (found["shadow_rejections", "a"], found["admitted_ratio", "mail"]) == (2, 0.4)


def test_a_collection_reads_the_figures_once_and_survives_the_store(
    make_registry, collect, monkeypatch, clock
):
    breakers, reads, real = make_registry(store := FaultyStore()), [], otel.own_samples
    monkeypatch.setattr(otel, "own_samples", lambda control: reads.append(1) or real(control))
    breakers.control.force_open("a")
    rejection(breakers.get("a"))
    assert (collect(breakers)["calls", "a", "circuit_open"], len(reads)) == (1, 1)
    store.read_error = OSError("refused")
    clock.advance(60)
    found = collect(breakers)
    assert (found["store_up",], found["calls", "a", "circuit_open"]) == (0, 1)


@pytest.mark.slow
def test_nothing_is_loaded_or_listens_until_instrument_which_may_precede_the_sdk():
    source = """
        import sys, cb_core
        breakers = cb_core.Registry()
        breakers.get("a").call(str)
        assert "opentelemetry" not in sys.modules
        from cb_core.otel import instrument
        assert not cb_core.events.anyone_listens
        instrument(breakers)

        from opentelemetry.metrics import set_meter_provider
        from opentelemetry.sdk.metrics import MeterProvider, export
        set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        print(reader.get_metrics_data().to_json())
    """
    done = script(source)
    assert '"breakerboard.calls"' in done.stdout and done.stderr == ""
