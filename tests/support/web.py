"""Real web servers, and a real browser."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import requests
from playwright.sync_api import sync_playwright

from tests.support.calls import eventually
from tests.support.projects import ROOT, environment
from tests.support.servers import program

# Chromium must not call home from a test.
QUIET = [
    f"--disable-{part}" for part in ["background-networking", "component-update", "sync", "quic"]
]


def get(url, method="GET", **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, **{"timeout": 60, **options})


@contextmanager
def running(*command, cwd=ROOT, env=None, **options):
    """Run a program in a process group of its own, and leave none of the group behind."""
    with subprocess.Popen(
        [*map(str, command)], cwd=cwd, env=environment(**env or {}), process_group=0, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def gunicorn(app, *arguments, **options):
    """Give the server's address. A request waits in the socket's queue until a worker is up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--no-control-socket", "--graceful-timeout=3"]
        bind = f"--bind=fd://{listener.fileno()}"
        with running(*command, bind, *arguments, app, pass_fds=[listener.fileno()], **options):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


def from_every_worker(url, workers=4):
    """Ask until that many workers have answered, and give the statuses that each one sent."""
    seen = {}

    def ask():
        response = get(url)
        seen.setdefault(response.headers["Worker"], set()).add(response.status_code)
        return len(seen) == workers

    eventually(ask, 90)
    return seen


def _is_a_failed_asset(response):
    return (
        re.search("/(static|assets)/", response.url) and response.status >= 400
    )  # `ok` is false for a 304 too.


@contextmanager
def browser_page():
    """Give a page. A script error or a failed load of an asset fails the test."""
    chromium = program("chromium-headless-shell")  # It needs a third of the full browser's time.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page, problems = browser.new_page(), []
        page.on("pageerror", problems.append)
        page.on("response", lambda r: _is_a_failed_asset(r) and problems.append(r.url))
        yield page
        browser.close()
    assert not problems, problems
