"""A job that pays once, and workers that run each job in a child that ends by `os._exit`."""

import asyncio
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

from cb_core import Registry, RejectedError

breakers = Registry(os.environ["JOBS_STORE"], max_store_wait=10)
payments = breakers.get("payments", reset_timeout=2)


def pay(fails):
    time.sleep(0.02)  # A real call takes a moment.
    if fails:
        raise ConnectionError("no route")


async def pay_async(fails):
    pay(fails)


def job(fails, linger):
    """A failed job lives `linger` seconds longer, as one does that reports its error."""
    try:
        if os.environ["JOBS_ARE_ASYNC"]:
            asyncio.run(payments.call_async(pay_async, fails))
        else:
            payments.call(pay, fails)
        outcome = "ran"
    except RejectedError:
        outcome = "refused"
    except ConnectionError:
        outcome = "failed"
        time.sleep(linger)
    with Path(os.environ["JOBS_LOG"]).open("a") as log:
        print(os.getpid(), outcome, file=log)


def serve_fork():
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                job(*json.loads(line))
            finally:
                os._exit(0)
        os.wait()


def serve_multiprocessing():
    payments.call(pay, False)  # So that the children come from a parent whose sync is running.
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=job, args=json.loads(line))
        child.start()
        child.join()


def serve_rq():
    import redis
    import rq

    rq.Worker(["default"], connection=redis.from_url(os.environ["JOBS_BROKER"])).work()


def serve_celery():
    from celery import Celery

    app = Celery(broker=os.environ["JOBS_BROKER"])
    app.task(name="job")(job)
    # Several children, because each rests for a second before it ends.
    options = ["--concurrency=5", "--max-tasks-per-child=1", "--without-mingle", "--without-gossip"]
    app.worker_main(["worker", "--pool=prefork", *options])
