"""With OpenTelemetry or `BreakerCollector`, each process counts its own calls."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import generate_latest

from cb_core import ConfigError, otel
from cb_core.control_room import monitoring
from cb_core.prometheus import BreakerCollector
from tests.monitoring.test_prometheus import samples
from tests.support.calls import succeed
from tests.support.projects import script


def exported(breakers):
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    otel.instrument(breakers, meter_provider=provider)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {metric.name.removeprefix("breakerboard."): metric for metric in scope.metrics}


def calls_in_otel(breakers):
    return sum(point.value for point in exported(breakers)["calls"].data.data_points)


def calls_in_prometheus(breakers):
    return samples(breakers)["calls_total", "a", "success"]


@pytest.mark.parametrize("calls", [calls_in_otel, calls_in_prometheus])
def test_processes_add_up_and_a_new_one_starts_at_zero(make_registry, tmp_path, calls):
    url = f"sqlite:///{tmp_path}/b.db"
    workers = [make_registry(url) for _ in range(3)]
    for worker in workers:
        succeed(worker.get("a"), 10)
        worker.control.report("a")  # The store now has its calls.
    assert [calls(worker) for worker in workers] == [10, 10, 10]
    workers[0].close()
    (restarted := make_registry(url)).get("a")
    assert calls(restarted) == 0


def test_each_instrument_has_a_unit(breakers):
    succeed(breakers.get("a"))
    units = {name: metric.unit for name, metric in exported(breakers).items()}
    assert all(units.values())
    assert (units["call_duration_seconds_sum"], units["call_duration_seconds_count"]) == (
        "s",
        "{call}",
    )


def test_the_histogram_counts_every_call_of_a_busy_breaker(breakers):
    work = breakers.protect("a")(lambda: None)
    for _ in range(3000):
        work()
    assert samples(breakers)["call_duration_seconds_count", "a"] == 3000


def test_multiprocess_mode_is_refused(breakers, monkeypatch, tmp_path):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with pytest.raises(ConfigError, match="Scrape the metrics view"):
        generate_latest(BreakerCollector(breakers))
    assert b"breakerboard_store_up 1" in monitoring.metrics(breakers).content


@pytest.mark.slow
def test_a_forked_worker_does_not_count_its_parents_calls():
    source = """
        import os, cb_core
        from cb_core.prometheus import BreakerCollector
        collector = BreakerCollector(breakers := cb_core.Registry())
        work = breakers.protect("a")(lambda: None)

        def show():
            (calls,) = [each for each in collector.collect() if each.name == "breakerboard_calls"]
            print(sum(sample.value for sample in calls.samples), flush=True)

        [work() for _ in range(5)]
        show()
        work()
        if not os.fork():
            work()
            show()
            os._exit(0)
        os.wait()
    """
    assert script(source).stdout.split() == ["5", "1"]
