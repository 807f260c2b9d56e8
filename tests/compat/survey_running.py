"""The part of the survey that runs commands and requests, to see what they give."""

import argparse
import io
import json
from collections import defaultdict
from contextlib import closing, contextmanager, redirect_stdout, suppress
from unittest import mock

import django
import flask
from django.conf import settings
from django.core.management import call_command
from django.test import Client
from django.urls import include, path
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client as WsgiClient

from cb_core.features.history import Recorder
from cb_core.worker.meter import Counted

TOKEN = "a token for the monitor"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
# In an order that gives each something to show. After the colon are the arguments.
RUNS = """
tune: pay window=2m
force-close: pay --duration 1h --reason drill
shadow: maps
list:
show: pay
show PATTERN: *
history:
incidents:
test-notification:
export:
inject: pay --error 503 --duration 1m
uninject: pay
untune: pay
release: pay
reset: pay
force-open: maps
remove: maps
exposure:
failures:
report:
suggest: steady
suggest PATTERN: *
doctor:
shed --preview: 50% --breakers pay
shed: 50% --breakers feeds/* --slower-than 2s --duration 1h
rules:
reshed: RULE --share 60%
unshed: RULE
parked:
parked --arguments:
parked --backlog:
replay:
requeue: mail
discard: mail --state all
stop: channel
components:
restart: channel
"""
TYPES = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}
urlpatterns = []


def shape(subject, data):
    """Give the keys of each object in the data, with the types of their values."""
    seen = defaultdict(set)

    def walk(where, value):
        if isinstance(value, list):
            for item in value:
                walk(f"{where}[]", item)
        elif isinstance(value, dict):
            for key, item in value.items():
                seen[where].add(key if item is None else f"{key}:{TYPES[type(item)]}")
                walk(f"{where}.{key}", item)

    walk("$", data)
    for where, keys in seen.items():
        typed = {key.split(":")[0] for key in keys if ":" in key}
        yield f"json {subject} {where}", sorted(keys - typed)


def keep_busy(breakers):
    """Leave something of each kind, so that no list is empty and few values are null."""
    import cb_core

    pay = breakers.get("pay", failure_threshold=1, reset_timeout="1h")
    pay.call(str)
    with in_a_view(), suppress(ConnectionError), pay:
        raise ConnectionError("no route")
    if hasattr(cb_core, "park"):

        @breakers.protect("mail", fallback=cb_core.park(name="send"))
        def send(to, subject): ...

        breakers.control.force_open("mail")
        send("ann", subject="Hello")
        broker = breakers.supervise("broker", start=object, on={})
        on = {ConnectionError: cb_core.STOP}
        channel = breakers.supervise("channel", start=object, on=on, parent=broker)
        with suppress(ConnectionError), channel.use():
            raise ConnectionError("no route")


@contextmanager
def in_a_view():
    import cb_core

    if not hasattr(cb_core.Control, "exposure"):
        yield
        return
    from cb_core.calls.runs import Run

    run = Run("view", lambda: "checkout")
    yield
    run.end()


def give_history(breakers, name):
    """Record a quarter of an hour of healthy calls."""
    from cb_core.circuit.counts import Counts
    from cb_core.worker.meter import Subject

    breakers.get(name)
    worker = breakers._worker()
    breakers.control.statuses()  # For the store's time.
    with worker.locked():
        for minute in range(15):
            at = worker.now() - 60 * minute
            Recorder.of(worker).on_entry(
                Counted(Subject(name), at, Counts(100, seconds=10), {60: 100})
            )


def parsers():
    from cb_core.control_room import cli

    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse as called, suppress(SystemExit):
        cli.main([])
    top = called.call_args.args[0]
    return top, next(a.choices for a in top._actions if isinstance(a, argparse._SubParsersAction))


def flags(parser, shown):
    for action in parser._actions:
        if action.nargs == 0:
            value = ""
        elif isinstance(action, argparse._AppendAction):
            value = " ..."
        else:
            value = f"={shown(None if action.default is argparse.SUPPRESS else action.default)}"
        yield from (f"{flag}{value}" for flag in action.option_strings if action.dest != "help")


def command_line(shown):
    top, commands = parsers()
    yield "cli commands", sorted(commands)
    yield "flags before a command", sorted(flags(top, shown))
    for name, parser in commands.items():
        yield f"flags {name}", sorted(flags(parser, shown))
        words = [action for action in parser._actions if not action.option_strings]
        placed = [a.dest + "=null" * (a.nargs == "?") for a in words if a.nargs != "*"]
        rest = [f"*{a.dest}" for a in words if a.nargs in ("*", "+")]
        needed = [a.option_strings[0] for a in parser._actions if a.option_strings and a.required]
        star = rest or ["*"] * bool(needed)
        yield f"def breakerboard {name}", [*placed, *["/"] * bool(placed), *star, *needed]


