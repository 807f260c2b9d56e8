"""`max_queue_time`: refuse a request that has waited so long that its visitor has probably left.

The queue is listed as a breaker, whose latency is the wait. So it has a status, a history, metrics
and switches as any other does.
"""

import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cb_core.calls.admission import BreakerRef, CallSite, refuse
from cb_core.calls.options import CallOptions
from cb_core.circuit.machine import Refusal
from cb_core.fleet.settings import Mode
from cb_core.util.event_loops import BLOCKING, Waits, finish
from cb_core.util.text import REQUEST_QUEUE
from cb_core.util.values import show_duration
from cb_core.worker.ambient import NORMAL, Priority
from cb_core.worker.wiring import Worker

_TIMES_THE_LIMIT = {Priority.LOW: 0.5, Priority.NORMAL: 1.0, Priority.CRITICAL: 2.0}
_LONGEST = 600.0  # A longer wait comes from a wrong clock or a forged header.
_LAST_DATA_RECEIVED = struct.Struct("52xI")  # In Linux's `tcp_info`: milliseconds since then.
_OPTIONS = CallOptions(is_evidence=False, is_route=True)


def waited(header: str | None, connection: Any = None) -> float | None:
    """Return the seconds since the request came, by `X-Request-Start` or else by its socket."""
    with suppress(ValueError):
        stamp = float((header or "")[:40].strip().removeprefix("t="))
        for per_second in (1, 1e3, 1e6, 1e9):  # Proxies differ, and only one unit can fit.
            if abs(seconds := time.time() - stamp / per_second) < _LONGEST:
                return max(seconds, 0.0)
    if connection is not None and hasattr(socket, "TCP_INFO"):
        with suppress(OSError, struct.error):  # It is a Unix socket.
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
            return float(_LAST_DATA_RECEIVED.unpack(info)[0] / 1000)
    return None


def waited_in_wsgi(environ: Mapping[str, Any]) -> float | None:
    return waited(environ.get("HTTP_X_REQUEST_START"), environ.get("gunicorn.socket"))


def check(worker: Worker, seconds: float | None, route: CallSite | None) -> None:
    """Count a request's wait, and raise `LoadShedError` if it is too long for its priority."""
    finish(check_with(BLOCKING, worker, seconds, route))


async def check_with(
    waits: Waits, worker: Worker, seconds: float | None, route: CallSite | None
) -> None:
    limit, state = worker.config.max_queue_time, worker.states[REQUEST_QUEUE]
    if seconds is None or limit is None:
        state.note_blind_spot(
            "Some requests do not say how long they have waited, so max_queue_time cannot refuse "
            "them. Have your proxy send the header X-Request-Start."
        )
        return
    permit = await CallSite(BreakerRef.to(worker, state.name), _OPTIONS).pass_circuit(waits)
    level = (route and route.options.priority) or NORMAL
    if seconds > limit * _TIMES_THE_LIMIT[level] and state.mode is not Mode.FORCED_CLOSED:
        reason = f"requests wait too long for a worker (max_queue_time is {show_duration(limit)})"
        state.note_pressure(reason)
        refuse(permit, Refusal(reason, kind="limited"))
    permit.first_item_took = seconds
    permit.success()
