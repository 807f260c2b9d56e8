import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cb_core import (
    ESCALATE,
    RESTART,
    RESUME,
    ComponentUnavailableError,
    ConfigError,
    Parked,
    park,
)
from tests.support.calls import Blocked, Down, eventually
from tests.support.mail import Resource
from tests.support.projects import script

ON = {OSError: RESTART, FileNotFoundError: RESUME, (PermissionError, KeyError): " Stop "}


@pytest.fixture
def db(breakers):
    return Resource(breakers, on=ON, jitter=0)


def refusal(resource):
    return pytest.raises(ComponentUnavailableError, resource.get).value


def test_it_is_built_once_on_first_use_and_stopped_on_close(db, breakers):
    assert db.log == []
    assert (db.get(), db.get()) == ("db1", "db1")
    breakers.close()
    assert (db.get(), db.log) == ("db2", ["start db1", "stop db1", "start db2"])


def test_the_most_specific_type_decides(db, clock):
    for resumed in (FileNotFoundError(), ValueError(), KeyboardInterrupt()):
        db.fail(resumed)
        assert db.get() == "db1"
    db.fail(ConnectionError("lost"))
    rejection = pickle.loads(pickle.dumps(refusal(db)))
    assert str(rejection) == (
        "Component 'db' refused the call: it is restarting. Try again in 3.0 s. "
        "Last error: ConnectionError"
    )
    clock.advance(3)
    db.fail(PermissionError())
    clock.advance("1d")
    assert refusal(db).reason == "it stopped after a failure"
    assert db.log == ["start db1", "stop db1", "start db2", "stop db2"]


def waits(resource, clock, times, healthy=0):
    found = []
    for _ in range(times):
        resource.get()
        clock.advance(healthy)
        resource.fail(OSError())
        found.append(refusal(resource).retry_after)
        clock.advance(found[-1] + 1e-6)
    return found


def test_the_cool_down_grows_until_it_has_been_healthy(db, clock):
    assert waits(db, clock, 6, healthy=14) == pytest.approx([3, 6, 12, 24, 30, 30])
    assert waits(db, clock, 2, healthy=15) == pytest.approx([3, 3])


def test_jitter_adds_up_to_a_tenth(breakers, clock):
    found = waits(Resource(breakers, on=ON), clock, 30, healthy=16)
    assert 3 <= min(found) < max(found) < 3.3


def test_the_limit_stops_it_until_an_operator_restarts_it(breakers, clock):
    options = {"reset_timeout": "1 s", "backoff": "3", "jitter": "off", "max_restarts": "2"}
    db = Resource(breakers, on=ON, **options)
    assert waits(db, clock, 2) == pytest.approx([1, 3])
    db.fail(OSError())
    clock.advance("1h")
    assert refusal(db).reason == "it reached max_restarts=2"
    breakers.control.restart("db")
    assert db.get() == "db4"


def test_a_start_that_fails_backs_off_too(db, clock):
    db.error = Down("password=hunter2")
    first = refusal(db)
    assert (first.__cause__, first.last_error) == (db.error, "Down")
    clock.advance(3)
    assert refusal(db).retry_after == 6
    db.error = PermissionError()
    clock.advance(6)
    assert refusal(db).reason == "it stopped after a failure"


def test_callers_wait_if_the_restart_is_within_their_limit(breakers, clock):
    db = Resource(breakers, on=ON, jitter=0, max_wait="5s")
    db.fail(OSError())
    assert (db.get(), clock.monotonic()) == ("db2", pytest.approx(3))
    db.fail(OSError())
    assert (refusal(db).retry_after, clock.monotonic()) == pytest.approx((6, 3))


def test_many_failures_restart_it_once_and_its_last_user_stops_it(db, clock):
    inside, late = threading.Barrier(17), db.use()
    assert late.__enter__() == "db1"

    def fail():
        with pytest.raises(OSError), db.use():
            inside.wait()
            raise OSError

    with ThreadPoolExecutor(16) as pool:
        failures = [pool.submit(fail) for _ in range(16)]
        inside.wait()
    assert [each.result() for each in failures] == [None] * 16
    assert refusal(db).retry_after == 3
    clock.advance(3)
    assert (db.get(), db.log) == ("db2", ["start db1", "start db2"])
    late.__exit__(OSError, OSError(), None)
    assert (db.get(), db.log[2:]) == ("db2", ["stop db1"])


def test_callers_share_the_first_start_and_are_refused_during_a_rebuild(breakers, clock):
    start = Blocked()
    db = breakers.supervise("db", start=start, on=ON, jitter=0)

    def get():
        with db.use() as instance:
            return instance

    with ThreadPoolExecutor(8) as pool:
        results = [pool.submit(get) for _ in range(8)]
        eventually(lambda: start.entered)
        start.gate.set()
        assert ([each.result() for each in results], len(start.entered)) == (["late"] * 8, 1)

        with pytest.raises(OSError), db.use():
            raise OSError
        clock.advance(3)
        start.gate.clear()
        hung = pool.submit(get)
        eventually(lambda: len(start.entered) == 2)
        pytest.raises(ComponentUnavailableError, get)
        clock.advance(30)  # The start is given up for hung.
        second = pool.submit(get)
        eventually(lambda: len(start.entered) == 3)
        start.gate.set()
        assert hung.result() == second.result() == "late"


