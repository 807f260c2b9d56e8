"""OpenTelemetry: span events for what a breaker does, and this process's metrics."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider

from cb_core.errors import CallTimeoutError
from cb_core.events import CallFailed, CallRejected, CallRetried, Event, FallbackUsed
from cb_core.metrics import HISTOGRAM_SUFFIXES, METRICS, Sample, own_samples
from cb_core.operator.context import Operator
from cb_core.registry.base import BaseRegistry
from cb_core.util import grouped
from cb_core.util.process import per_process_lock

__all__ = ["instrument"]


def instrument(
    breakers: BaseRegistry, *, metrics: bool = True, meter_provider: MeterProvider | None = None
) -> None:
    """Record refusals, retries, timeouts and fallbacks on the current span, and export metrics.

    It may be called before the SDK is set up. A provider has the metrics of the last `breakers`.
    """
    breakers.subscribe(_add_to_span)
    if metrics:
        _instruments(meter_provider or get_meter_provider()).breakers = breakers


def _add_to_span(event: Event) -> None:
    span = trace.get_current_span()
    if span.is_recording() and (described := _describe(event)):
        what, details = described
        attributes = {
            f"breakerboard.{key}": value
            for key, value in {"breaker": event.name, **details}.items()
            if value not in (None, "")
        }
        # Only its type: an error's text may hold a URL or a secret.
        if (error := getattr(event, "error", None)) is not None:
            attributes["error.type"] = type(error).__name__
        span.add_event(f"breakerboard.{what}", attributes)


def _describe(event: Event) -> tuple[str, dict[str, Any]] | None:
    match event:
        case CallRejected(error=error, shadow=shadow):
            why = {key: getattr(error, key) for key in ("reason", "retry_after", "last_error")}
            return "shadow_rejection" if shadow else "rejection", why
        case CallRetried(retry=retry, delay=delay):
            return "retry", {"retry": retry, "delay": delay}
        # An outer breaker counts an inner one's timeout as a failure, too.
        case CallFailed(error=CallTimeoutError() as error) if error.name == event.name:
            return "timeout", {"timeout": error.timeout}
        case FallbackUsed():
            return "fallback", {}
    return None


class _Instruments:
    """One instrument for each metric. They share one reading in each collection."""

    def __init__(self, provider: MeterProvider) -> None:
        self.breakers: BaseRegistry | None = None
        self._samples: dict[str, list[Sample]] = {}
        self._observed: set[str] | None = None  # The instruments that have had those.
        self._locked = per_process_lock()
        meter = provider.get_meter("breakerboard")
        for metric, (kind, unit, text) in METRICS.items():
            # A histogram can only be recorded call by call, which would slow every call down.
            # So its parts are counters here.
            for suffix in HISTOGRAM_SUFFIXES if kind == "histogram" else [""]:
                name = metric + suffix
                is_gauge = kind == "gauge"
                make = (
                    meter.create_observable_gauge if is_gauge else meter.create_observable_counter
                )
                make(
                    f"breakerboard.{name}",
                    [partial(self._observe, name)],
                    unit="{call}" if suffix in ("_bucket", "_count") else unit,
                    description=text,
                )

    def _observe(self, name: str, options: CallbackOptions) -> Sequence[Observation]:
        with self._locked():
            if self._observed is None or name in self._observed:  # A new collection has begun.
                self._samples, self._observed = {}, set()
                found = own_samples(Operator.of(self.breakers)) if self.breakers else ()
                self._samples = grouped(found, lambda sample: sample.metric + sample.suffix)
            self._observed.add(name)
            return [Observation(each.value, each.labels) for each in self._samples.get(name, ())]


_instruments = cache(_Instruments)  # A provider ignores a second instrument of the same name.
