import json

import pytest
from flask import abort

from cb_core import ConfigError, Registry, RejectedError
from cb_flask import CircuitBreakers, signals
from tests.support.calls import Down, boom, fail, rejection


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def breakers(app):
    breakers = CircuitBreakers(app)

    @app.get("/pay")
    @breakers.protect("payments")
    def pay():
        return "paid"

    @app.get("/pay-async")
    @breakers.protect("payments")
    async def pay_async():
        return "paid"

    @app.get("/<how>")
    def wrapped(how):
        try:
            return pay()
        except RejectedError as error:
            if how == "sdk":
                raise RuntimeError from error
            return {}["a bug"]

    return breakers


@pytest.mark.parametrize("url", ["/pay", "/pay-async", "/sdk"])
def test_a_rejection_is_a_503(app, breakers, url):
    client = app.test_client()
    assert client.get(url).text == "paid"
    breakers.control.force_open("payments", duration=90)
    page, problem = client.get(url), client.get(url, headers={"Accept": "application/json"})
    assert (page.status_code, page.mimetype) == (503, "text/html")
    assert 1 <= int(page.headers["Retry-After"]) <= 90
    assert (problem.mimetype, problem.json["status"]) == ("application/problem+json", 503)


def test_a_bug_beside_a_rejection_stays_a_500(app, breakers):
    breakers.control.force_open("payments")
    assert app.test_client().get("/bug").status_code == 500


def test_an_app_overrides_the_template(app, breakers, tmp_path):
    (tmp_path / "templates/breakerboard").mkdir(parents=True)
    (tmp_path / "templates/breakerboard/503.html").write_text("no {{ rejection.name }}")
    breakers.control.force_open("payments")
    assert app.test_client().get("/pay").text == "no payments"


def test_the_apps_own_handler_is_kept(app):
    app.register_error_handler(RejectedError, lambda error: ("ours", 429))
    breakers = CircuitBreakers(app)
    app.get("/")(breakers.protect("a")(lambda: "ran"))
    breakers.control.force_open("a")
    assert app.test_client().get("/").status_code == 429


@pytest.mark.parametrize(("status", "failures"), [(404, 0), (502, 1)])
def test_abort_counts_by_its_status(app, status, failures):
    breakers = CircuitBreakers(app)
    app.get("/")(breakers.protect("a")(lambda: abort(status)))
    assert app.test_client().get("/").status_code == status
    assert breakers.get("a").status().failures == failures


def test_the_default_store_is_a_file_in_the_instance_folder(app, breakers, make_registry):
    assert isinstance(app.extensions["circuit_breakers"], Registry)
    breakers.control.force_open("a")
    rejection(make_registry(f"sqlite:///{app.instance_path}/breakers.db", clock=None).get("a"))


def test_a_factory_binds_what_was_declared_before_it(make_app):
    breakers = CircuitBreakers()
    call = breakers.protect("a", minimum_calls=3)(lambda: "ran")
    with pytest.raises(RuntimeError, match="init_app"):
        call()
    app = make_app(CIRCUIT_BREAKERS_DEFAULTS={"window": "2m"}, CIRCUIT_BREAKERS_SERVICE="shop")
    breakers.init_app(app)
    assert call() == "ran", "outside an app context too"
    status = app.extensions["circuit_breakers"].control.status("a")
    assert (status.policy.window, status.policy.minimum_calls) == (120, 3)
    assert status.workers[0].service == "shop"


def test_two_apps_keep_their_own_breakers(make_app):
    breakers, first, second = CircuitBreakers(), make_app(), make_app()
    call = breakers.protect("a", fallback=lambda _: "refused")(lambda: "ran")
    breakers.init_app(first)
    assert call() == "ran"
    breakers.init_app(second)
    second.extensions["circuit_breakers"].control.force_open("a")
    for app, answer in [(first, "ran"), (second, "refused")] * 2:
        with app.app_context():
            assert call() == answer
    with pytest.raises(RuntimeError, match="serve 2 apps"):
        call()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"CIRCUIT_BREAKERS_STOR": "x"}, "did you mean CIRCUIT_BREAKERS_STORE"),
        ({"CIRCUIT_BREAKERS": {}}, "flat keys"),
        ({"CIRCUIT_BREAKERS_DEFAULTS": {"window": "soon"}}, "Invalid window=soon"),
    ],
)
def test_wrong_config_stops_the_app_as_it_starts(make_app, config, message):
    with pytest.raises(ConfigError, match=message):
        CircuitBreakers(make_app(**config))


def test_signals_come_from_the_app_and_a_broken_receiver_hurts_no_call(app, breakers):
    seen = []
    with (
        signals.call_failed.connected_to(boom, app),
        signals.call_failed.connected_to(lambda sender, event: seen.append(event.error), app),
        signals.state_changed.connected_to(lambda sender, event: seen.append(sender), app),
    ):
        fail(breakers.get("a", failure_threshold=1), error=(error := Down()))
    assert seen == [error, app]


def test_the_command_switches_and_reports_errors(app, breakers):
    def run(*words):
        return app.test_cli_runner().invoke(args=["breakers", *words])

    assert run("force-open", "payments", "--reason", "drill").exit_code == 0
    assert json.loads(run("list", "--json").stdout)[0]["mode_reason"] == "drill"
    refused = run("tune", "payments", "windw=5")
    assert (refused.exit_code, "did you mean window" in refused.stderr) == (1, True)
    assert "force-open" in run("--help").stdout
