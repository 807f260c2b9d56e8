"""The URLs of PostgreSQL and MySQL, as people write them. Nothing here connects."""

import pickle
import sys

import flask
import psycopg
import pytest
from sqlalchemy import URL

from cb_core import ConfigError, Registry
from cb_core.stores import open_store
from cb_core.stores.database import drivers, options
from cb_core.stores.database.url import read_url
from cb_django import conf
from cb_flask import CircuitBreakers
from tests.support.projects import script


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("postgres://ann:pw@db:6432/shop", ("ann", "pw", "db", "6432", "shop")),
        ("  PostgreSQL+Psycopg://Ann@db/Shop\n", ("Ann", "", "db", "", "Shop")),
        ("mysql://ann:a%40%2F%25%C3%AB+ b@db/shop", ("ann", "a@/%ë+ b", "db", "", "shop")),
        ("postgresql://ann@corp:p@s[s:@db/shop", ("ann@corp", "p@s[s:", "db", "", "shop")),
        ("postgresql://[::1]:5433/shop", ("", "", "::1", "5433", "shop")),
        ("postgresql:///shop", ("", "", "", "", "shop")),
        ("postgresql://db/shop?user=ann&password=pw&port=1", ("ann", "pw", "db", "1", "shop")),
        ("postgresql://%2Frun%2Fpg/shop", ("", "", "/run/pg", "", "shop")),
        ("postgresql://ann@:1/shop?host=/cloud/a:b:c", ("ann", "", "/cloud/a:b:c", "1", "shop")),
        ("postgresql://a:1,b:2/shop", ("", "", "a,b", "1,2", "shop")),
        ("postgresql:///shop?host=a:1&host=b:2", ("", "", "a,b", "1,2", "shop")),
        ("mariadb://ann@/shop?unix_socket=/run/my", ("ann", "", "/run/my", "", "shop")),
    ],
)
def test_where_a_url_leads(text, parts):
    url = read_url(text, "store")
    assert (url.user, url.password, url.host, url.port, url.name) == parts


@pytest.mark.parametrize(
    ("scheme", "query", "expected"),
    [
        ("postgres", "pgbouncer=true&connection_limit=1&schema=public", {}),
        ("postgres", "SSLMODE=Require", {"sslmode": "require"}),
        ("postgresql+asyncpg", "ssl=true&statement_cache_size=0", {"sslmode": "require"}),
        ("postgres", "ssl=true&sslmode=verify-full", {"sslmode": "verify-full"}),
        ("postgres", "options=-c%20search_path%3Da", {"options": "-c search_path=a"}),
        ("postgres", "connect_timeout=0", {}),
        ("postgres", "connect_timeout=15", {"connect_timeout": "15"}),
        ("mysql", "charset=latin1&reconnect=true", {"ssl_mode": "PREFERRED"}),
        ("mysql", "ssl-mode=REQUIRED", {"ssl_mode": "REQUIRED"}),
        ("mysql", "sslmode=require", {"ssl_mode": "REQUIRED"}),
        ("mysql", "ssl_disabled=True", {"ssl_mode": "DISABLED"}),
        ("mysql", "sslaccept=strict", {"ssl_mode": "VERIFY_IDENTITY"}),
        ("mysql", 'ssl={"rejectUnauthorized":true}', {"ssl_mode": "VERIFY_IDENTITY"}),
        ("mysql", "ssl_ca=/a", {"ssl_mode": "VERIFY_IDENTITY", "ssl_ca": "/a"}),
        ("mysql", "ssl_ca=/a&ssl_check_hostname=false", {"ssl_mode": "VERIFY_CA", "ssl_ca": "/a"}),
        ("mysql", "ssl-ca=/a&ssl-mode=REQUIRED", {"ssl_mode": "VERIFY_CA", "ssl_ca": "/a"}),
    ],
)
def test_options_in_each_spelling(scheme, query, expected):
    url = read_url(f"{scheme}://db/shop?{query}", "store")
    assert url.options == {"connect_timeout": "5", **expected}


