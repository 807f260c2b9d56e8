"""Start the sites of `tests.e2e.room`, and visit them."""

import json
from contextlib import contextmanager

from tests.support.projects import python
from tests.support.web import get, gunicorn

_SITE = "tests.e2e.room"


class Room:
    def __init__(self, framework, url):
        self.framework, self.url = framework, url
        self.base = url + (
            "admin/cb_django/circuitbreaker/" if framework == "admin" else "breakers/"
        )

    def __getattr__(self, method):
        """Call a method of the site's `Scene` or `control`, and return its result as JSON."""

        def drive(*args, **options):
            response = get(f"{self.url}drive", "POST", json=[method, args, options])
            response.raise_for_status()
            return response.json()

        return drive

    def enter(self, page, path=""):
        page.goto(self.base)
        if self.framework == "admin":
            page.get_by_label("Username").fill("admin")
            page.get_by_label("Password:").fill("admin")
        page.get_by_role("button" if self.framework == "admin" else "link", name="Log in").click()
        page.wait_for_url(self.base)
        if path:
            page.goto(self.base + path)


@contextmanager
def room(framework, database, store="", *, is_themed=False):
    env = {"ROOM_DATABASE": json.dumps(database, default=str), "ROOM_STORE": store}
    env["ROOM_THEME"] = "on" * is_themed
    if framework == "admin":
        python("-m", _SITE, **env)
    app = f"{_SITE}:{'shop' if framework == 'admin' else 'make_service()'}"
    with gunicorn(app, "--workers=2", "--threads=3", "--preload", env=env) as url:
        yield Room(framework, url)


def sqlite(folder):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}
