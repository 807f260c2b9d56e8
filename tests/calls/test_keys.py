"""A breaker for each key, and patterns in the settings."""

import asyncio
import enum
import gc
import sqlite3
import uuid
from contextlib import closing, suppress
from types import FunctionType, ModuleType

import pytest

from cb_core import CircuitOpenError, ConfigError, RejectedError, last_good, park
from tests.support.calls import Down, boom
from tests.support.http import names


def shards(breakers, **options):
    def query(shard, fails=False):
        return boom() if fails else shard

    return breakers.protect("shards", key=lambda shard, fails=False: shard, **options)(query)


def break_down(query, shard, times=5):
    for _ in range(times):
        with suppress(Down):
            query(shard, fails=True)


def test_one_bad_key_does_not_cut_off_the_rest(breakers):
    query = shards(breakers)
    break_down(query, "EU ")
    with pytest.raises(CircuitOpenError, match="'shards/eu'"):
        query("eu")
    assert query(shard="us") == "us"
    assert {status.name: status.group for status in breakers.control.statuses("shards/*")} == {
        "shards/eu": "shards",
        "shards/us": "shards",
    }


def test_each_key_has_its_own_guards_and_last_good_result(breakers):
    is_down = []

    @breakers.protect("a", key=str, max_concurrent=1, fallback=last_good("1m"))
    async def read(tenant):
        await asyncio.sleep(0)
        return boom() if is_down else tenant

    async def both():
        return await asyncio.gather(read(1), read(2))

    assert asyncio.run(both()) == [1, 2]
    is_down.append(True)
    assert asyncio.run(both()) == [1, 2]


