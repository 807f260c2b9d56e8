"""One worker's components: their runs, and the page that tells operators of them."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from cb_core.fleet.view import View
from cb_core.stores import json_fields
from cb_core.stores.base import COMPONENTS, Page, Store, StoreBusyError
from cb_core.supervision.checkout import Visit, finish
from cb_core.supervision.plan import Plan
from cb_core.supervision.run import Run
from cb_core.util import event_loops
from cb_core.util.clock import Clock

HEARTBEAT_SECONDS = 30.0
STOP_SECONDS = 3.0  # How long `close` waits for async stops, outside a loop.
KEEP_SECONDS = 600.0  # A worker that has said nothing for this long is no longer listed.


class Supervisor:
    def __init__(
        self, store: Store, view: View, clock: Clock, worker: Callable[[], str], service: str
    ) -> None:
        self._store = store
        self._view = view
        self._clock = clock
        self._worker = worker
        self._service = service
        # By process id. A child keeps its parent's, since collecting one might close its socket.
        self._runs: dict[int, dict[Plan, Run]] = {}
        self._told: object = None
        self._told_at = -inf

    @property
    def runs(self) -> dict[Plan, Run]:
        return self._runs.setdefault(os.getpid(), {})

    def run(self, plan: Plan) -> Run:
        with self._view.locked():
            runs = self.runs
            if plan not in runs:
                parent = self.run(plan.parent) if plan.parent else None
                runs[plan] = Run(
                    plan, parent, self._clock.monotonic, self._view.orders, self._view.locked
                )
            return runs[plan]

    def close(self) -> None:
        """Stop every instance, now or when its last user leaves. A later use builds a new one."""
        with self._view.locked():
            roots = [run for run in self.runs.values() if not run.parent]
            for run in roots:
                run.retire()
        for run in roots:
            finish(Visit(self._clock, can_await=False).stop_the_retired(run))
            if left := list(run.to_stop):
                stops = Visit(self._clock, can_await=True).stop_the_retired(run)
                if event_loops.running():
                    event_loops.in_background(stops)
                else:
                    event_loops.run_briefly(stops, STOP_SECONDS, left[0].loop)

    def publish(self) -> None:
        with self._view.locked():
            accounts = {plan.name: _account(run) for plan, run in self.runs.items()}
        now, offset = self._clock.monotonic(), self._view.offset
        told = (self._worker(), self._view.resets, accounts)
        if not accounts or (told == self._told and now - self._told_at < HEARTBEAT_SECONDS):
            return
        shifted = {
            name: {**account, **{key: account[key] + offset for key in ("since", "retry_at")}}
            for name, account in accounts.items()
        }
        page = {"at": now + offset, "service": self._service, "components": shifted}
        try:
            self._store.write_pages(
                [Page(COMPONENTS, told[0], json_fields.dump(page), now + offset + KEEP_SECONDS)]
            )
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. The next heartbeat tries again.
            pass
        self._told, self._told_at = told, now


def _account(run: Run) -> Mapping[str, Any]:
    """Its times are the process's own."""
    return {
        "state": run.state,
        "since": run.since,
        "retry_at": max(run.retry_at, run.since),
        "restarts": max(0, run.starts - 1),
        "reason": run.gave_up,
        "last_error": run.last_error,
        "parent": run.parent.plan.name if run.parent else "",
        "order": run.order.edition,
    }
