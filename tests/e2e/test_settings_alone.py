"""Unedited packages and Django's own backends, protected by settings under real servers."""

import json
import socket
import sys
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from cb_core import Registry
from tests.support import http, servers
from tests.support.calls import eventually
from tests.support.projects import python
from tests.support.smtp import Smtp
from tests.support.web import get, gunicorn, running

pytestmark = pytest.mark.slow

PACKAGES = ("allauth", "anymail", "storages", "stripe", "openai")
MIDDLEWARE = ["cb_django.middleware.CircuitBreakerMiddleware"]


class StandIn(BaseHTTPRequestHandler):
    """One answer that suits all five."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.hits += 1
        fields = {"access_token": "a", "object": "balance", "id": "b", "message": "Queued"}
        body = json.dumps(fields).encode()
        self.send_response_only(500 if self.server.statuses else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET


@contextmanager
def uvicorn(app, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", f"--fd={listener.fileno()}", "--lifespan=off"]
        with running(*command, app, pass_fds=[listener.fileno()], **options):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


def mail_settings(backend, **options):
    import django

    if django.VERSION >= (6, 1):
        return {"MAILERS": {"default": {"BACKEND": backend, "OPTIONS": options}}}
    return {"EMAIL_BACKEND": backend, **{f"EMAIL_{k.upper()}": v for k, v in options.items()}}


@pytest.mark.parametrize("serve", [gunicorn, uvicorn])
def test_each_package_is_counted_once_is_refused_when_open_and_recovers(serve, tmp_path):
    with ExitStack() as stack:
        stand_ins = {name: stack.enter_context(http.serve(handler=StandIn)) for name in PACKAGES}
        urls, store = {n: s.url for n, s in stand_ins.items()}, f"sqlite:///{tmp_path}/b.db"
        s3 = {"endpoint_url": urls["storages"], "bucket_name": "bills", "region_name": "eu-west-1"}
        given = {
            "URLS": urls,
            "APPS": ["allauth", "allauth.account", "allauth.socialaccount"],
            "MIDDLEWARE": [
                "django.contrib.sessions.middleware.SessionMiddleware",
                "allauth.account.middleware.AccountMiddleware",
                *MIDDLEWARE,
            ],
            "ANYMAIL": {"MAILGUN_API_KEY": "dummy", "MAILGUN_API_URL": urls["anymail"]},
            **mail_settings("anymail.backends.mailgun.EmailBackend"),
            "STORAGES": {"default": {"BACKEND": "storages.backends.s3.S3Storage", "OPTIONS": s3}},
            "CIRCUIT_BREAKERS": {
                "STORE": store,
                "MAX_STORE_WAIT": 10,
                "DEFAULTS": {"failure_threshold": 2, "reset_timeout": "1h"},
                "OUTGOING": {stand_ins["stripe"].name: "payments", "*": {}},
            },
        }
        env = {"UNEDITED": json.dumps(given), "AWS_MAX_ATTEMPTS": "1", "no_proxy": "127.0.0.1"}
        env |= {f"AWS_{key}": "dummy" for key in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")}
        app = "tests.e2e.unedited:" + ("wsgi" if serve is gunicorn else "asgi")
        site, control = stack.enter_context(serve(app, env=env)), Registry(store).control
        names = {n: "payments" if n == "stripe" else s.name for n, s in stand_ins.items()}

        def each():
            return {get(site + package).status_code for package in PACKAGES}

        def all_show(check):
            found = {status.name: status for status in control.statuses()}
            return all(name in found and check(found[name]) for name in names.values())

        assert each() == {200}
        for stand_in in stand_ins.values():
            stand_in.statuses.append(500)
        assert [each(), each(), each()] == [{500}, {500}, {503}]
        eventually(lambda: all_show(lambda s: (s.state, s.calls, s.failures) == ("open", 3, 2)))
        assert [stand_in.hits for stand_in in stand_ins.values()] == [3] * 5

        control.tune("*", reset_timeout="10ms")
        control.reset("*")
        eventually(lambda: each() == {500})
        eventually(lambda: each() and all_show(lambda status: status.state != "closed"))
        for stand_in in stand_ins.values():
            stand_in.statuses.clear()
        eventually(lambda: each() == {200} and all_show(lambda status: status.state == "closed"))


def test_the_shop_serves_with_its_cache_frozen_its_replica_stopped_and_its_mail_down():
    smtp = Smtp()
    with (
        servers.redis_server() as redis,
        servers.postgresql() as primary,
        servers.postgresql(replica_of=primary) as replica,
    ):
        kept = {"CONN_MAX_AGE": None}
        given = {
            "DEBUG": True,
            "MIDDLEWARE": MIDDLEWARE,
            "DATABASES": {"default": primary.database | kept, "replica": replica.database | kept},
            "DATABASE_ROUTERS": ["cb_django.db.ReplicaRouter"],
            "CACHES": {
                "default": {
                    "BACKEND": "cb_django.cache.ProtectedCache",
                    "WRAPS": "django.core.cache.backends.redis.RedisCache",
                    "LOCATION": redis.url,
                    "DROP_WHILE_DOWN": ["get", "set"],
                }
            },
            **mail_settings(
                "cb_django.mail.ProtectedEmailBackend", host="127.0.0.1", port=smtp.port
            ),
            "CIRCUIT_BREAKERS": {
                "REPLICAS": "replica",
                "MAIL": {"park": True},
                "DEFAULTS": {"reset_timeout": 1, "max_reset_timeout": 1, "failure_threshold": 2},
            },
        }
        env = {"UNEDITED": json.dumps(given)}

        def manage(*words):
            return python("-m", "tests.e2e.unedited", *words, **env).stdout

        def states():
            return {
                row["name"]: row["state"]
                for row in json.loads(manage("breakers", "list", "--json"))
            }

        manage("migrate")
        primary.execute("INSERT INTO auth_group (name) VALUES ('tea')")
        with gunicorn("tests.e2e.unedited:wsgi", env=env) as site:
            eventually(lambda: get(f"{site}product?n=1").text == "tea from replica, 1")
            redis.freeze()
            replica.kill()
            # The first finds its connection broken in the middle of its query.
            pages = [get(f"{site}product?n={n}").text for n in range(2, 8)]
            assert pages == [
                "tea from replica, 2",
                *(f"tea from default, {n}" for n in range(3, 8)),
            ]
            assert [get(f"{site}send_mail?n={n}").text for n in range(4)] == ["1"] * 4
            eventually(lambda: "closed" not in map(states().get, ("cache", "db/replica", "mail")))

            redis.thaw()
            replica.start()
            smtp.start()
            try:
                eventually(lambda: get(f"{site}product?n=9").text == "tea from replica, 1")
                eventually(lambda: manage("breakers", "replay") and len(smtp.received) == 4, 90)
            finally:
                smtp.stop()
    assert sorted(message["Subject"] for _, message in smtp.received) == list("0123")
