"""Metrics for Prometheus: a collector of one process's own, and the fleet's for the view."""

import os
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from cb_core import metrics
from cb_core.errors import ConfigError
from cb_core.operator.context import Breakers, Operator
from cb_core.util import grouped

__all__ = ["BreakerCollector"]

_UNITS = {"s": "seconds", "1": "ratio"}


class BreakerCollector(Collector):
    """Serves the calls that this process has made since it began."""

    def __init__(self, breakers: Breakers) -> None:
        if os.environ.keys() & {"PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"}:
            raise ConfigError(
                "BreakerCollector counts one process's calls, and in Prometheus's multiprocess "
                "mode any worker may answer a scrape. Scrape the metrics view instead, which has "
                "the whole fleet's: include cb_django.urls, or register Flask's dashboard."
            )
        self._breakers = breakers

    def describe(self) -> list[Metric]:
        return []  # Or registering it would ask the store.

    def collect(self) -> Iterator[Metric]:
        return _families(metrics.own_samples(Operator.of(self._breakers)))


class FleetCollector(Collector):
    """Serves the whole fleet's figures from the store, so every worker gives the same."""

    def __init__(self, breakers: Breakers) -> None:
        self._breakers = breakers

    def collect(self) -> Iterator[Metric]:
        return _families(metrics.fleet_samples(Operator.of(self._breakers)))


def _families(found: Iterable[metrics.Sample]) -> Iterator[Metric]:
    for name, samples in grouped(found, lambda sample: sample.metric).items():
        kind, unit, text = metrics.METRICS[name]
        family = Metric(f"breakerboard_{name}", text, kind, _UNITS.get(unit, ""))
        for _, labels, value, suffix in samples:
            ending = "_total" if kind == "counter" else suffix
            family.add_sample(family.name + ending, dict(labels), value)
        yield family
