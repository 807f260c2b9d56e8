"""Holds one worker's components, and publishes their state for operators."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from cb_core.fleet.view import View
from cb_core.stores import json_fields
from cb_core.stores.base import COMPONENTS, Page, Store, StoreBusyError
from cb_core.supervision.checkout import Checkout, finish
from cb_core.supervision.lifecycle import Lifecycle
from cb_core.supervision.plan import Plan
from cb_core.util import event_loops
from cb_core.util.clock import Clock

HEARTBEAT_SECONDS = 30.0
STOP_SECONDS = 3.0  # How long `close` waits for async stops, outside a loop.
KEEP_SECONDS = 600.0  # A worker that has published nothing for this long is no longer listed.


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
        self._lifecycles: dict[int, dict[Plan, Lifecycle]] = {}
        self._published: object = None
        self._published_at = -inf

    @property
    def lifecycles(self) -> dict[Plan, Lifecycle]:
        return self._lifecycles.setdefault(os.getpid(), {})

    def lifecycle(self, plan: Plan) -> Lifecycle:
        with self._view.locked():
            known = self.lifecycles
            if plan not in known:
                parent = self.lifecycle(plan.parent) if plan.parent else None
                known[plan] = Lifecycle(plan, parent, self._view)
            return known[plan]

    def close(self) -> None:
        """Stop every instance, now or when its last user leaves. A later use builds a new one."""
        with self._view.locked():
            roots = [lifecycle for lifecycle in self.lifecycles.values() if not lifecycle.parent]
            for lifecycle in roots:
                lifecycle.retire()
        for lifecycle in roots:
            finish(Checkout(self._clock, can_await=False).stop_retired(lifecycle))
            if left := list(lifecycle.to_stop):
                stops = Checkout(self._clock, can_await=True).stop_retired(lifecycle)
                if event_loops.running():
                    event_loops.in_background(stops)
                else:
                    event_loops.run_briefly(stops, STOP_SECONDS, left[0].loop)

    def publish(self) -> None:
        with self._view.locked():
            summaries = {plan.name: _summary(each) for plan, each in self.lifecycles.items()}
        now, offset = self._clock.monotonic(), self._view.offset
        content = (self._worker(), self._view.resets, summaries)
        is_due = content != self._published or now - self._published_at >= HEARTBEAT_SECONDS
        if not (summaries and is_due):
            return
        shifted = {
            name: {**summary, **{key: summary[key] + offset for key in ("since", "retry_at")}}
            for name, summary in summaries.items()
        }
        at = now + offset
        data = json_fields.dump({"at": at, "service": self._service, "components": shifted})
        try:
            self._store.write_pages([Page(COMPONENTS, content[0], data, at + KEEP_SECONDS)])
        except StoreBusyError:
            raise
        except Exception:  # No call depends on it. The next heartbeat tries again.
            pass
        self._published, self._published_at = content, now


def _summary(lifecycle: Lifecycle) -> Mapping[str, Any]:
    """Times are by this process's monotonic clock."""
    return {
        "state": lifecycle.state,
        "since": lifecycle.since,
        "retry_at": max(lifecycle.retry_at, lifecycle.since),
        "restarts": max(0, lifecycle.starts - 1),
        "reason": lifecycle.gave_up,
        "last_error": lifecycle.last_error,
        "parent": lifecycle.parent.plan.name if lifecycle.parent else "",
        "order": lifecycle.order.timestamp,
    }