def test_libpq_knows_every_option_that_is_passed_to_it():
    known = {each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()}
    assert options._LIBPQ - known <= {"min_protocol_version", "max_protocol_version"}  # From 18.


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("postgres://ann:hunter2/x@db/shop", "percent-encoded"),
        ("postgres://ann:12?hunter2=@db/shop", "percent-encoded"),
        ("postgres://ann:hunter2#@db/shop", "percent-encoded"),
        ("postgres://ann:hunter2/shop", "bad host or port"),
        ("postgres://ann:hunter2@db:99999/shop", "up to 65535"),
        ("postgres://ann:***@db/shop", "the URL object itself"),
        ("postgres://ann:hunter2@db/shop?sslmod=require", "unknown option 'sslmod'"),
        ("postgres://db/shop?password=a&hunter2=b", "unknown option"),
        ("postgres://ann:hunter2@db/shop?sslmode=yes+please", "must be one of"),
        ("postgres://ann:hunter2@db/shop?schema=other", "search_path"),
        ("postgres://ann:hunter2@db/shop?connect_timeout=soon", "whole number"),
        ("postgresql+pymysql://ann:hunter2@db/shop", r"postgresql\+psycopg://"),
        ("mysql://ann:hunter2@db", "a database"),
        ("mysql://ann:hunter2@db/shop?ssl_verify_cert=perhaps", "true or false"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, why):
    with pytest.raises(ConfigError, match=why) as caught:
        Registry(park_store=url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "absent", "expected"),
    [
        ("postgres", [], "psycopg"),
        ("postgres", ["psycopg"], "psycopg2"),
        ("postgresql+psycopg2", [], "psycopg2"),
        ("postgresql+asyncpg", [], "psycopg"),
        ("mariadb+aiomysql", [], "pymysql"),
        ("mysql+mysqldb", [], "MySQLdb"),
    ],
)
def test_the_driver_is_the_named_one_or_the_best_installed(monkeypatch, scheme, absent, expected):
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    assert drivers.installed_drivers(read_url(f"{scheme}://db/shop", "store"))[0] == expected


@pytest.mark.parametrize(
    ("scheme", "cure"),
    [("postgres", "sql extra"), ("mysql", "sql extra"), ("mysql+mysqldb", '"mysqlclient"')],
)
def test_a_missing_driver_is_named(monkeypatch, scheme, cure):
    for module in ("psycopg", "psycopg2", "pymysql", "MySQLdb"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=cure):
        Registry(f"{scheme}://db/shop")


def test_setting_up_imports_no_driver():
    source = """
        import sys, cb_core
        cb_core.Registry("postgres://db/shop", park_store="mysql://db/shop")
        print(sys.modules.keys() & {"psycopg", "psycopg2", "pymysql", "sqlalchemy", "ssl"})
    """
    assert script(source).stdout == "set()\n"


def test_sqlalchemys_url_object_keeps_its_password_in_each_framework(settings):
    url = URL.create("postgresql+asyncpg", "ann", "a b+/@#%?", "db", 5432, "shop")
    app = flask.Flask("shop")
    app.config["CIRCUIT_BREAKERS_STORE"] = url
    settings.CIRCUIT_BREAKERS = {"STORE": url}
    stores = [open_store(url), CircuitBreakers(app)._worker().store, conf.store()]
    assert [store._url.password for store in stores] == [url.password] * 3
    assert {str(store) for store in stores} == {"the PostgreSQL database 'shop' at db:5432"}


@pytest.mark.parametrize("option", ["store", "park_store"])
@pytest.mark.parametrize(
    "url",
    [
        " Postgres://ann:hunter2@db/shop",
        "mysql://db/shop?passwd=hunter2",
        "valkey://:hunter2@db/0",
        "unix:///run/redis.sock?password=hunter2",
        URL.create("mysql", "ann", "hunter2", "db", database="shop"),
    ],
)
def test_no_pickle_or_description_has_the_password(url, option):
    store = open_store(url)
    assert "hunter2" not in f"{store} {store!r} {store.address} {store.url_for_messages}"
    assert b"hunter2" not in pickle.dumps(Registry(**{option: url}))


def test_a_url_without_a_password_is_pickled():
    assert b"postgres://db/shop" in pickle.dumps(Registry("postgres://db/shop"))
