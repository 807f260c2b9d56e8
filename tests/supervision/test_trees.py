"""Components among threads, tasks and forks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cb_core import ESCALATE, RESTART, RESUME, ComponentUnavailableError
from tests.support.calls import Blocked, eventually
from tests.support.mail import Resource
from tests.support.projects import script


@pytest.fixture
def root(breakers):
    return Resource(breakers, "root", on={Exception: RESTART})


@pytest.fixture
def child(breakers, root):
    on = {ValueError: RESUME, KeyError: RESTART, OSError: ESCALATE}
    return Resource(breakers, "child", root.log, on=on, parent=root.component)


def test_a_childs_errors_leave_the_parent_alone_from_any_task_or_thread(root, child):
    async def task():
        async with child.use():
            await asyncio.sleep(0)
            raise ValueError

    async def both():
        async with root.use(), asyncio.TaskGroup() as group:
            group.create_task(task()), group.create_task(task())

    def thread():
        with child.use():
            raise ValueError

    pytest.raises(ExceptionGroup, asyncio.run, both())
    with pytest.raises(ValueError), root.use(), ThreadPoolExecutor() as pool:
        pool.submit(thread).result()
    assert root.get() == "root1"


def test_the_gravest_member_of_a_group_decides(root, child):
    child.fail(ExceptionGroup("", [ValueError(), ExceptionGroup("", [KeyError()])]))
    pytest.raises(ComponentUnavailableError, child.get)
    assert root.get() == "root1"


def test_an_escalation_counts_although_the_child_has_just_been_restarted(root, child):
    with suppress(OSError), child.use():
        child.fail(KeyError())
        raise OSError
    pytest.raises(ComponentUnavailableError, root.get)


def test_nobody_waits_past_the_limit_for_a_child_that_fell_with_its_parent(breakers, root, clock):
    starting = Blocked()
    slow = breakers.supervise("slow", start=lambda: starting(), on={}, parent=root.component)
    root.fail(KeyError())
    pytest.raises(ComponentUnavailableError, slow.use().__enter__)
    clock.advance(4)
    root.fail(KeyError())
    clock.advance(7)
    with ThreadPoolExecutor() as pool:
        pool.submit(slow.use().__enter__)
        eventually(lambda: starting.entered)
        try:
            with pytest.raises(ComponentUnavailableError):
                pool.submit(slow.use().__enter__).result(20)
        finally:
            starting.gate.set()


@pytest.fixture
def session(breakers, root):
    async def close(instance):
        await asyncio.sleep(0)
        root.log.append("stop session")

    return breakers.supervise(
        "session",
        start=lambda: "session",
        stop=close,
        on={KeyError: RESTART},
        parent=root.component,
    )


def test_closing_awaits_an_async_stop_and_then_stops_the_parent(breakers, root, session):
    with session.use():
        pass
    breakers.close()
    assert root.log == ["start root1", "stop session", "stop root1"]


def test_a_cancelled_caller_does_not_leave_a_stop_half_done(root, session):
    async def user():
        async with session.use():
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            raise KeyError

    async def main():
        await asyncio.wait([asyncio.create_task(user())])
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(main())
    assert root.log == ["start root1", "stop session"]


def test_a_child_process_does_not_stop_the_instance_that_it_was_forked_under():
    source = """
        import os
        from cb_core import RESTART, Registry
        db = Registry().supervise("db", start=lambda: "db", stop=print, on={KeyError: RESTART})
        try:
            with db.use():
                if not (child := os.fork()):
                    raise KeyError
                os.waitpid(child, 0)
        except KeyError:
            pass
    """
    assert script(source).stdout == "db\n"
