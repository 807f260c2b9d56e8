"""Leave out of a cache key the headers that tracing makes new for each request."""

from collections.abc import Iterable

_NAMES = {
    *("traceparent", "tracestate", "b3", "sentry-trace", "uber-trace-id", "newrelic"),
    *("elastic-apm-traceparent", "x-amzn-trace-id", "x-cloud-trace-context", "x-ot-span-context"),
    *("request-id", "x-request-id", "x-correlation-id"),
}
_PREFIXES = ("x-b3-", "x-datadog-", "x-instana-", "ot-tracer-")


def without_tracing(headers: Iterable[tuple[str, str | bytes]]) -> frozenset[tuple[str, object]]:
    """The names must be in lower case."""
    kept: dict[str, object] = {}
    for name, value in headers:
        if name not in _NAMES and not name.startswith(_PREFIXES):
            kept[name] = (kept[name], value) if name in kept else value
    # Baggage may say who is asking, so only Sentry's part of it goes.
    if isinstance(baggage := kept.get("baggage"), str):
        items = [item.strip() for item in baggage.split(",")]
        kept["baggage"] = ",".join(item for item in items if not item.startswith("sentry-"))
    return frozenset((name, value) for name, value in kept.items() if value or name != "baggage")
