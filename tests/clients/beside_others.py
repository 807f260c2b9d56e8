"""Make requests beside another library that hooks the same clients, and print what all saw.

python -m tests.clients.beside_others LIBRARY ORDER URL
"""

import json
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib import import_module

from cb_core import Registry
from tests.clients import drivers

library, order, url = sys.argv[1:]
breakers, stack, seen, kinds = Registry(), ExitStack(), [], drivers.HOOKED


def opentelemetry():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for name in ("Requests", "HTTPXClient", "URLLib3", "URLLib", "AioHttpClient"):
        module = {"HTTPXClient": "httpx", "AioHttpClient": "aiohttp_client"}.get(name, name.lower())
        kind = getattr(
            import_module(f"opentelemetry.instrumentation.{module}"), f"{name}Instrumentor"
        )
        kind().instrument(tracer_provider=provider)
    return lambda: [span.status.status_code.name for span in exporter.get_finished_spans()]


def sentry():
    import sentry_sdk

    sentry_sdk.init(before_breadcrumb=lambda crumb, _: seen.append(crumb["type"]))
    return lambda: seen.count("http")


def responses():
    mock = stack.enter_context(import_module("responses").RequestsMock())
    for status in (200, 500):
        mock.get(f"{url}/{status}", status=status, body="mocked")
    return lambda: len(mock.calls)


def respx():
    mock = stack.enter_context(import_module("respx").mock())
    for status in (200, 500):
        mock.get(f"{url}/{status}").respond(status, text="mocked")
    return lambda: len(mock.calls)


def vcr():
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    cassette = stack.enter_context(import_module("vcr").use_cassette(f"{folder}/tape.yaml"))
    return lambda: len(cassette)


if order == "before":
    breakers.instrument({"*": {"shadow": True}})
report = globals()[library]()
if order == "after":
    breakers.instrument({"*": {"shadow": True}})
mocked = {"responses": [drivers.Requests], "respx": [drivers.Httpx, drivers.AsyncHttpx]}
answers = []
for kind in mocked.get(library, kinds):
    with closing(kind()) as client:
        replies = [client.send(f"{url}/{status}") for status in (200, 500)]
        answers += [(reply.status, reply.body.decode()) for reply in replies]
counts = [(status.calls, status.failures) for status in breakers.control.statuses()]
print(json.dumps({"answers": answers, "theirs": report(), "ours": counts}))
stack.close()
