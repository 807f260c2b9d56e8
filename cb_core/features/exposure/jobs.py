"""Make each task and command a run, whose calls the exposure lists under its name."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import count
from types import ModuleType
from typing import Any

from cb_core.calls.runs import Run, current_run
from cb_core.util.process import PerProcess, after_fork
from cb_core.worker.callers import RAISED, TASK, VIEW

_RUN = "breakerboard_run"  # An attribute of a Celery task's request.

_tasks_ended: PerProcess[Iterator[int]] = PerProcess(count)


def begin(kind: str, name: str | None) -> Run | None:
    """A job that a view runs itself is a part of that view, which waits for it."""
    outer = current_run()
    is_in_a_view = outer and outer.kind == VIEW and not outer.has_ended
    return Run(kind, lambda: name) if name and not is_in_a_view else None


def _end(run: Run, *, has_raised: bool) -> None:
    """A queue may give each task a process, which ends without running `atexit`."""
    may_exit = run.kind == TASK and next(_tasks_ended.get()) == 0
    run.end(RAISED if has_raised else None, may_exit=may_exit)


def watch(owner: type, method: str, kind: str, name_of: Callable[..., str | None]) -> None:
    """Make each call of a method a run, if `name_of` gives a name for its object."""
    original = getattr(owner, method)

    @wraps(original)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (run := begin(kind, name_of(self))) is None:
            return original(self, *args, **kwargs)
        try:
            result = original(self, *args, **kwargs)
        except KeyboardInterrupt:
            run.abandon()
            raise
        except BaseException as error:
            has_succeeded = isinstance(error, SystemExit) and not error.code
            _end(run, has_raised=not has_succeeded)
            raise
        _end(run, has_raised=False)
        return result

    setattr(owner, method, watched)


def watch_tasks() -> None:
    """Watch the queues that the process has imported so far. This imports none."""
    for module, watch_queue in _QUEUES.items():
        if module in sys.modules:
            watch_queue(sys.modules[module])


after_fork(watch_tasks)  # A script may import its queue's worker after the app.


@cache  # Once.
def _watch_celery(signals: ModuleType) -> None:
    signals.task_prerun.connect(_before_task)
    signals.task_postrun.connect(_after_task)


def _before_task(task: Any, **extra: object) -> None:
    setattr(task.request, _RUN, begin(TASK, task.name))


def _after_task(task: Any, state: str | None = None, **extra: object) -> None:
    if run := vars(task.request).pop(_RUN, None):
        # An eager task that lets its error out has no state. One that is retried has handled it.
        _end(run, has_raised=state in ("FAILURE", None))


@cache
def _watch_rq(job: ModuleType) -> None:
    watch(job.Job, "perform", TASK, lambda each: each.func_name)


@cache
def _watch_djangos_tasks(tasks: ModuleType) -> None:
    watch(tasks.Task, "call", TASK, lambda each: each.module_path)


_QUEUES = {
    "celery.signals": _watch_celery,
    "rq.job": _watch_rq,
    "django.tasks.base": _watch_djangos_tasks,
}
