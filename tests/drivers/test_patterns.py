"""Reading a pattern that has a scheme."""

import pytest

from cb_core import ConfigError, Registry
from cb_core.outgoing.hooks import protection_of_server
from cb_core.outgoing.patterns import server_at


def name_of(scheme, host, port):
    protection = protection_of_server(server_at(scheme, host, port))
    return protection and (protection.name or "its own")


@pytest.mark.parametrize(
    ("pattern", "server"),
    [
        (" REDIS://* ", ("redis", "cache", 6379)),
        ("rediss://Cache.Internal", ("redis", "cache.internal.", "6380")),
        ("valkey://*:6379", ("redis", None, 6379)),
        ("redis://*", ("redis", "/run/redis.sock", None)),
        ("postgres://db-*", ("postgresql", "DB-2", 5432)),
        ("postgresql+psycopg://[::1]:5432", ("postgresql", "::1", 5432)),
        ("mariadb://*.rds.example", ("mysql", "a.rds.example", 3306)),
        ("smtps://mail:465", ("smtp", "mail", 465)),
    ],
)
def test_it_is_read_as_people_write_it(breakers, pattern, server):
    with breakers.instrument({pattern: "named"}):
        assert name_of(*server) == "named"
        assert name_of("smtp" if server[0] == "redis" else "redis", *server[1:]) is None


def test_the_first_fit_wins_and_http_is_apart(breakers):
    given = {"*": "http", "redis://queue": "off", "redis://*:6380": "six", "redis://*": {}}
    with breakers.instrument(given):
        servers = [("queue", 6380), ("cache", 6380), ("cache", 6379)]
        assert [name_of("redis", *each) for each in servers] == [None, "six", "its own"]
        assert name_of("mysql", "db", 3306) is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"postgresql://shop:hunter2@db/shop": {}}, "no user or password"),
        ({"redis://:hunter2/x@cache": {}}, "no user or password"),
        ({"redis://cache:6379/0": {}}, "whole server"),
        ({"redis://cache?password=hunter2": {}}, "no query"),
        ({"amqp://*": {}}, "begin with redis://"),
        *(({each: {}}, r"write postgresql://\*") for each in ("postgres", "postgresql:*")),
        ({"redis://": {}}, "one host"),
        ({"redis://*": {}, "redis://cache": "a"}, r"'redis://\*' comes before"),
        ({"redis://*": {"timeout": 1}}, "takes no timeout"),
        ({"mysql://*": {"retries": 1}}, "takes no retries"),
        ({"smtp://*": {"fallback": print}}, "takes no fallback"),
    ],
)
def test_a_mistake_is_named_without_a_password(breakers, given, words):
    with pytest.raises(ConfigError, match=words) as caught:
        breakers.instrument(given)
    assert "hunter2" not in str(caught.value)


def test_settings_take_a_servers_name_but_no_whole_url(make_registry):
    entries = {"redis://*": {"window": 5}, "redis://cache": {"failure_threshold": 2}}
    policy = make_registry(breakers=entries).get("redis://cache:6379").status().policy
    assert (policy.window, policy.failure_threshold) == (5, 2)
    with pytest.raises(ConfigError, match="as in 'redis://cache'") as caught:
        Registry(breakers={"redis://:hunter2@cache:6379/0": {}})
    assert "hunter2" not in str(caught.value)


def test_a_switch_under_another_spelling_is_given_the_right_one(breakers):
    with pytest.raises(ConfigError, match=r"as in 'postgresql://\*'"):
        breakers.control.force_open("postgres://*")
