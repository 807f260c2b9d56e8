"""A quota on each real store, with threads and with a process for each job."""

from concurrent.futures import ThreadPoolExecutor

from tests.quotas.test_rate_limit import limited, passed
from tests.support.projects import script

JOBS = """
import os, sys
from cb_core import RateLimitedError, Registry

call = Registry(sys.argv[1]).protect("api", rate_limit="10/h")(lambda: os.write(1, b"x"))
for _ in range(6):
    for _ in range(4):
        if not os.fork():
            try:
                call()
            finally:
                os._exit(0)
    for _ in range(4):
        os.wait()
"""


def test_workers_and_their_threads_get_no_more_than_the_limit(make_registry, connect):
    workers = [make_registry(connect(), clock=None) for _ in range(3)]
    calls = [limited(each, "200/h") for each in workers]
    with ThreadPoolExecutor(6) as threads:
        count = sum(threads.map(passed, calls * 2, [60] * 6))
    for each in workers:
        each.close()
    assert 100 < count <= 200
    assert count + passed(limited(make_registry(connect(), clock=None), "200/h"), 200) == 200


def test_a_process_for_each_job_gets_no_fresh_burst(tmp_path):
    assert script(JOBS, f"sqlite:///{tmp_path}/breakers.db").stdout == "x" * 10
