"""A wildcard leaves telemetry and credential lookups alone. A pattern for their host does not."""

import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import requests
import sentry_sdk
from botocore.credentials import ContainerProvider
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from cb_core import RejectedError
from cb_core.outgoing.hooks import NO_MATCH, Outgoing
from tests.support.http import names, serve


class Collector(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.hits += 1
        keys = dict.fromkeys(("AccessKeyId", "SecretAccessKey", "Token"), "made up")
        body = json.dumps({**keys, "Expiration": "2999-01-01T00:00:00Z"}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


def export_a_span(url):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(url, timeout=5)))
    provider.get_tracer("shop").start_span("pay").end()
    provider.shutdown()


def tell_sentry(url):
    dsn = url.replace("//", "//key@") + "/1"
    client = sentry_sdk.Client(dsn=dsn, default_integrations=False, send_client_reports=False)
    client.capture_event({"message": "hello"})
    client.close(timeout=30)


def look_up_credentials(url):
    ContainerProvider({"AWS_CONTAINER_CREDENTIALS_FULL_URI": url}).load()


SENDERS = [export_a_span, tell_sentry, look_up_credentials]


@pytest.fixture
def collector():
    with serve(handler=Collector) as server:
        yield server


@pytest.mark.parametrize("send", SENDERS)
def test_a_wildcard_neither_counts_nor_refuses_them(breakers, collector, send):
    with breakers.instrument({"*": {}}):
        send(collector.url)
        assert (collector.hits, names(breakers)) == (1, [])
        breakers.control.force_open("*")
        with pytest.raises(RejectedError):  # The program's own request to that host.
            requests.get(collector.url, timeout=30)
        send(collector.url)
    assert collector.hits == 2


@pytest.mark.parametrize("send", SENDERS)
def test_a_pattern_that_names_the_host_applies(breakers, collector, send):
    with breakers.instrument({"127.0.0.1": "collector", "*": {}}):
        send(collector.url)
    assert breakers.get("collector").status().calls == 1


@pytest.mark.parametrize("host", ["169.254.169.254", "[fd00:ec2::254]", "metadata.google.internal"])
def test_only_its_own_pattern_matches_a_metadata_service(breakers, host):
    request = SimpleNamespace(address=(host, 80), origin=host)  # Nothing is sent.
    assert Outgoing(breakers, {"*": {}}).find(request) is NO_MATCH
    assert Outgoing(breakers, {host: "metadata"}).find(request).name == "metadata"
