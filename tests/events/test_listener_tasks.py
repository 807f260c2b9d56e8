"""A task or thread that a listener starts inherits its context, and outlives the delivery."""

import asyncio
import threading
from contextlib import suppress
from contextvars import copy_context

from cb_core import CallFailed, CallRejected, RejectedError, StateChanged
from cb_core.events import tell_receiver
from tests.support.calls import fail, rejection


async def until_the_tasks_end():
    for _ in range(100):
        await asyncio.sleep(0)
    assert len(asyncio.all_tasks()) == 1


def failed(events):
    return [event.name for event in events if isinstance(event, CallFailed)]


def test_the_events_of_a_task_that_a_listener_starts_are_delivered(breakers):
    heard, tasks = [], []

    async def work():
        fail(breakers.get("a"), 2)
        fail(breakers.get("b"))

    @breakers.subscribe
    def listener(event):
        heard.append(event)
        if not tasks:
            tasks.append(asyncio.create_task(work()))

    async def main():
        fail(breakers.get("a"))
        await tasks[0]

    asyncio.run(main())
    assert failed(heard) == ["a", "a", "a", "b"]


def test_so_are_those_of_a_thread_while_the_listener_still_runs(breakers, events):
    @breakers.subscribe
    def listener(event):
        if event.name == "a":
            thread = threading.Thread(target=copy_context().run, args=[fail, breakers.get("b")])
            thread.start()
            thread.join()

    fail(breakers.get("a"))
    assert failed(events) == ["a", "b"]


def test_reporting_each_refusal_through_a_refused_task_ends(breakers, events, caplog):
    alerts, reports = breakers.get("alerts"), []
    breakers.control.force_open("alerts")
    events.clear()

    async def report(event):
        reports.append(event)
        with suppress(RejectedError):
            await alerts.call_async(asyncio.sleep, 0)

    breakers.subscribe(lambda event: tell_receiver(report, None, event=event))

    async def main():
        for _ in range(2):
            rejection(alerts)
            await until_the_tasks_end()

    asyncio.run(main())
    assert len(reports) == 2 * 2
    assert [type(event) for event in events] == [CallRejected] * 2 * 3  # Others miss nothing.
    assert caplog.text.count("would never end") == 1


def test_a_line_of_tasks_that_transitions_start_is_never_cut(breakers):
    heard, tasks = [], []

    async def work(number):
        fail(breakers.get(str(number), failure_threshold=1))

    @breakers.subscribe
    def listener(event):
        heard.append(event)
        if isinstance(event, StateChanged) and len(tasks) < 5:
            tasks.append(asyncio.create_task(work(len(tasks) + 1)))

    async def main():
        await work(0)
        await until_the_tasks_end()

    asyncio.run(main())
    assert failed(heard) == list("012345")
