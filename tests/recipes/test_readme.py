"""The README's steps, as written, in a new Django project and a new Flask one."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
import requests

from tests.recipes.conftest import serving
from tests.support.calls import eventually
from tests.support.projects import ROOT, environment, python
from tests.support.servers import free_port

README = (ROOT / "README.md").read_text()
APPS, OUTGOING, FLASK, ALERTS, _ = re.findall(r"```python\n(.*?)```", README, re.S)
LIST, EXPOSURE, TUNE, INJECT = re.findall(r"python manage\.py\s+(breakers [^`\n]+)", README)
DJANGO_VIEW = """
from urllib.request import urlopen
from django.http import HttpResponse
urlpatterns += [path("", lambda request: HttpResponse(urlopen({url!r}).read()))]
"""
FLASK_VIEW = """
from urllib.request import urlopen
app.add_url_rule("/", "home", lambda: urlopen({url!r}).read())
"""


def django_project(folder, url, alerts):
    python("-m", "django", "startproject", "shop", ".", cwd=folder)
    with (folder / "shop/settings.py").open("a") as settings:
        settings.write(APPS + OUTGOING + alerts)
    with (folder / "shop/urls.py").open("a") as urls:
        urls.write(DJANGO_VIEW.format(url=url))
    python("manage.py", "migrate", cwd=folder)
    return ["manage.py"], ["runserver", "--noreload"]


def flask_project(folder, url, alerts):
    config = alerts.replace('CIRCUIT_BREAKERS["', 'app.config["CIRCUIT_BREAKERS_')
    start = "import flask\napp = flask.Flask(__name__)\n"
    (folder / "app.py").write_text(start + config + FLASK + FLASK_VIEW.format(url=url))
    return ["-m", "flask"], ["run", "--port"]


@contextmanager
def running(arguments, folder):
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment()) as server:
        try:
            yield
        finally:
            server.terminate()


def send_traffic(port, until):
    deadline = time.monotonic() + 45
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if until(requests.get(f"http://127.0.0.1:{port}/", timeout=10)):
                return
        time.sleep(0.2)
    pytest.fail("The step did not do what the README says.")


@pytest.mark.slow
@pytest.mark.parametrize("project", [django_project, flask_project])
def test_a_dependency_is_found_enforced_rehearsed_and_alerted_on(project, upstream, tmp_path):
    name, port = upstream.url.removeprefix("http://"), free_port()

    def command(line):
        words = line.replace("api.example.com:443", name).split()
        return python(*manage, *words, cwd=tmp_path, COLUMNS="200").stdout

    with serving() as webhook:
        alerts = ALERTS.replace("localhost:9000", f"127.0.0.1:{webhook.server_port}")
        manage, serve = project(tmp_path, upstream.url, alerts)
        with running([*manage, *serve, str(port)], tmp_path):
            send_traffic(port, until=lambda response: response.ok and upstream.hits >= 3)
            assert name in command(LIST)
            command(TUNE)
            command(INJECT)
            send_traffic(port, until=lambda response: "Retry-After" in response.headers)
            hits = upstream.hits
            send_traffic(port, until=lambda _: b"Incident started" in b"".join(webhook.bodies))
            assert upstream.hits == hits
            eventually(lambda: re.search(f"view .* {name}", command(EXPOSURE)))
