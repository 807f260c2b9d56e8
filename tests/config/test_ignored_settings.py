"""A setting that would do nothing, or something else than was meant, is refused."""

import flask
import pytest
from django.core.checks import run_checks

from cb_core import ConfigError, Registry
from cb_flask import CircuitBreakers
from tests.support.projects import python

DEFAULTS = {"window": 7}


@pytest.mark.parametrize("url", ["s.db?timeout=20", ":memory:?cache=shared", "s.db?key=hunter2"])
def test_a_sqlite_url_takes_no_options(url):
    with pytest.raises(ConfigError, match="takes no options") as raised:
        Registry(f"sqlite:///{url}")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("CIRCUIT_BREAKER", {"DEFAULTS": DEFAULTS}, "CIRCUIT_BREAKERS['DEFAULTS']"),
        ("CIRCUITBREAKERS", {"defaults": DEFAULTS}, "CIRCUIT_BREAKERS['DEFAULTS']"),
        ("BREAKERBOARD", {"ROUTES": {}}, "CIRCUIT_BREAKERS['ROUTES']"),
        ("CIRCUIT_BREAKERS_DEFAULTS", DEFAULTS, "CIRCUIT_BREAKERS['DEFAULTS']"),
        ("CIRCUIT_BREAKER_STORE", "redis://:hunter2@db", "CIRCUIT_BREAKERS['STORE']"),
    ],
)
def test_django_refuses_a_setting_under_another_name(settings, name, value, advice):
    setattr(settings, name, value)
    (found,) = run_checks(tags=["breakers"])
    assert found.id == "cb_django.E001"
    assert name in found.msg and advice in found.msg and "hunter2" not in found.msg


def test_djangos_other_settings_are_left_alone(settings):
    settings.CIRCUIT_BREAKER = {"fail_max": 5}  # Another library's.
    settings.CIRCUIT_BREAKER_TIMEOUT = 5
    settings.CIRCUIT_BREAKERS_DEFAULTS = DEFAULTS  # The project's own variable.
    settings.CIRCUIT_BREAKERS = {"DEFAULTS": settings.CIRCUIT_BREAKERS_DEFAULTS}
    assert run_checks(tags=["breakers"]) == []


@pytest.mark.parametrize(
    ("given", "number", "cause"),
    [
        ({"OUTGOING": {"https://a.invalid": "a"}}, "E006", "Give only the host"),
        ({"OUTGOIN": {"a.invalid": "a"}}, "E001", "did you mean OUTGOING"),
    ],
)
def test_django_does_not_start_with_its_requests_unprotected(tmp_path, given, number, cause):
    source = f"INSTALLED_APPS = ['cb_django']\nCIRCUIT_BREAKERS = {given}\n"
    (tmp_path / "shop.py").write_text(source)
    project = {"cwd": tmp_path, "status": 1, "DJANGO_SETTINGS_MODULE": "shop"}
    server = "from django.core.wsgi import get_wsgi_application as start; start()"
    assert cause in python("-c", server, **project).stderr
    assert f"cb_django.{number}" in python("-m", "django", "check", **project).stderr


@pytest.mark.parametrize(
    "config",
    [
        {"CIRCUIT_BREAKER_DEFAULTS": DEFAULTS},
        {"BREAKERBOARD_DEFAULTS": DEFAULTS},
        {"CIRCUIT_BREAKER": {"DEFAULTS": DEFAULTS}},
    ],
)
def test_flask_refuses_a_setting_under_another_name(config):
    app = flask.Flask("shop")
    app.config.update(config, CIRCUIT_BREAKER_TIMEOUT=5)
    with pytest.raises(ConfigError, match=f"{next(iter(config))} .* CIRCUIT_BREAKERS_DEFAULTS"):
        CircuitBreakers(app)


@pytest.fixture
def app():
    app = flask.Flask("shop")
    app.config.update(TESTING=True, CIRCUIT_BREAKERS_DEFAULTS={"window": 7})
    breakers = CircuitBreakers(app)
    app.get("/")(lambda: "home")
    yield app
    breakers.close()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda config: config.update(CIRCUIT_BREAKERS_STORE="redis://:hunter2@db"), "STORE"),
        (lambda config: config["CIRCUIT_BREAKERS_DEFAULTS"].update(window=8), "DEFAULTS"),
    ],
)
def test_flasks_config_that_is_set_too_late_is_refused(app, change, key):
    change(app.config)
    cause = f"CIRCUIT_BREAKERS_{key} was set after"
    for _ in range(2):
        with pytest.raises(ConfigError, match=cause) as raised:
            app.test_client().get("/")
    assert "hunter2" not in str(raised.value)
    result = app.test_cli_runner().invoke(args=["breakers", "force-open", "payments"])
    assert (result.exit_code, cause in result.output) == (1, True)


def test_flasks_config_may_be_loaded_again_with_the_same_values(app):
    app.config.update(CIRCUIT_BREAKERS_DEFAULTS={"window": 7}, CIRCUIT_BREAKERS_NOTIFY=None, X=1)
    assert app.test_client().get("/").text == "home"
