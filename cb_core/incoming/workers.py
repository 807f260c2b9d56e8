"""Give each thread that serves WSGI requests a seat on its site's scoreboard."""

import os
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cb_core.guards import worker_share
from cb_core.guards.worker_share import serving
from cb_core.util.logs import Warnings
from cb_core.util.process import PerProcess, private_path
from cb_core.util.text import type_and_text
from cb_core.worker.wiring import shut_fast_paths

if TYPE_CHECKING:
    from cb_core.guards.scoreboard import Scoreboard, Site

# The development servers of Django and Flask start a thread for each request, so none is scarce.
_UNLIMITED = ("WSGIServer/", "Werkzeug/")

_warnings = Warnings()


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.board: Scoreboard | None = None
        self.has_workers = True


_process = PerProcess(_Process)


def begin_request(environ: Mapping[str, Any]) -> None:
    process, seat = _process.get(), serving.seat
    if seat and seat.board is process.board and seat.board.is_intact():
        serving.begin(seat)
    elif process.has_workers and not str(environ.get("SERVER_SOFTWARE")).startswith(_UNLIMITED):
        with process.lock:
            _take_seat(process, environ)


def end_request() -> None:
    if seat := serving.seat:
        seat.clear()


def _take_seat(process: _Process, environ: Mapping[str, Any]) -> None:
    if os.name != "posix" or _has_greenlets():
        process.has_workers = False
        return
    from cb_core.guards.scoreboard import Scoreboard, Seat

    if not (process.board and process.board.is_intact()):
        site = _site(environ)
        try:
            is_shared = environ.get("wsgi.multiprocess") and "SERVER_SOFTWARE" in environ
            process.board = Scoreboard(site, _path(site) if is_shared or _uwsgi() else None)
        except OSError as error:
            _warnings.once(
                "file",
                f"Cannot share a scoreboard with the other processes ({type_and_text(error)}), so "
                "worker_share covers only this one's threads. Set TMPDIR to a local folder that "
                "this user can write to.",
            )
            process.board = Scoreboard(site, None)
    row = process.board.take_row()
    serving.begin(None if row is None else Seat(process.board, row))
    if not worker_share.any_seat:
        worker_share.any_seat = True
        shut_fast_paths()


def _has_greenlets() -> bool:
    """A greenlet that waits holds no worker."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    is_gevent = gevent and gevent.is_module_patched("socket")
    return bool(is_gevent or (eventlet and eventlet.is_monkey_patched("socket")))


def _uwsgi() -> Any:
    return module if hasattr(module := sys.modules.get("uwsgi"), "numproc") else None


def _site(environ: Mapping[str, Any]) -> "Site":
    """Ask the server for its size. Idle workers may never have been seen."""
    from cb_core.guards.scoreboard import Site

    if uwsgi := _uwsgi():
        return Site(uwsgi.numproc, getattr(uwsgi, "cores", 1))
    if "gunicorn.socket" in environ:
        # It gives its settings to the hooks in its own config file, but not to an app.
        for frame, _ in traceback.walk_stack(None):
            is_workers = frame.f_globals.get("__name__", "").startswith("gunicorn.workers.")
            if is_workers and (settings := getattr(frame.f_locals.get("self"), "cfg", None)):
                return Site(settings.workers, settings.threads)
    return Site(0, 1)


def _path(site: "Site") -> Path:
    """A site's processes were started by one command, in one folder."""
    return private_path(f"scoreboard 1\n{site}\n{Path.cwd()}\n{sys.argv}")
