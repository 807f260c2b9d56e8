"""What a job queue that runs on Redis needs, besides a breaker on its commands.

A queue's worker has taken a job off the server before it notes that, so refusing the note would
lose the job, and refusing its acknowledgement would run it twice. Only senders are refused.

Celery sleeps and retries after Redis's connection error, for seconds. So while it sends a task, a
refusal is the error that it would raise in the end.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from traceback import walk_stack
from types import ModuleType
from typing import Any

from cb_core.calls.options import Errors
from cb_core.circuit.libraries import mark_as_refused
from cb_core.errors import RejectedError
from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Driver
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook

_DRIVERS = ("cb_core.", "redis.", "valkey.", "wrapt.")
_CELERY = ("celery.", "kombu.")
_QUEUES = (*_CELERY, "dramatiq.", "huey.", "rq.")
_WORKERS = (
    *("celery.app.trace", "celery.beat", "celery.worker."),
    *("dramatiq.worker", "huey.consumer", "rq.scheduler", "rq.worker"),
)
Callers = Sequence[tuple[str, str]]  # Each one's module and function, the innermost first.


def callers() -> Callers:
    frames = walk_stack(sys._getframe())
    return [(str(each.f_globals.get("__name__")), each.f_code.co_name) for each, _ in frames]


def _sender(stack: Callers) -> str:
    """Return the module that gave the driver its command."""
    return next((module for module, _ in stack if not module.startswith(_DRIVERS)), "")


def is_bookkeeping(stack: Callers) -> bool:
    """Tell whether a queue's own code sent the command, in one of its workers."""
    return _sender(stack).startswith(_QUEUES) and any(m.startswith(_WORKERS) for m, _ in stack)


@dataclass(slots=True)
class _Sending:
    commands: int = 0  # That Celery has begun for this task, including one that is refused.


_sending: ContextVar[_Sending | None] = ContextVar("breakerboard_sending_task", default=None)


def driver_for_sending(driver: Driver) -> Driver:
    """Return the driver for a command that is about to be sent."""
    sending = _sending.get()
    # A receiver of Celery's signals may use Redis too.
    if sending is None or not _sender(callers()).startswith(_CELERY):
        return driver
    sending.commands += 1
    return driver._replace(errors=_errors(), connection_error=_kombus_error())


def _kombus_error() -> type[Exception]:
    from kombu.exceptions import OperationalError

    kind: type[Exception] = OperationalError
    return kind


@cache
def _errors() -> Errors:
    return error_types(globals(), "Broker", _kombus_error(), _kombus_error())


def __getattr__(name: str) -> Any:
    """Make an error's class for a process that has been sent one in a pickle."""
    if name.startswith("Broker"):
        _errors()
    if name in globals():
        return globals()[name]
    raise AttributeError(name)


def _send_task(send: Function, app: object, args: Any, kwargs: Any) -> Any:
    token = _sending.set(sending := _Sending())
    try:
        return send(*args, **kwargs)
    except RejectedError as rejection:
        if sending.commands <= 1:
            raise
        name = rejection.name
    finally:
        _sending.reset(token)
    # Not a rejection, and not chained to one: that would say that nothing was sent.
    message = f"The task may have been sent, before breaker {name!r} refused a command."
    raise mark_as_refused(_kombus_error()(message))


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(library.Celery, "send_task", _send_task)]
