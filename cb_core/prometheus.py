"""The fleet's figures for Prometheus. They come from the store, so any worker can serve them."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from cb_core.control import HasControl, metrics
from cb_core.control.operator import OperatorControl
from cb_core.util.grouping import grouped

__all__ = ["BreakerCollector"]


class BreakerCollector(Collector):
    def __init__(self, breakers: HasControl) -> None:
        self._breakers = breakers

    def describe(self) -> list[Metric]:
        return []  # Or registering it would ask the store.

    def collect(self) -> Iterator[Metric]:
        found = metrics.samples(OperatorControl(self._breakers.control))
        for name, samples in grouped(found, lambda sample: sample.metric).items():
            kind, text = metrics.METRICS[name]
            family = Metric(f"breakerboard_{name}", text, kind)
            for _, labels, value, suffix in samples:
                ending = "_total" if kind == "counter" else suffix
                family.add_sample(family.name + ending, dict(labels), value)
            yield family
