"""Read HTTP headers, for the key of a kept result and for whether it may be kept."""

from collections.abc import Iterable
from typing import Any

_TRACING = {
    *("traceparent", "tracestate", "b3", "sentry-trace", "uber-trace-id", "newrelic"),
    *("elastic-apm-traceparent", "x-amzn-trace-id", "x-cloud-trace-context", "x-ot-span-context"),
    *("request-id", "x-request-id", "x-correlation-id"),
}
_TRACING_PREFIXES = ("x-b3-", "x-datadog-", "x-instana-", "ot-tracer-")


Headers = list[tuple[str, str]]  # The names are in lower case, and may repeat.


def lowered(headers: Iterable[tuple[Any, Any]]) -> Headers:
    return [(_text(name).lower(), _text(value)) for name, value in headers]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def values_of(headers: Headers, name: str) -> list[str]:
    return [value for each, value in headers if each == name]


def words_in(headers: Headers, name: str) -> set[str]:
    """Return the items of a header such as Vary or Cache-Control, without their arguments."""
    items = ",".join(values_of(headers, name)).lower().split(",")
    return {item.partition("=")[0].strip() for item in items} - {""}


def without_tracing(headers: Headers) -> frozenset[tuple[str, object]]:
    """Leave out the headers that tracing makes new for each request."""
    kept: dict[str, object] = {}
    for name, value in headers:
        if name not in _TRACING and not name.startswith(_TRACING_PREFIXES):
            kept[name] = (kept[name], value) if name in kept else value
    # Baggage may say who is asking, so only Sentry's part of it goes.
    if isinstance(baggage := kept.get("baggage"), str):
        items = [item.strip() for item in baggage.split(",")]
        kept["baggage"] = ",".join(item for item in items if not item.startswith("sentry-"))
    return frozenset((name, value) for name, value in kept.items() if value or name != "baggage")
