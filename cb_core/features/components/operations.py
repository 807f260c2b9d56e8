"""See supervised components in every worker, and restart or stop them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from cb_core.errors import ConfigError
from cb_core.features.components import Supervisor
from cb_core.features.components.lifecycle import (
    IDLE,
    NO_ORDER,
    RESTARTING,
    RUNNING,
    STOPPED,
    Order,
    OrderRecords,
    WorkerPage,
)
from cb_core.features.history.layout import read_page
from cb_core.fleet import codec, records
from cb_core.operator import wording
from cb_core.operator.context import ConflictError, Names, Operator, matching, read_patterns
from cb_core.operator.journal import Audit
from cb_core.stores.base import COMPONENTS, StoreBusyError
from cb_core.util.logs import log
from cb_core.util.text import clean_name, hint, one_line

_WORST_FIRST = (STOPPED, RESTARTING, RUNNING, IDLE)

wording.ACTIONS |= {"restart": "Restarted", "stop": "Stopped"}


@dataclass(frozen=True, slots=True)
class ComponentWorker:
    """A component in one worker."""

    worker: str
    service: str
    state: str
    since: datetime
    retry_after: float | None
    restarts: int
    reason: str  # Why it stopped by itself.
    last_error: str | None
    is_behind: bool  # It has not been used since the last order to it, or to one above it.
    age: float


@dataclass(frozen=True, slots=True)
class ComponentStatus:
    name: str
    parent: str | None
    state: str  # The worst of its workers'. It is stopped while a component above it is.
    stopped_by: str | None
    reason: str
    workers: Sequence[ComponentWorker]


def components(operator: Operator, name: Names = "*") -> list[ComponentStatus]:
    """Return each known component, with its children after it."""
    patterns, view = read_patterns(name), operator.worker.view
    pages, now = operator.pages([COMPONENTS]), operator.worker.store_time()
    operator.note_reading()
    with view.locked():
        orders = dict(Supervisor.of(operator.worker).orders)
    parents: dict[str, str] = {key: "" for key, order in orders.items() if order.stopped}
    workers: defaultdict[str, list[ComponentWorker]] = defaultdict(list)
    for page in sorted(page for page in pages if page.expires > now):
        for key, parent, seen in read_page(page, partial(_read, page.name, orders, now)):
            parents[key] = parent
            workers[key] += [operator.permitted(seen)] if seen else []
    for key, component in operator.catalog.components.items():
        parents[key] = above.name if (above := component._plan.parent) else ""
    own = {k: _status(k, parents[k], orders.get(k, NO_ORDER), workers[k]) for k in parents}
    return [
        _under(own[key], [own[above] for above in lineage(parents, key)[:-1] if above in own])
        for key in sorted(matching(patterns, parents), key=partial(lineage, parents))
    ]


def restart(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """Have every worker build a new instance at its next use, also of one that is stopped."""
    return _order(operator, name, Audit.read("restart", actor, reason))


def stop(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """Have every worker refuse to use it, until it is restarted."""
    return _order(operator, name, Audit.read("stop", actor, reason))


def _order(operator: Operator, name: Names, audit: Audit) -> list[str]:
    worker, patterns = operator.worker, read_patterns(name)
    action, actor, reason = audit
    known = [status.name for status in components(operator)]
    for pattern in patterns:
        if not matching([pattern], known):
            raise ConfigError(f"No component matches {pattern!r}.{hint(pattern, known)}")
    names = sorted(matching(patterns, known))

    def write() -> None:
        view, now = worker.view, worker.store_time()
        data = {}
        for key in names:
            old = Supervisor.of(worker).orders.get(key, NO_ORDER)
            if old.timestamp > operator.seen_at:
                done = "stopped" if old.stopped else "restarted"
                raise ConflictError(f"Since you looked, {old.actor} has {done} {key}.")
            timestamp = records.next_timestamp(old.timestamp, now)
            data[OrderRecords.kind, key] = Order(timestamp, action == "stop", actor, reason)
        if not view.write(data, [audit.entry(worker, key, now) for key in names]):
            raise StoreBusyError("others kept changing the same components")

    worker.sync.run(write)
    for key in names:
        log.info("Component %r: %s by %s", key, action, actor)
        audit.emit(worker, key, {})
    return names


def lineage(parents: Mapping[str, str | None], name: str) -> list[str]:
    """Return the names from the root down to this one. Workers may disagree, and make a loop."""
    names = [name]
    while (parent := parents.get(names[0])) and parent not in names:
        names.insert(0, parent)
    return names


def _read(
    worker: str, orders: Mapping[str, Order], now: float, fields: Mapping[str, Any]
) -> list[tuple[str, str, ComponentWorker | None]]:
    """Return each component's name and parent, and its state if the worker is still reporting."""
    found, page = [], codec.read(WorkerPage, fields)
    parents = {name: own.parent for name, own in page.components.items()}
    behind = {
        name
        for name, own in page.components.items()
        if own.order < orders.get(name, NO_ORDER).timestamp
    }
    for name, own in page.components.items():
        seen = ComponentWorker(
            worker=one_line(worker),
            service=page.service,
            state=own.state,
            since=codec.utc(own.since),
            retry_after=max(0.0, own.retry_at - now) if own.state == RESTARTING else None,
            restarts=own.restarts,
            reason=own.reason,
            last_error=own.last_error or None,
            is_behind=not behind.isdisjoint(lineage(parents, name)),
            age=max(0.0, now - page.at),
        )
        found.append((clean_name(name), own.parent, seen if now < page.live_until else None))
    return found


def _status(
    name: str, parent: str, order: Order, workers: Sequence[ComponentWorker]
) -> ComponentStatus:
    if order.stopped:
        return ComponentStatus(name, parent or None, STOPPED, order.actor, order.reason, workers)
    current = [worker for worker in workers if not worker.is_behind]
    state = next((s for s in _WORST_FIRST if any(w.state == s for w in current)), IDLE)
    reason = next((worker.reason for worker in current if worker.reason), "")
    return ComponentStatus(name, parent or None, state, None, reason, workers)


def _under(status: ComponentStatus, ancestors: Sequence[ComponentStatus]) -> ComponentStatus:
    """A component cannot be built while one above it is stopped."""
    stopped = next((above for above in ancestors if above.state == STOPPED), None)
    if stopped is None or status.state == STOPPED:
        return status
    return replace(status, state=STOPPED, reason=f"it needs {stopped.name}, which is stopped")