def test_a_stop_that_raises_is_logged_and_hides_nothing(breakers, caplog):
    db = breakers.supervise("db", start=dict, stop=lambda _: 1 / 0, on=ON)
    with pytest.raises(ConnectionError), db.use():
        raise ConnectionError
    assert "The stop of component 'db' raised ZeroDivisionError" in caplog.text


def test_park_answers_its_rejection(db, breakers, clock):
    saved = []

    @breakers.protect("orders", fallback=park(max_attempts=1))
    def save(order):
        with db.use() as connection:
            saved.append((connection, order))

    db.fail(OSError())
    assert all(isinstance(save(order), Parked) for order in range(30))
    result = breakers.control.replay()
    assert (result.dead, result.left, "'db' refuses" in result.refused["orders"]) == (0, 30, True)
    clock.advance(3)
    breakers.control.replay()
    assert sorted(saved) == [("db2", order) for order in range(30)]


@pytest.fixture
def tree(breakers):
    log = []
    root = Resource(
        breakers, "root", log, on={Exception: RESTART, KeyError: RESUME, Down: ESCALATE}, jitter=0
    )
    on = {OSError: RESTART, (LookupError, Down): ESCALATE}
    left, right = (Resource(breakers, n, log, on=on, parent=root.component) for n in "lr")
    assert (left.get(), right.get(), log) == ("l1", "r1", ["start root1", "start l1", "start r1"])
    log.clear()
    return root, left, right


def test_a_childs_failure_leaves_its_parent_alone_even_inside_its_block(tree):
    root, left, right = tree
    with pytest.raises(OSError), root.use(), left.use():
        raise OSError
    with pytest.raises(ComponentUnavailableError), root.use():
        left.get()
    assert (root.get(), right.get(), root.log) == ("root1", "r1", ["stop l1"])


def test_an_escalation_is_decided_by_the_parent_which_rebuilds_its_children(tree, clock):
    root, left, right = tree
    left.fail(KeyError())
    assert root.log == []
    with right.use():
        left.fail(IndexError())
        assert (root.log, refusal(left).name) == (["stop l1"], "root")
    assert root.log == ["stop l1", "stop r1", "stop root1"]
    clock.advance(3)
    assert (right.get(), root.log[3:]) == ("r2", ["start root2", "start r2"])


def test_an_escalation_past_the_root_stops_the_tree(tree):
    root, left, right = tree
    left.fail(Down())
    assert refusal(right).reason == refusal(root).reason == "it stopped after a failure"


def test_a_child_that_was_built_on_a_parent_that_has_gone_is_not_handed_out(breakers):
    root, stopped = Resource(breakers, "root", on=ON), []

    def start(parent):
        if parent == "root1":
            breakers.control.restart("root")
            root.get()
        return f"on {parent}"

    child = breakers.supervise(
        "child", start=start, stop=stopped.append, on={}, parent=root.component
    )
    with child.use() as instance:
        assert (instance, stopped, root.log[-1]) == ("on root2", ["on root1"], "stop root1")


def test_async_starts_and_stops_are_awaited(breakers):
    log = []

    async def start():
        log.append("start")
        await asyncio.sleep(0)
        return len(log)

    async def stop(instance):
        await asyncio.sleep(0)
        log.append("stop")

    client = breakers.supervise("client", start=start, stop=lambda c: stop(c), on=ON, max_wait=10)

    async def get():
        async with client.use() as instance:
            return instance

    async def main():
        builder = asyncio.create_task(get())
        await asyncio.sleep(0)
        builder.cancel()
        assert await asyncio.gather(*(get() for _ in range(5))) == [2] * 5
        with pytest.raises(OSError), client.use():  # A blocking block cannot await the stop.
            raise OSError
        assert await get() == 4

    with pytest.raises(ConfigError, match="use `async with`"), client.use():
        pass
    asyncio.run(main())
    assert log == ["start", "start", "stop", "start"]
    asyncio.run(asyncio.to_thread(breakers.control.stop, "client"))
    pytest.raises(ComponentUnavailableError, asyncio.run, get())


def test_a_forked_child_builds_its_own_and_leaves_the_parents_alone():
    source = """
        import os, sys
        from cb_core import Registry
        db = Registry().supervise(
            "db", start=os.getpid, stop=lambda pid: print(pid == os.getpid()), on={}
        )
        with db.use():
            pass
        if os.fork():
            os.wait()
        with db.use() as pid:
            print(pid == os.getpid())
    """
    assert script(source).stdout.split() == ["True"] * 4


def test_a_wrong_declaration_names_its_cause(breakers, db):
    for options, message in [
        ({"on": [OSError]}, "expected a dict such as"),
        ({"on": {OSError: "reboot"}}, "expected resume, restart, stop or escalate"),
        ({"start": "connect"}, "Invalid start"),
        ({"start": lambda url: url}, "takes no argument"),
        ({"stop": lambda: None}, "a function of the resource"),
        ({"parent": "db"}, "expected what supervise returned"),
        ({"max_restart": 3}, "did you mean max_restarts"),
        ({"jitter": 10}, "write 10% or 0.1"),
        ({}, "'db' is declared at .*mail.py.* and at .*test_components.py"),
    ]:
        with pytest.raises(ConfigError, match=message):
            breakers.supervise(" DB ", **{"start": dict, "on": {}, **options})
