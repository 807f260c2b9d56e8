import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from cb_core import RejectedError, metrics
from cb_core.circuit.counts import Counts
from cb_core.prometheus import BreakerCollector, FleetCollector
from tests.support.calls import fail, rejection, succeed
from tests.support.http import Canned
from tests.support.pages import HOSTILE
from tests.support.projects import ROOT
from tests.support.servers import program
from tests.support.statuses import show_as_limited
from tests.support.stores import FaultyStore

EACH_COLLECTOR = pytest.mark.parametrize("collector", [BreakerCollector, FleetCollector])


def scrape(breakers, collector):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(collector(breakers))
    return generate_latest(registry).decode()


def samples(breakers, collector=BreakerCollector):
    families = text_string_to_metric_families(scrape(breakers, collector))
    return {
        (sample.name.removeprefix("breakerboard_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def promtool(*words, text=None):
    done = subprocess.run([program("promtool"), *words], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def observer(make_registry, clock, tmp_path):
    """A process that has made no call, beside two that have."""
    store = f"sqlite:///{tmp_path}/b.db"
    for worker in (make_registry(store), make_registry(store)):
        worker.get(HOSTILE).call(clock.advance, 0.2)
        fail(worker.get(HOSTILE))
        worker.control.force_open("b")
        rejection(worker.get("b"))
        worker.close()
    return make_registry(store)


def test_any_process_serves_the_fleets_figures(observer):
    expected = {
        ("store_up",): 1,
        ("calls_total", HOSTILE, "success"): 2,
        ("calls_total", HOSTILE, "failure"): 2,
        ("calls_total", "b", "circuit_open"): 2,
        ("state", "b", "open"): 1,
        ("mode", "b", "forced_open"): 1,
        ("mode", HOSTILE, "forced_open"): 0,
        ("call_duration_seconds_bucket", HOSTILE, "0.1"): 2,
        ("call_duration_seconds_bucket", HOSTILE, "0.316"): 4,
        ("call_duration_seconds_sum", HOSTILE): pytest.approx(0.4),
    }
    found = samples(observer, FleetCollector)
    assert {key: found.get(key) for key in expected} == expected


def test_promtool_accepts_the_metrics_and_the_alerts_fire(observer):
    succeed(observer.get("a"))
    for collector in (BreakerCollector, FleetCollector):
        promtool("check", "metrics", text=scrape(observer, collector))
    promtool("check", "rules", ROOT / "docs/alerts.yml")
    promtool("test", "rules", ROOT / "tests/monitoring/alerts_test.yml")


@EACH_COLLECTOR
def test_labels_are_bounded_and_counters_never_fall(breakers, mount, clock, monkeypatch, collector):
    monkeypatch.setattr("cb_core.features.history.MOST_HOSTS", 2)
    monkeypatch.setattr(metrics, "MOST_HOSTS", 2)
    succeed(breakers.get("declared"))
    sessions = [mount(inner=Canned()), mount(inner=Canned(), group="hooks")]
    before = {}
    for host in "zyxwv":
        for session in sessions:
            session.get(f"http://{host}/")
        clock.advance(1)
        found = {
            key: n for key, n in samples(breakers, collector).items() if key[0] == "calls_total"
        }
        assert all(found[key] >= count for key, count in before.items())
        before = found
    successes = {key[1]: count for key, count in found.items() if key[2] == "success"}
    assert successes == {"declared": 1, "z:80": 1, "y:80": 1, "*": 3, "hooks/*": 5}


def test_a_store_that_is_down_is_one_metric_and_no_stale_figures(make_registry):
    breakers = make_registry(store := FaultyStore())
    succeed(breakers.get("a"))
    store.read_error = OSError("refused")
    assert samples(breakers, FleetCollector) == {("store_up",): 0}


@EACH_COLLECTOR
def test_only_a_real_failure_of_an_enforcing_breaker_is_an_outage(make_registry, collector):
    breakers = make_registry(allow_injection=True)
    fail(breakers.get("down"), 5)
    fail(breakers.get("shadow", shadow=True), 5)
    breakers.control.force_open("forced")
    rejection(breakers.get("forced"))
    breakers.control.inject("rehearsed", error="OSError", duration="1h")
    for _ in range(6):
        pytest.raises((OSError, RejectedError), breakers.get("rehearsed").acquire)
    found, names = samples(breakers, collector), ("down", "shadow", "forced", "rehearsed")
    assert [found["state", name, "open"] for name in names] == [1, 1, 1, 1]
    assert [found["outages", name] for name in names] == [1, 0, 0, 0]
    assert [found["injected_total", name] for name in names] == [0, 0, 0, 6]


@EACH_COLLECTOR
def test_shadow_mode_and_adaptive_control_show(breakers, monkeypatch, collector):
    fail(breakers.get("a", shadow=True), 7)
    succeed(breakers.get("b"))
    breakers._worker().states["b"].note(Counts(refused=4, shed=4, limited=3))
    show_as_limited(monkeypatch, "b", 0.4)
    expected = {
        ("shadow_rejections_total", "a"): 2,
        ("calls_total", "a", "circuit_open"): 0,
        ("adaptive_rejections_total", "b"): 3,
        ("calls_total", "b", "shed"): 4,
        ("admitted_ratio", "a"): 1,
        ("admitted_ratio", "b"): 0.4,
    }
    found = samples(breakers, collector)
    assert {key: found.get(key) for key in expected} == expected
