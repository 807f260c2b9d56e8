"""Holds one worker's components, and publishes their state for operators."""

import os
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from cb_core.features.components.checkout import Checkout, finish
from cb_core.features.components.lifecycle import RESTARTING, STOPPED, Lifecycle
from cb_core.features.components.plan import Plan
from cb_core.fleet import codec
from cb_core.fleet.view import View
from cb_core.stores.base import COMPONENTS, Page, Store, StoreBusyError
from cb_core.util import event_loops
from cb_core.util.clock import Clock

HEARTBEAT_SECONDS = 30.0
_BROKEN_HEARTBEAT_SECONDS = 5.0  # Operators are watching then, and may be restarting workers.
LIVE_HEARTBEATS = 2.5  # A worker that has been silent for this many has ended, or is idle.
STOP_SECONDS = 3.0  # How long `close` waits for async stops, outside a loop.
KEEP_SECONDS = 600.0  # A component that no worker has published for this long is not listed.


class Supervisor:
    def __init__(
        self,
        store: Store,
        view: View,
        clock: Clock,
        worker: Callable[[], str],
        service: str,
        error_text: bool,
    ) -> None:
        self._error_text = error_text
        self._store = store
        self._view = view
        self._clock = clock
        self._worker = worker
        self._service = service
        # By process id. A child keeps its parent's, since collecting one might close its socket.
        self._lifecycles: dict[int, dict[Plan, Lifecycle]] = {}
        self._published: object = None
        self._published_at = -inf
        self._is_closed = False

    @property
    def lifecycles(self) -> dict[Plan, Lifecycle]:
        return self._lifecycles.setdefault(os.getpid(), {})

    def lifecycle(self, plan: Plan) -> Lifecycle:
        with self._view.locked():
            known, self._is_closed = self.lifecycles, False
            if plan not in known:
                parent = self.lifecycle(plan.parent) if plan.parent else None
                known[plan] = Lifecycle(plan, parent, self._view, self._error_text)
            return known[plan]

    def close(self) -> None:
        """Stop every instance, now or when its last user leaves. A later use builds a new one."""
        with self._view.locked():
            self._is_closed = True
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
        content = (self._worker(), self._view.resets, summaries, self._is_closed)
        is_broken = any(each["state"] in (RESTARTING, STOPPED) for each in summaries.values())
        heartbeat = _BROKEN_HEARTBEAT_SECONDS if is_broken else HEARTBEAT_SECONDS
        is_due = content != self._published or now - self._published_at >= heartbeat
        if not (summaries and is_due):
            return
        shifted = {
            name: {**summary, **{key: summary[key] + offset for key in ("since", "retry_at")}}
            for name, summary in summaries.items()
        }
        at = now + offset
        fields = {"at": at, "service": self._service, "components": shifted}
        fields["live_until"] = 0 if self._is_closed else at + LIVE_HEARTBEATS * heartbeat
        data = codec.dump(fields)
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