def command_output(scratch):
    from cb_core import Registry
    from cb_core.control_room import cli
    from cb_core.features.incidents import control_room
    from tests.support.calls import eventually

    def run(*words):
        sent = mock.patch.object(control_room, "send_test_notification", lambda _: {"URL 1": None})
        with sent, redirect_stdout(io.StringIO()) as out:
            assert cli.main(words, breakers) == (words[0] == "doctor"), words
        return out.getvalue()

    commands, rule = parsers()[1], ""
    store, settings = f"sqlite:///{scratch}/store.db", {"for the doctor": {}}
    import cb_core

    rehearses = {"allow_injection": True} if hasattr(cb_core.Control, "inject") else {}
    with closing(Registry(store, breakers=settings, max_store_wait=30, **rehearses)) as breakers:
        keep_busy(breakers)
        if "suggest" in commands:
            give_history(breakers, "steady")
        control = breakers.control
        eventually(lambda: any(entry.fleet for entry in control.history("pay")))
        if "components" in commands:
            eventually(lambda: control.components("channel")[0].state == "stopped")
        for line in RUNS.strip().splitlines():
            subject, arguments = line.split(":")
            words = [*subject.removesuffix(" PATTERN").split(), *arguments.split()]
            if words[0] in commands:
                data = json.loads(run(*(rule if w == "RULE" else w for w in words), "--json"))
                rule = data["id"] if subject == "shed" else rule
                yield from shape(subject, data)
        columns = run("report", "--csv").splitlines()[0].split(",")
        yield "csv report", [f"{number}={name}" for number, name in enumerate(columns, 1)]


def metrics(text):
    for family in text_string_to_metric_families(text):
        items = {f"type {family.type}"}
        for sample in family.samples:
            for label, value in sample.labels.items():
                items.add(label if label in ("breaker", "le") else f"{label}={value}")
        yield f"metric {family.name}", sorted(items)


def refusal(subject, response, body):
    kept = [name for name in ("Retry-After", "Cache-Control", "Vary") if name in response.headers]
    yield f"http {subject}", [str(response.status_code), response.headers["Content-Type"], *kept]
    yield from shape(subject, json.loads(body))


def monitored(breakers):
    keep_busy(breakers)
    breakers.control.force_open("pay", duration="1h")
    breakers.control.shed("50%", breakers="feeds/*")


def in_django(scratch):
    apps = [f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes")]
    settings.configure(
        INSTALLED_APPS=[*apps, "cb_django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": scratch / "db"}},
        MIDDLEWARE=["cb_django.middleware.CircuitBreakerMiddleware"],
        CIRCUIT_BREAKERS={"STORE": "memory://", "MONITOR_TOKEN": TOKEN},
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["testserver"],
        SECRET_KEY="for the survey",
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.auth.models import Permission

    from cb_django import breakers, urls
    from cb_django.models import CircuitBreaker

    urlpatterns.append(path("", include(urls)))
    urlpatterns.append(path("pay", lambda request: breakers.get("pay").call(str)))
    call_command("migrate", verbosity=0)
    ours = Permission.objects.filter(content_type__app_label="cb_django")
    yield "django permissions", sorted(permission.codename for permission in ours)
    pages = admin.site.get_model_admin(CircuitBreaker).get_urls()
    yield "routes admin", sorted(f"{page.name}=/{page.pattern}" for page in pages)
    own = [f"{urls.app_name}:{each.name}=/{each.pattern}" for each in urls.urlpatterns]
    yield "routes cb_django.urls", sorted(own)
    with closing(breakers):
        monitored(breakers)
        client = Client()
        yield from shape("django status", client.get("/status.json", headers=BEARER).json())
        yield from metrics(client.get("/metrics", headers=BEARER).content.decode())
        refused = client.get("/pay", headers={"Accept": "application/json"})
        yield from refusal("django 503", refused, refused.content)
        call_command("breakers", "rules", "--json", stdout=(out := io.StringIO()))
        yield from shape("manage.py breakers rules", json.loads(out.getvalue()))


def in_flask_and_wsgi():
    from cb_core.wsgi import BreakerMiddleware
    from cb_flask import CircuitBreakers

    def pay(*_):
        return breakers.get("pay").call(str)

    app = flask.Flask("shop", static_folder=None)
    app.secret_key = "for the survey"
    app.config.update(CIRCUIT_BREAKERS_STORE="memory://", CIRCUIT_BREAKERS_MONITOR_TOKEN=TOKEN)
    app.config.update(CIRCUIT_BREAKERS_PARK_STORE="memory://")
    with closing(CircuitBreakers(app)) as breakers:
        app.register_blueprint(breakers.dashboard(lambda permission: False))
        routes = [
            f"{method} {rule.endpoint}={rule.rule}"
            for rule in app.url_map.iter_rules()
            for method in rule.methods - {"HEAD", "OPTIONS"}
        ]
        yield "routes flask", sorted(routes)
        app.add_url_rule("/pay", view_func=pay)
        monitored(breakers)
        status = app.test_client().get("/breakers/status.json", headers=BEARER)
        yield from shape("flask status", status.json)
        clients = {"flask": app.test_client(), "wsgi": WsgiClient(BreakerMiddleware(pay))}
        for name, client in clients.items():
            refused = client.get("/pay", headers={"Accept": "application/json"})
            yield from refusal(f"{name} 503", refused, refused.text)
        done = app.test_cli_runner().invoke(args=["breakers", "rules", "--json"])
        yield from shape("flask breakers rules", json.loads(done.stdout))


def everything(scratch, shown):
    yield from in_django(scratch)
    yield from in_flask_and_wsgi()
    yield from command_line(shown)
    yield from command_output(scratch)
