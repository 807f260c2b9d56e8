"""A set-up that protects nothing gets one warning, and a sound one gets none."""

import functools

import flask
import pytest

from cb_flask import CircuitBreakers


@pytest.fixture
def warnings_of(caplog):
    def warnings_of(app, path="/nowhere"):
        for _ in range(2):
            app.test_client().get(path)
        return [record.getMessage() for record in caplog.records if record.name == "breakerboard"]

    return warnings_of


def login_required(view):
    return functools.wraps(view)(lambda: view())


def prices():
    return "prices"


@pytest.mark.parametrize("between", [lambda view: view, login_required])
def test_protect_above_a_route_is_reported(make_app, warnings_of, between):
    breakers, shop = CircuitBreakers(app := make_app()), flask.Blueprint("shop", __name__)

    @breakers.protect("payments")
    @between
    @shop.get("/pay")
    def pay():
        return "paid"

    app.register_blueprint(shop)
    (warning,) = warnings_of(app)
    assert "'payments' does not protect the view 'shop.pay'" in warning


def test_protect_below_a_route_or_beside_it_on_purpose_is_not(make_app, warnings_of):
    breakers = CircuitBreakers(app := make_app())

    @app.get("/pay")
    @login_required
    @breakers.protect("outer")
    @breakers.protect("inner")
    def pay():
        return "paid"

    def stock():
        return "stock"

    app.add_url_rule("/stock/bare", "bare", stock)
    app.add_url_rule("/stock", "stock", breakers.protect("stock")(stock))
    app.add_url_rule("/prices", "prices", prices)
    assert breakers.protect("prices")(prices)() == "prices"
    assert warnings_of(app) == []