@pytest.fixture
def fleet(make_registry, tmp_path, clock):
    """A worker's function with a key that is open, and an operator in another process."""
    worker, operator = (make_registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    break_down(query := shards(worker), "eu")
    worker.close()

    def is_refused(shard):
        clock.advance(1)
        with suppress(RejectedError):
            return query(shard) != shard
        return True

    return operator.control, is_refused


@pytest.mark.parametrize(
    ("switch", "expected"),
    [("force_open", True), ("force_close", False), ("shadow", False), ("reset", False)],
)
def test_a_switch_on_the_plain_name_reaches_every_key(fleet, switch, expected):
    control, is_refused = fleet
    getattr(control, switch)("shards")
    assert control.status("shards/eu").mode == control.status("shards").mode
    assert [is_refused("eu"), is_refused("new")] == [expected] * 2


def test_so_does_a_rule(fleet):
    control, is_refused = fleet
    control.shed(1, breakers="shards", priorities="normal", duration="1m")
    assert is_refused("new")


def test_a_keys_own_switch_and_tuning_win(breakers, clock):
    query, control = shards(breakers), breakers.control
    query("eu")
    control.force_open("shards")
    control.force_close("shards/eu", duration=10)
    control.tune("shards", window=7, ramp_up=7)
    control.tune("shards/eu", window=3)
    assert query("eu") == "eu"
    policy = control.status("shards/eu").policy
    assert (policy.window, policy.ramp_up) == (3, 7)
    clock.advance(10)
    with pytest.raises(CircuitOpenError):
        query("eu")


def test_inherited_tuning_does_not_keep_idle_keys(make_registry):
    breakers = make_registry(max_breakers=1)
    query = shards(breakers)
    breakers.control.tune("shards", window=7)
    query("a"), query("b")
    assert names(breakers) == ["shards", "shards/b"]


class Region(enum.Enum):
    EU = "eu"


@pytest.mark.parametrize(
    ("key", "name"),
    [
        (7, "7"),
        (0, "0"),
        (Region.EU, "eu"),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        ("<b>'; --", "<b>'; --"),
    ],
)
def test_what_a_key_may_be(breakers, key, name):
    shards(breakers)(key)
    assert names(breakers) == ["shards", f"shards/{name}"]


@pytest.mark.parametrize("key", [None, " ", "secret*", "secret\0", "secret" * 40, object(), 1.5])
def test_a_key_that_is_no_name_runs_under_the_plain_name(breakers, caplog, key):
    query = shards(breakers)
    assert [query(key), query(key)] == [key, key]
    assert (names(breakers), breakers.get("shards").status().calls) == (["shards"], 2)
    [warning] = caplog.messages
    assert "runs under 'shards' itself" in warning
    assert "secret" not in warning


def test_a_key_function_that_raises_does_not_fail_the_call(breakers, caplog):
    query = breakers.protect("a", key=lambda: {}["secret"])(lambda: "ran")
    assert [query(), query()] == ["ran", "ran"]
    [warning] = caplog.messages
    assert "raised KeyError" in warning
    assert "secret" not in warning


def test_keys_past_the_cap_keep_their_fallback_and_cut_nobody_off(make_registry, caplog):
    breakers = make_registry(max_breakers=2)
    query = shards(breakers, fallback={Down: lambda *_, **__: "fallback"})
    for shard in "ab":
        query(shard, fails=True)
    assert [query("c", fails=True) for _ in range(30)] == ["fallback"] * 30
    assert query("d") == "d"
    assert names(breakers) == ["shards", "shards/(unprotected)", "shards/a", "shards/b"]
    assert caplog.text.count("Raise max_breakers") == 1


def test_a_keys_breaker_is_not_dropped_under_a_running_stream(make_registry):
    breakers = make_registry(max_breakers=1)

    @breakers.protect("a", key=str)
    def items(key):
        yield key
        raise Down

    next(running := items("first"))
    next(items("second"))
    with pytest.raises(Down):
        next(running)
    assert breakers.control.status("a/first").failures == 1


@pytest.mark.slow
def test_a_hundred_thousand_keys_leave_memory_and_the_store_bounded(make_registry, clock, tmp_path):
    breakers = make_registry(f"sqlite:///{tmp_path}/store.db", max_breakers=50)
    query, worker = shards(breakers), breakers._worker()

    def sizes_after(keys):
        for key in keys:
            break_down(query, key, 1) if key % 2000 == 0 else query(key)
            if key % 1000 == 0:
                clock.advance(10)
        breakers.close()
        with closing(sqlite3.connect(tmp_path / "store.db")) as store:
            tables = store.execute("select name from sqlite_master where type = 'table'").fetchall()
            rows = sum(store.execute(f"select count(*) from {t}").fetchone()[0] for (t,) in tables)
        return rows, reachable(worker)

    rows, objects = sizes_after(range(20_000))
    more_rows, more_objects = sizes_after(range(20_000, 100_000))
    assert len(worker.states) <= 51
    assert more_rows < max(2 * rows, 1000)
    assert more_objects < 1.5 * objects


def reachable(root):
    """Count the data that an object holds, leaving out code and modules."""
    seen, pending = {id(root)}, [root]
    while pending:
        for each in gc.get_referents(pending.pop()):
            if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
                seen.add(id(each))
                pending.append(each)
    return len(seen)


async def later(_):
    pass


@pytest.mark.parametrize(
    ("declare", "cure"),
    [
        (lambda breakers: breakers.get("a", key=str), "put the key in the name"),
        (lambda breakers: breakers.protect("a", key="shard")(boom), "such as key=lambda"),
        (lambda breakers: breakers.protect("a", key=later)(boom), "a plain function"),
        (lambda breakers: breakers.protect("a" * 101, key=str)(boom), "Give a shorter one"),
        (lambda breakers: shards(breakers, fallback=park()), "Put park on a function of its own"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(breakers, declare, cure):
    with pytest.raises(ConfigError, match=cure):
        declare(breakers)
    assert names(breakers) == []


def test_an_exact_name_beats_a_pattern_and_a_longer_pattern_a_shorter_one(make_registry):
    breakers = make_registry(
        breakers={
            "shards/eu-1": {"window": 1},
            " Shards/EU-* ": {"window": 2, "reset_timeout": "2s"},
            "*": {"window": 5, "reset_timeout": 5, "hung_after": 5, "ramp_up": 5, "backoff": 5},
            "shards": {"window": 4, "hung_after": 4, "ramp_up": 4},
            "shards/*": {"window": 3, "reset_timeout": 3, "hung_after": 3},
        }
    )
    query = shards(breakers, backoff=9)

    def values(name):
        policy = breakers.control.status(name).policy
        return (
            policy.window,
            policy.reset_timeout,
            policy.hung_after,
            policy.ramp_up,
            policy.backoff,
        )

    query("eu-1"), query("eu-2"), query("us"), breakers.get("other")
    assert values("shards/eu-1") == (1, 2, 3, 4, 5)
    assert values("shards/eu-2") == (2, 2, 3, 4, 5)
    assert values("shards/us") == (3, 3, 3, 4, 5)
    assert values("other") == (5, 5, 5, 5, 5)
    assert not [name for name in names(breakers) if "*" in name]


def test_a_pattern_gives_failures_and_reaches_an_adapters_hosts(make_registry, mount, server):
    settings = {"127.*": {"failure_threshold": 1}, "shards/*": {"ignore": Down}}
    breakers = make_registry(breakers=settings)
    break_down(shards(breakers), "eu")
    mount(on=breakers).get(f"{server.url}/500")
    assert breakers.control.status("shards/eu").calls == 0
    assert breakers.control.status(server.name).state == "open"


def test_a_wrong_option_in_a_pattern_is_refused_at_once(make_registry):
    with pytest.raises(ConfigError, match=r"did you mean window.*'shards/\*'"):
        make_registry(breakers={"shards/*": {"windw": 1}})
