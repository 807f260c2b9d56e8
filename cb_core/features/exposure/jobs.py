"""Make each task and command a run, whose calls the exposure lists under its name."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from cb_core.calls.runs import Run, current_run
from cb_core.worker.callers import RAISED, TASK, VIEW

_RUN = "breakerboard_run"  # An attribute of a Celery task's request.


def begin(kind: str, name: str | None) -> Run | None:
    """A job that a view runs itself is a part of that view, which waits for it."""
    outer = current_run()
    is_in_a_view = outer and outer.kind == VIEW and not outer.has_ended
    return Run(kind, lambda: name) if name and not is_in_a_view else None


def watch(
    owner: type, method: str, kind: str, name_of: Callable[..., str | None], *, forks: bool = False
) -> None:
    """Make each call of a method a run, if `name_of` gives a name for its object."""
    original = getattr(owner, method)

    @wraps(original)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (run := begin(kind, name_of(self))) is None:
            return original(self, *args, **kwargs)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            has_succeeded = isinstance(error, SystemExit) and not error.code
            run.end(None if has_succeeded else RAISED, may_exit=forks)
            raise
        run.end(may_exit=forks)
        return result

    setattr(owner, method, watched)


def watch_tasks() -> None:
    """Watch the queues that the process has imported so far. This imports none."""
    for module, watch_queue in _QUEUES.items():
        if module in sys.modules:
            watch_queue()


@cache  # Once.
def _watch_celery() -> None:
    signals = import_module("celery.signals")
    signals.task_prerun.connect(_before_task)
    signals.task_postrun.connect(_after_task)


def _before_task(task: Any, **extra: object) -> None:
    setattr(task.request, _RUN, begin(TASK, task.name))


def _after_task(task: Any, state: str | None = None, **extra: object) -> None:
    if run := vars(task.request).pop(_RUN, None):
        # An eager task that lets its error out has no state. One that is retried has handled it.
        run.end(RAISED if state in ("FAILURE", None) else None)


@cache
def _watch_rq() -> None:
    watch(sys.modules["rq.job"].Job, "perform", TASK, lambda job: job.func_name, forks=True)


@cache
def _watch_djangos_tasks() -> None:
    task = sys.modules["django.tasks.base"].Task
    watch(task, "call", TASK, lambda each: each.module_path)


_QUEUES = {"celery": _watch_celery, "rq.job": _watch_rq, "django.tasks.base": _watch_djangos_tasks}
