"""A function with a timeout shares no session or connection with its request."""

import sqlite3
import threading
from types import SimpleNamespace

import pytest
from flask import g, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import func, select, text
from sqlalchemy.orm import scoped_session, sessionmaker

from cb_core import CallTimeoutError, ConfigError
from cb_flask import CircuitBreakers


@pytest.fixture
def shop(make_app, tmp_path):
    app = make_app(SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/shop.db")
    db, breakers = SQLAlchemy(app), CircuitBreakers(app)

    class Order(db.Model):
        id = db.Column(db.Integer, primary_key=True)

    with app.app_context():
        db.create_all()
        engine = db.engine
    yield SimpleNamespace(
        app=app,
        db=db,
        Order=Order,
        breakers=breakers,
        timed=breakers.get("orders", timeout=60, fallback={Exception: repr}).call,
        own=breakers.get("orders", timeout=60, own_connection=True).call,
        count=lambda: db.session.scalar(select(func.count(Order.id))),
    )
    engine.dispose()


@pytest.mark.parametrize(
    "work",
    [
        lambda shop: shop.count(),
        lambda shop: shop.Order.query.all(),
        lambda shop: shop.db.session.add(shop.Order()),
        lambda shop: shop.db.session.commit(),
        lambda shop: shop.db.session.connection(),
        lambda shop: scoped_session(sessionmaker(shop.db.engine)).execute(text("SELECT 1")),
    ],
)
def test_a_timed_call_may_not_use_a_session(shop, work):
    with shop.app.test_request_context():
        shop.db.session.add(shop.Order())
        with pytest.raises(ConfigError, match=r"'orders' .* own_connection=True"):
            shop.timed(work, shop)
        shop.db.session.rollback()
        assert shop.count() == 0
    assert shop.breakers.control.status("orders").failures == 0


def test_an_abandoned_call_does_not_commit_the_views_row(shop):
    resume, ended = threading.Event(), threading.Event()

    @shop.breakers.protect("slow", timeout=1, own_connection=True)
    def work():
        resume.wait(30)
        shop.db.session.add(shop.Order(id=2))
        shop.db.session.commit()
        ended.set()

    with shop.app.test_request_context():
        shop.db.session.add(shop.Order(id=1))
        pytest.raises(CallTimeoutError, work)
        resume.set()
        assert ended.wait(30)
        shop.db.session.rollback()
        assert shop.db.session.scalars(select(shop.Order.id)).all() == [2]


def test_the_response_does_not_wait_for_an_abandoned_query(shop):
    resume, ended = threading.Event(), threading.Event()

    @shop.breakers.protect("slow", timeout=1, own_connection=True, fallback={TimeoutError: str})
    def work():
        driver = shop.db.session.connection().connection
        driver.create_function("hang", 0, lambda: resume.wait(10))
        shop.db.session.execute(text("SELECT hang()"))
        shop.db.session.close()
        ended.set()

    shop.app.get("/")(lambda: work() + str(shop.count()))
    assert "gave up" in shop.app.test_client().get("/").text
    assert not ended.is_set()
    resume.set()
    assert ended.wait(30)


@pytest.mark.parametrize("work", [lambda order, _: order.id, lambda _, session: session.commit()])
@pytest.mark.parametrize("call", ["timed", "own"])
def test_the_requests_session_is_not_reached_through_an_argument(shop, call, work):
    with shop.app.test_request_context():
        shop.db.session.add(order := shop.Order(id=1))
        shop.db.session.commit()  # The next look at the order loads it again.
        with pytest.raises(ConfigError, match="its caller's SQLAlchemy session"):
            getattr(shop, call)(work, order, shop.db.session())
        assert shop.own(abs, order.id) == 1


def test_a_timed_calls_session_is_closed_when_it_ends(shop):
    with shop.app.test_request_context():
        assert shop.own(shop.count) == 0
        assert shop.db.engine.pool.checkedout() == 0


def test_a_timed_call_sees_the_request_and_a_copy_of_g(shop):
    def work():
        seen, g.tenant = g.tenant, "another"
        return request.path, seen

    with shop.app.test_request_context("/cart"):
        g.tenant = "acme"
        assert (shop.timed(work), g.tenant) == (("/cart", "acme"), "acme")


def test_teardown_closes_only_what_the_call_put_in_g(shop):
    closed = []
    shop.app.teardown_appcontext(lambda error: closed.append((dict(vars(g)), type(error))))

    def work():
        g.theirs = 2
        raise OSError

    with shop.app.app_context():
        g.ours = 1
        shop.timed(work)
    assert closed == [({"theirs": 2}, OSError), ({"ours": 1}, type(None))]


def test_an_error_keeps_its_traceback(shop):
    def work():
        raise OSError

    with shop.app.app_context(), pytest.raises(OSError) as raised:
        shop.own(work)
    assert raised.traceback[-1].name == "work"


def test_a_connection_in_g_is_not_shared(shop):
    def get_db():
        if "db" not in g:
            g.db = sqlite3.connect(":memory:", check_same_thread=False)
        return g.db

    shop.app.teardown_appcontext(lambda error: "db" in g and g.db.close())
    with shop.app.app_context():
        ours = get_db()
        with pytest.raises(ConfigError, match="own_connection=True"):
            shop.timed(lambda: get_db().commit())
        assert shop.own(get_db) is not ours
        assert ours.execute("SELECT 1").fetchone() == (1,)
