"""Stand-ins on loopback for PagerDuty, Opsgenie, Slack and a mail server, with their limits."""

import json
import socket
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support.http import serve
from tests.support.smtp import Smtp


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply = self.answer(request, self.server)
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.server.hits += 1
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class PagerDuty(Service):
    """It takes `server.allowance` events, which the real one renews each minute."""

    def answer(self, event, server):
        key = event.get("dedup_key", f"made-up-{server.hits}")
        summary = event.get("payload", {}).get("summary", "")
        if len(key) > 255 or len(summary) > 1024:
            return 400, {"status": "invalid event"}
        if server.allowance == 0:
            return 429, {}
        server.allowance -= 1
        if event["event_action"] == "resolve":
            server.open.discard(key)
        else:
            server.open.add(key)
            server.bodies.append(summary)
        return 202, {"status": "success", "dedup_key": key}


class Opsgenie(Service):
    """It accepts a request before it looks for the alert, so a wrong closing seems to work."""

    def answer(self, alert, server):
        if self.headers["Authorization"] != "GenieKey key":
            return 401, {}
        if self.path.endswith("/close?identifierType=alias"):
            server.open.discard(self.path.split("/")[-2])
        elif self.path == "/v2/alerts":
            limits = {"message": 130, "alias": 512, "description": 15000, "responders": 50}
            if any(len(alert.get(field, "")) > most for field, most in limits.items()):
                return 422, {}
            alias = alert.get("alias", f"made-up-{server.hits}")
            server.bodies.append(alert["message"])
            if alias not in server.open:  # A duplicate adds no responder.
                server.open.add(alias)
                server.responders = [each["name"] for each in alert.get("responders", [])]
        return 202, {"requestId": f"request-{server.hits}"}


class Splunk(Service):
    def answer(self, alert, server):
        if alert["message_type"] == "RECOVERY":
            server.open.discard(alert["entity_id"])
        else:
            server.open.add(alert["entity_id"])
        return 200, {"result": "success"}


class Slack(Service):
    """`server.broken` has the status of each channel that fails. 410 is an archived one."""

    def answer(self, message, server):
        (attachment,), channel = message["attachments"], message["channel"]
        is_bot, status = "chat.postMessage" in self.path, server.broken.get(channel)
        if status == 410:
            return (200, {"ok": False, "error": "is_archived"}) if is_bot else (410, "archived")
        if status:
            return (200, {"ok": False, "error": "internal_error"}) if is_bot else (status, "error")
        if len(attachment["text"]) > 40_000:
            return 400, "msg_too_long"
        server.bodies.append((channel, attachment["title"]))
        return 200, {"ok": True} if is_bot else "ok"


def only_loopback(patch):
    """Refuse to look up any other host, so that nothing is sent to it. Return the refused hosts."""
    from requests.adapters import HTTPAdapter

    look_up, send, strays = socket.getaddrinfo, HTTPAdapter.send, []

    def check(host):
        if host != "127.0.0.1":
            strays.append(host)
            pytest.fail(f"{host} is not on loopback")

    def checked_look_up(host, *args, **options):
        check(host)
        return look_up(host, *args, **options)

    def checked_send(adapter, request, **options):
        check(urlsplit(request.url).hostname)  # Through a proxy, the host is never looked up.
        return send(adapter, request, **{**options, "proxies": {}})

    patch.setattr(socket, "getaddrinfo", checked_look_up)
    patch.setattr(HTTPAdapter, "send", checked_send)
    return strays


@contextmanager
def stand_ins():
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        strays = only_loopback(patch)
        pagerduty, opsgenie, slack = (
            stack.enter_context(serve(handler=each)) for each in (PagerDuty, Opsgenie, Slack)
        )
        smtp = Smtp()
        smtp.start()
        stack.callback(smtp.stop)
        pagerduty.open, opsgenie.open, pagerduty.allowance, slack.broken = set(), set(), 120, {}
        pagerduty.notify = "pagerduty://routing@key"
        opsgenie.notify = "opsgenie://key/%23ops/%23billing"
        slack.notify = "slack://T1/B1/token/%23old/%23ops"
        slack.bot = "slack://xoxb-1234-1234-abc124/%23old/%23ops"
        smtp.notify = f"mailto://127.0.0.1:{smtp.port}?from=cb@shop.example&to=ops@shop.example"

        from apprise import Apprise

        Apprise.instantiate(pagerduty.notify)  # This loads the plugins.
        from apprise.plugins import opsgenie as opsgenie_plugin
        from apprise.plugins import pagerduty as pagerduty_plugin

        patch.setitem(pagerduty_plugin.PAGERDUTY_API_LOOKUP, "us", f"{pagerduty.url}/v2/enqueue")
        patch.setitem(opsgenie_plugin.OPSGENIE_API_LOOKUP, "us", f"{opsgenie.url}/v2/alerts")
        slack_plugin = type(Apprise.instantiate(slack.notify))
        patch.setattr(slack_plugin, "webhook_url", f"{slack.url}/services")
        patch.setattr(slack_plugin, "api_url", slack.url + "/api/{}")
        patch.setattr(slack_plugin, "request_rate_per_sec", 0)
        patch.setattr(socket, "getfqdn", lambda *_: "localhost")  # For smtplib's greeting.
        yield SimpleNamespace(pagerduty=pagerduty, opsgenie=opsgenie, slack=slack, smtp=smtp)
        assert strays == []
