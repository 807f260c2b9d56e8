"""Two hosts of `service.py` under gunicorn, their servers, and a Django site on their database."""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import requests

from tests.support import servers
from tests.support.calls import eventually
from tests.support.pages import hidden
from tests.support.projects import python
from tests.support.web import get, gunicorn

WORKERS = 4
ADMIN = """
from tests.django.settings import *

ALLOWED_HOSTS, DATABASES = ["*"], {{"default": {database!r}}}
"""
ADD_OPERATOR = """
from django.contrib.auth.models import User

User.objects.create_superuser("ann", password="a")
"""


@contextmanager
def two_hosts():
    """Give their `urls`, the `servers` and their breakers' `names` by page, and the `admin`."""
    with ExitStack() as stack:
        enter = stack.enter_context
        folder = Path(enter(TemporaryDirectory()))
        found = {
            "database": enter(servers.postgresql()),
            "cache": enter(servers.redis_server()),
            "broker": enter(servers.redis_server()),
            "mail": enter(mail_server(folder)),
        }
        schemes = {"database": "postgresql", "cache": "redis", "broker": "redis", "mail": "smtp"}
        database = f"postgresql://test@127.0.0.1:{found['database'].port}/postgres"
        config = {
            "SQLALCHEMY_DATABASE_URI": database,
            "CACHE_REDIS_URL": found["cache"].url,
            "BROKER_URL": found["broker"].url,
            "MAIL_PORT": str(found["mail"].port),
            "CIRCUIT_BREAKERS_STORE": database,
            "CIRCUIT_BREAKERS_OUTGOING": json.dumps({f"{s}://*": {} for s in schemes.values()}),
        }
        urls = []
        for host in ("a", "b"):
            (folder / host).mkdir()
            env = {f"FLASK_{key}": value for key, value in config.items()}
            env |= {"TMPDIR": str(folder / host), "FLASK_CIRCUIT_BREAKERS_HOST": host}
            options = f"--workers={WORKERS}", "--preload", "--timeout=0", "--log-level=warning"
            urls.append(enter(gunicorn("tests.e2e.service:app", *options, env=env)))
        eventually(lambda: all(get(url + page).ok for url in urls for page in found), 90)
        yield SimpleNamespace(
            urls=urls,
            servers=found,
            names={page: f"{schemes[page]}://127.0.0.1:{found[page].port}" for page in found},
            store=database,
            admin=enter(admin(folder, found["database"])),
        )


@contextmanager
def mail_server(folder):
    """It is a process of its own, so that it can be frozen."""
    port = servers.free_port()
    command = [sys.executable, "-m", "aiosmtpd", "-n", f"-l127.0.0.1:{port}"]
    server = servers.Server(folder, None, [*command, "-caiosmtpd.handlers.Sink"], port, bool)
    server.start()
    try:
        yield server
    finally:
        server.kill()


@contextmanager
def admin(folder, server):
    """Migrate a Django site onto the service's tables. Give a function that presses a switch."""
    (folder / "admin_settings.py").write_text(ADMIN.format(database=server.database))
    path = f"{folder}:{Path(__file__).parents[2]}"
    env = {"DJANGO_SETTINGS_MODULE": "admin_settings", "PYTHONPATH": path}
    python("-m", "django", "migrate", **env)
    python("-m", "django", "shell", "-c", ADD_OPERATOR, **env)
    app = "django.core.wsgi:get_wsgi_application()"
    with gunicorn(app, "--log-level=warning", env=env) as url, requests.Session() as session:
        session.trust_env, room = False, f"{url}admin/cb_django/circuitbreaker/"

        def post(url, **form):
            token = hidden(session.get(url, timeout=90), "csrfmiddlewaretoken")
            form["csrfmiddlewaretoken"] = token
            assert session.post(url, form, allow_redirects=False, timeout=90).is_redirect

        post(f"{url}admin/login/", username="ann", password="a")
        yield lambda action, name: post(room, row=f"{action}:{name}")
