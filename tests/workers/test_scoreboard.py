"""The scoreboard between real processes, and with bad files."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from cb_core.circuit.machine import Refusal
from cb_core.guards.scoreboard import Scoreboard, Seat, Site
from cb_core.guards.worker_share import Claim, serving
from cb_core.incoming import workers
from cb_core.util.process import PerProcess
from tests.support.calls import eventually
from tests.support.projects import ROOT, environment

SITE = Site(2, 1)
STUCK_WORKER = """
import sys, time, pathlib
from cb_core.guards.scoreboard import Scoreboard, Seat, Site
from cb_core.guards.worker_share import Claim

board = Scoreboard(Site(2, 1), pathlib.Path(sys.argv[1]))
seat = Seat(board, board.take_row())
claim = Claim.make(seat, "a")
seat.times[seat.first] = claim.start() - 5
print(flush=True)
time.sleep(600)
"""


@contextmanager
def stuck_worker(path):
    command = [sys.executable, "-c", STUCK_WORKER, path]
    with subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def take_seat(path):
    board = Scoreboard(SITE, path)
    return Seat(board, board.take_row())


def answer(seat):
    claim = Claim.make(seat, "a")
    return None if claim.start_if_calm(0.5) else claim.decide(0.5, may_be_cut=False)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stuck_call_counts_until_its_worker_is_killed_or_frozen(tmp_path, fate):
    with stuck_worker(tmp_path / "board") as other:
        seat = take_seat(tmp_path / "board")
        assert isinstance(answer(seat), Refusal)
        other.send_signal(fate)
        eventually(lambda: answer(seat) is None)


def test_a_row_with_a_live_process_id_but_no_lock_is_nobodys(tmp_path):
    seat = take_seat(tmp_path / "board")
    cells = seat.board.cells
    cells.keys[seat.end], cells.pids[1] = seat.board.history_of("a").key, os.getppid()
    cells.times[seat.end] = time.monotonic() - 5
    assert answer(seat) is None


@pytest.mark.parametrize("content", [b"", b"text", b"\xff" * 10**6, bytes(range(256)) * 4000])
def test_a_foreign_file_refuses_nothing(tmp_path, content):
    (tmp_path / "board").write_bytes(content)
    seat = take_seat(tmp_path / "board")
    assert answer(seat) is None
    assert seat.board.history_of("a").usual == 0


def test_endless_names_leave_a_busy_breakers_history_alone():
    seat = take_seat(None)
    seat.board.history_of("a").usual = 0.25
    for number in range(5000):
        seat.board.history_of(f"host{number}")
        answer(seat)
    assert seat.board.history_of("a").usual == 0.25


@pytest.fixture
def begin_request(own_tmp, monkeypatch):
    monkeypatch.setattr(workers, "_process", PerProcess(workers._Process))
    environ = {"wsgi.multiprocess": True, "SERVER_SOFTWARE": "a server"}
    return lambda **more: workers.begin_request(environ | more)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 0)])
def test_a_file_that_is_deleted_or_cut_short_is_made_again(begin_request, own_tmp, damage):
    begin_request()
    (path,) = own_tmp.glob("breakerboard-*/*")
    size = path.stat().st_size
    damage(path)
    begin_request()
    assert (answer(serving.seat), path.stat().st_size) == (None, size)


def test_on_a_full_disk_each_process_has_its_own(begin_request, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    begin_request()
    assert answer(serving.seat) is None
    assert "Cannot share a scoreboard" in caplog.text


def test_a_development_server_has_no_scarce_workers(begin_request):
    begin_request(SERVER_SOFTWARE="Werkzeug/3.1")
    assert serving.seat is None
