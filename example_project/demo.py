"""Run the shop, the Flask service, their upstream, a replayer and some traffic, on loopback."""

import argparse
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import django
import requests
from django.apps import apps
from django.core.management import call_command

from example_project import environment
from example_project.upstream import Upstream

ROOT = Path(__file__).parent.parent
FRONT_PAGE_VISITS = 6  # A second. Each asks for recommendations, as the tutorial says.
OTHER_VISITS = 2  # A second, to each other page.
MOST_WAITING = 8  # Visitors for one page, so that your own reload never joins a long queue.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="the shop's, if it is free")
    parser.add_argument("--no-traffic", action="store_true")
    parser.add_argument("--stock-admin", action="store_true", help="leave out the admin's theme")
    arguments = parser.parse_args()
    if arguments.stock_admin:
        os.environ["DEMO_STOCK_ADMIN"] = "1"

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    password = prepare_shop()

    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream())
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        shop = stack.enter_context(listen(arguments.port))
        service = stack.enter_context(listen(arguments.port and arguments.port + 1))
        os.environ.update(
            DEMO_UPSTREAM_URL=upstream.url,
            DEMO_SERVICE_URL=url(service),
            DEMO_PASSWORD=password,
            DEMO_SECRET_KEY=secrets.token_urlsafe(),
        )
        servers = [
            gunicorn(stack, "example_project.shop.wsgi", shop),
            gunicorn(stack, "example_project.service:app", service),
            start(stack, "example_project.manage", "breakers", "replay", "--watch"),
        ]
        announce(url(shop), url(service), upstream.url, password)
        if not arguments.no_traffic:
            others = [url(shop) + "checkout/", url(shop) + "order/", url(service)]
            rates = {url(shop): FRONT_PAGE_VISITS, **dict.fromkeys(others, OTHER_VISITS)}
            for page, rate in rates.items():
                threading.Thread(target=send_visitors, args=(page, rate, stop), daemon=True).start()
        while not stop.wait(0.2):
            if any(server.poll() is not None for server in servers):
                print("A server stopped, so the demo ends.", file=sys.stderr)
                return 1
    return 0


def prepare_shop() -> str:
    """Migrate, and give the admin a new password."""
    environment.VAR.mkdir(parents=True, exist_ok=True)
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.shop.settings"
    django.setup()
    from django.contrib.auth.models import User

    call_command("migrate", verbosity=0)
    if apps.is_installed("admin_interface"):
        themes = apps.get_model("admin_interface.Theme").objects
        themes.get_active()
        themes.update(title="The tea shop", logo_visible=False, language_chooser_active=False)
    password = secrets.token_urlsafe(9)
    user, _ = User.objects.get_or_create(username="admin", is_staff=True, is_superuser=True)
    user.set_password(password)
    user.save()
    return password


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}/"


def gunicorn(stack: ExitStack, app: str, listener: socket.socket) -> "subprocess.Popen[Any]":
    options = "--workers 4 --preload --no-control-socket --log-level warning --graceful-timeout 3"
    number = listener.fileno()
    return start(stack, "gunicorn", *options.split(), f"-bfd://{number}", app, pass_fds=[number])


def start(stack: ExitStack, *module: str, pass_fds: Sequence[int] = ()) -> "subprocess.Popen[Any]":
    server = subprocess.Popen(
        [sys.executable, "-m", *module],
        cwd=ROOT,
        pass_fds=pass_fds,
        process_group=0,  # Ctrl-C reaches only this process, which stops the servers in order.
    )
    stack.callback(server.wait)
    stack.callback(server.terminate)
    return server


def announce(shop: str, service: str, upstream: str, password: str) -> None:
    python = os.path.relpath(sys.executable)
    lines = {
        "Shop": shop,
        "Admin": f"{shop}admin/cb_django/circuitbreaker/",
        "Username": "admin",
        "Password": password,
        "Flask": service,
        "Dashboard": f"{service}breakers/",
        "Upstream": upstream,
        "Commands": f"{python} -m example_project.manage breakers list",
    }
    print("\n".join(f"{label + ':':11}{text}" for label, text in lines.items()))
    print(f"{'':11}{python} -m flask --app example_project.service breakers list")
    print("Ctrl-C stops everything.", flush=True)


def send_visitors(page: str, per_second: float, stop: threading.Event) -> None:
    """Start visits on time, however slow the earlier ones are, as real visitors would."""
    places = threading.Semaphore(MOST_WAITING)

    def visit() -> None:
        with requests.Session() as visitor, suppress(requests.RequestException):
            visitor.trust_env = False
            visitor.get(page, timeout=30)
        places.release()

    due = time.monotonic()
    while not stop.wait(due - time.monotonic()):
        due += 1 / per_second
        if places.acquire(blocking=False):
            threading.Thread(target=visit, daemon=True).start()


if __name__ == "__main__":
    sys.exit(main())
