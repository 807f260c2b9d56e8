"""A call that is parked while no replayer runs is not parked in silence."""

from contextlib import closing

import pytest
from flask import Flask

from cb_core import park
from cb_flask import CircuitBreakers
from tests.incidents.conftest import webhook  # noqa: F401
from tests.support.mail import Mail
from tests.support.projects import python, script

WORDS = "no replayer"
SETTINGS = """
import django

INSTALLED_APPS = ["cb_django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
wraps = "django.core.mail.backends.console.EmailBackend"
CIRCUIT_BREAKERS = {"MAX_STORE_WAIT": 30, "MAIL": {"park": True, "wraps": wraps}}
if django.VERSION < (6, 1):
    EMAIL_BACKEND = "cb_django.mail.ProtectedEmailBackend"
else:
    MAILERS = {"default": {"BACKEND": "cb_django.mail.ProtectedEmailBackend"}}
"""
SEND = """
import django
django.setup()
from cb_django import breakers
breakers.control.force_open("mail")
assert django.core.mail.send_mail("Hello", "Text", None, ["ann@shop.invalid"]) == 1
breakers.control.release("mail")
"""


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/b.db"


@pytest.fixture
def overview(url, clock, tmp_path):
    """Read the overview of a process that parks nothing itself."""
    app = Flask(__name__, instance_path=str(tmp_path))
    app.config.update(SECRET_KEY="key", CIRCUIT_BREAKERS_STORE=url)
    with closing(CircuitBreakers(app)) as breakers:
        Mail(breakers)
        app.register_blueprint(breakers.dashboard(lambda permission: "ann"))
        yield lambda: app.test_client().get("/breakers/").text


def parks_unreplayed(breakers, caplog, name="mail"):
    caplog.clear()
    Mail(breakers, name=name).park("ann", "bob")
    breakers.close()
    return caplog.text.count(WORDS)


def replay(breakers, *names, **options):
    for name in ("mail", "sms"):
        Mail(breakers, name=name)
    breakers.control.replay(*names, **options)
    breakers.close()


def test_the_log_says_so_once_and_not_while_a_replayer_runs(make_registry, url, clock, caplog):
    assert parks_unreplayed(make_registry(url), caplog) == 1
    assert "'mail'" in caplog.text and "replay --watch" in caplog.text
    replay(make_registry(url))
    replay(make_registry(url))
    clock.advance("9m")
    replay(make_registry(url))  # It finds nothing to deliver, and counts all the same.
    clock.advance("9m")
    assert parks_unreplayed(make_registry(url), caplog) == 0
    clock.advance("2m")
    assert parks_unreplayed(make_registry(url), caplog) == 1


def test_only_a_replayer_that_would_take_the_call_counts(make_registry, url, tmp_path, caplog):
    replay(make_registry(url), "sms")
    replay(make_registry(url, park_store=f"sqlite:///{tmp_path}/other.db"))
    (receipt,) = Mail(first := make_registry(url)).park("ann")
    first.close()
    replay(make_registry(url), ids=receipt.id)
    assert parks_unreplayed(make_registry(url), caplog, "sms") == 0
    assert parks_unreplayed(make_registry(url), caplog, "mail") == 1


def test_a_long_replay_counts_to_its_end(make_registry, url, clock, caplog):
    breakers, warnings = make_registry(url), []

    @breakers.protect("mail", fallback=park(lease="1h"))
    def slow():
        clock.advance("15m")
        breakers.control.statuses()  # It waits for a round of the sync.
        warnings.append(parks_unreplayed(make_registry(url), caplog))

    breakers.control.force_open("mail")
    slow()
    breakers.control.release("mail")
    breakers.control.replay(limit=1)
    assert warnings == [0]


def test_a_process_that_shares_no_store_says_what_it_cannot_see(make_registry, url, caplog):
    assert parks_unreplayed(make_registry(park_store=url), caplog) == 1
    assert "cannot see a replayer in another process" in caplog.text


def test_the_overview_says_so_until_a_replayer_runs(make_registry, url, overview):
    assert WORDS not in overview()
    Mail(make_registry(url, clock=None)).park("ann", "bob")
    assert WORDS in overview()
    replay(make_registry(url, clock=None), limit=1)
    page = overview()
    assert "1 waiting" in page and WORDS not in page


def test_one_alert_says_so_for_the_whole_fleet(make_registry, url, webhook, caplog):  # noqa: F811
    for _ in range(2):
        parks_unreplayed(make_registry(url, notify=webhook.notify), caplog)
    (alert,) = [each for each in webhook.bodies if WORDS in each["message"]]
    assert (alert["title"], alert["type"]) == ("Parked calls have no replayer: mail", "failure")


@pytest.mark.slow
def test_a_django_project_is_told_until_it_has_run_the_command(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    project = {"cwd": tmp_path, "DJANGO_SETTINGS_MODULE": "settings"}
    python("-m", "django", "migrate", **project)
    assert WORDS in script(SEND, **project).stderr
    assert "Subject: Hello" in python("-m", "django", "breakers", "replay", **project).stdout
    assert WORDS not in script(SEND, **project).stderr
