"""Parked calls and components, with real processes and servers that are killed."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pymysql
import pytest

from benchmarks.stores import running
from cb_core import RESTART, RESUME, ComponentUnavailableError
from tests.support import servers
from tests.support.calls import eventually
from tests.support.projects import ROOT, environment, python

pytestmark = pytest.mark.slow


class Flapping(BaseHTTPRequestHandler):
    def do_GET(self):
        _, key, pid = self.path.split("/")
        # A failed call waits 1, 2, 4, 8 ... s. With a period of 2 s, each try would meet an outage.
        is_up = self.server.has_recovered or time.monotonic() % 1.7 > 0.5
        self.server.attempts[key].append((is_up, int(pid)))
        with suppress(ConnectionError):  # The caller was killed.
            self.send_response(200 if is_up else 500)
            self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def running_without_disk_waits(kind):
    """The test makes 15,000 commits. It kills no store, so they need not wait for the disk."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            if kind.endswith("sqlite") and os.access("/dev/shm", os.W_OK):
                patch.setattr(tempfile, "tempdir", "/dev/shm")
            store = stack.enter_context(running(kind))
        if kind.endswith("mariadb"):
            with pymysql.connect(host="127.0.0.1", port=store.server.port, user="root") as server:
                server.query("SET GLOBAL innodb_flush_log_at_trx_commit = 2")
        yield store


@pytest.mark.parametrize(
    "kind",
    ["sqlite", "django-sqlite", "postgresql", "mariadb", "url-pgbouncer", "url-mariadb", "redis"],
)
def test_no_receipt_is_lost_while_replayers_are_killed_and_the_upstream_flaps(kind, tmp_path):
    with ExitStack() as stack:
        store = stack.enter_context(running_without_disk_waits(kind))
        upstream = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Flapping))
        upstream.attempts = attempts = defaultdict(list)
        upstream.has_recovered = False
        upstream.handle_error = lambda *_: None  # A killed caller's half of a request.
        threading.Thread(target=upstream.serve_forever).start()
        stack.callback(upstream.shutdown)
        log = stack.enter_context((tmp_path / "log").open("a"))

        def start(*role, output=log):
            where = [json.dumps(store.address), f"http://127.0.0.1:{upstream.server_port}"]
            command = [sys.executable, "-m", "tests.e2e.courier", *where, *role]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment(), stdout=output, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        files = [tmp_path / f"receipts{number}" for number in range(4)]
        parkers = [start("park", "1250", output=stack.enter_context(f.open("w"))) for f in files]
        replayers, killed, chance = [start("replay"), start("replay")], set(), random.Random(1)

        def has_arrived(key):
            return any(is_up for is_up, _ in attempts.get(key, ()))

        def kill_one_at_work():
            victim = chance.randrange(2)
            pid = replayers[victim].pid
            if any(by == pid for tries in list(attempts.values()) for _, by in tries):
                killed.add(pid)
                replayers[victim].kill()
                replayers[victim] = start("replay")

        def is_done():
            time.sleep(chance.uniform(0.1, 0.4))
            have_ended = None not in [parker.poll() for parker in parkers]
            arrived = [has_arrived(key) for file in files for key in file.read_text().split()]
            # Kills go by progress, or a slow machine would spend its time starting replayers. They
            # end early, so that the last lease runs out while other calls are being delivered.
            if len(killed) < min(sum(arrived) // 300, 12):
                kill_one_at_work()
            upstream.has_recovered = sum(arrived) > 4900  # Or the last call may back off for long.
            return have_ended and all(arrived)

        eventually(is_done, 600)
        last_crash = (tmp_path / "log").read_text().rpartition("Traceback")[2][:3000]
        assert [parker.returncode for parker in parkers] == [0] * 4, last_crash

    receipts = {key for file in files for key in file.read_text().split()}
    assert (len(receipts), len(killed) >= 2) == (5000, True)
    assert any(not is_up for key in receipts for is_up, _ in attempts[key])
    # A call is made again after a success only if that was a killed replayer's last.
    repeated = Counter(pid for tries in attempts.values() for is_up, pid in tries[:-1] if is_up)
    assert repeated <= Counter(killed)


@pytest.mark.parametrize("kind", ["postgresql", "url-postgresql"])
def test_a_watcher_outlives_its_store_and_ends_cleanly_on_sigterm(kind, tmp_path):
    with running(kind) as store, (tmp_path / "log").open("w") as log:
        command = [
            sys.executable,
            "-m",
            "tests.e2e.courier",
            json.dumps(store.address),
            "",
            "replay",
        ]
        watcher = subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=log, stderr=log)
        try:
            eventually(lambda: "0 left" in (tmp_path / "log").read_text())
            store.server.kill()
            eventually(lambda: "Trying again" in (tmp_path / "log").read_text())
            store.server.start()
            eventually(lambda: (tmp_path / "log").read_text().count("0 left") == 2)
        finally:
            watcher.terminate()
        assert watcher.wait(60) == 0


def test_a_connection_used_by_16_threads_survives_the_servers_restart(make_registry):
    built, closed, served, errors = [], [], defaultdict(set), []
    with servers.postgresql() as server, ThreadPoolExecutor(16) as pool:

        def connect():
            url = f"host=127.0.0.1 port={server.port} user=test dbname=postgres"
            built.append(psycopg.connect(url, autocommit=True))
            return built[-1]

        breakers, end = make_registry(clock=None), threading.Event()
        db = breakers.supervise(
            "db",
            start=connect,
            stop=lambda connection: closed.append(connection) or connection.close(),
            on={psycopg.OperationalError: RESTART, psycopg.Error: RESUME},
            reset_timeout=0.1,
            max_reset_timeout=0.5,
            max_wait=0.2,
        )

        def work(number):
            while not end.wait(0.005):
                try:
                    with db.use() as connection:
                        assert connection not in closed
                        connection.execute("SELECT 1")
                        served[built.index(connection)].add(number)
                except (psycopg.Error, ComponentUnavailableError) as error:
                    errors.append(type(error))

        threads = [pool.submit(work, number) for number in range(16)]
        try:
            eventually(lambda: len(served[0]) == 16)
            server.kill()
            eventually(lambda: ComponentUnavailableError in errors)
            server.start()
            eventually(lambda: len(served[1]) == 16)
        finally:
            end.set()
        assert [thread.result() for thread in threads] == [None] * 16
        assert (len(built), closed) == (2, built[:1])
        breakers.close()


def test_the_example_pipeline_resumes_restarts_and_escalates():
    lines = python("-m", "example_project.pipeline").stdout.splitlines()
    assert [line.split(":")[0] for line in lines if ":" in line] == [
        *("start", "start", "start", "start", "resume", "restart", "start", "escalate"),
        *("start", "start", "start", "stored"),
    ]
    assert lines.count("start: ledger") == 1
    assert lines[-1] == "stored: 4 rows from 4 files; 1 set aside"
