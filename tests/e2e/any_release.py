"""A worker that runs on any release. It reads one request a line, and prints each answer."""

import json
import sys
from contextlib import suppress

import cb_core

store = json.loads(sys.argv[1])
if isinstance(store, str):
    breakers = cb_core.Registry(store, max_store_wait=10)
else:
    import django
    from django.conf import settings
    from django.core.management import call_command

    from cb_django import breakers

    settings.configure(
        CIRCUIT_BREAKERS={"MAX_STORE_WAIT": 10},
        DATABASES={"default": store},
        INSTALLED_APPS=["cb_django"],
    )
    django.setup()
    call_command("migrate", verbosity=0)


def where():
    return cb_core.__file__


def call(name, fails=False):
    """Return "ran", or why it was refused."""
    breaker = breakers.get(name, failure_threshold=5, reset_timeout="1h")
    try:
        with suppress(ConnectionError), breaker:
            if fails:
                raise ConnectionError("no route")
    except cb_core.RejectedError as error:
        return error.reason
    return "ran"


def switch(action, name, **options):
    getattr(breakers.control, action)(name, **options)


def threshold(name):
    return breakers.get(name).status().policy.failure_threshold


def has_tripped(name):
    history = breakers.control.history(name)
    return any(entry.action == "open" and entry.details["fleet"] for entry in history)


def causes(name):
    return [incident.cause for incident in breakers.control.incidents(name)]


for line in sys.stdin:
    function, arguments, options = json.loads(line)
    print(json.dumps(globals()[function](*arguments, **options)), flush=True)
