"""Inject a fault into a breaker's calls in every worker that allows it, and end that."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from cb_core.errors import ConfigError
from cb_core.fleet.codec import REHEARSAL, Fields
from cb_core.fleet.reports import Reports
from cb_core.fleet.settings import ALLOWED, LONGEST, Fault
from cb_core.operator import wording
from cb_core.operator.context import Duration, Names, Operator, read_patterns
from cb_core.operator.journal import Audit
from cb_core.operator.switches import Change, apply
from cb_core.util import grouped, values
from cb_core.util.text import covers
from cb_core.worker.status import Status
from cb_core.worker.wiring import Worker

_LIVE_SECONDS = 60.0  # A worker that has not reported for this long is idle, or has been killed.


def _describe(details: Fields) -> list[str]:
    with suppress(ValueError):
        return [str(Fault.read(*map(details.get, Fault._fields)))]
    return []


wording.ACTIONS |= {"inject": "Began a rehearsal", "uninject": "Ended a rehearsal"}
wording.DETAILS.append(_describe)


def inject(
    operator: Operator,
    name: Names,
    *,
    error: str | int | type[Exception] | None = None,
    latency: Duration = None,
    share: float | str = 1,
    duration: Duration,
    actor: str = "",
    reason: str = "",
) -> list[str]:
    """Delay a share of the calls, fail them without running them, or both, for `duration`."""
    fault, worker = Fault.read(error, latency, share), operator.worker
    seconds = values.read("duration", duration, partial(values.duration, most=LONGEST))
    audit = Audit.read("inject", actor, reason)
    patterns = read_patterns(name)
    names = worker.sync.run(lambda: _rehearsable(operator, patterns))

    def edit(old: Fields, now: float) -> Fields:
        times = {"since": now, "until": now + seconds}
        signed = {"actor": audit.actor, "reason": audit.reason}
        return {**old, REHEARSAL: fault._asdict() | times | signed}

    given = {key: value for key, value in fault._asdict().items() if value}
    return apply(operator, names, Change(audit, edit, {**given, "duration": seconds}))


def uninject(operator: Operator, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
    """End a rehearsal now. A circuit that it opened closes at its next probe."""
    audit, worker = Audit.read("uninject", actor, reason), operator.worker
    patterns = read_patterns(name)
    if not (names := worker.sync.run(lambda: _rehearsed(worker, patterns))):
        return []
    change = Change(audit, lambda old, _: {key: old[key] for key in old if key != REHEARSAL})
    return apply(operator, names, change)


def in_words(status: Status) -> str:
    """Say what is being injected, if anything is."""
    left = status.injection_ends_in
    ends = f", for another {wording.span(left, whole=True)}" if left else ""
    return f"A rehearsal injects {status.injection}{ends}." if status.injection else ""


def is_known_to_be_allowed(worker: Worker) -> bool:
    """Tell, without asking the store, whether this worker or any service allows injection."""
    with worker.locked():
        services = [by_service.values() for by_service in worker.view.policies.values()]
        is_declared = any(ALLOWED in each.allows for each in chain(*services))
    return is_declared or worker.context.allows_injection


def _rehearsed(worker: Worker, patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name, settings in worker.view.settings.items()
        if settings.rehearsal_at(worker.now()) and any(covers(each, name) for each in patterns)
    ]


def _rehearsable(operator: Operator, patterns: Sequence[str]) -> list[str]:
    """Return the breakers that some caller would inject into. Each pattern must have one."""
    worker, reports = operator.worker, operator.read_reports()
    known, names = operator.known_names(reports), []
    keyed = (report for report in chain(*reports.values()) if report.is_keyed)
    of_keys = grouped(keyed, lambda report: report.group)

    def is_allowed(name: str) -> bool:
        return _is_allowed(worker, name, [*reports.get(name, []), *of_keys.get(name, [])])

    for pattern in patterns:
        found = [name for name in known if covers(pattern, name)] or [pattern]
        allowed = list(filter(is_allowed, found))
        if not allowed:
            raise ConfigError(
                f"No worker allows injection into {pattern!r}. Set ALLOW_INJECTION, or "
                "allow_injection=True on the Registry, in workers that call it."
            )
        names += allowed
    return names


def _is_allowed(worker: Worker, name: str, reports: Reports) -> bool:
    """Ask each service that calls the breaker. Each source here overrules those before it."""
    oldest_first = sorted(reports, key=lambda report: report.at)
    allows = {each.service: ALLOWED in each.allows for each in oldest_first}
    for service, declared in worker.view.policies.get(name, {}).items():
        allows[service] = ALLOWED in declared.allows
    own = worker.identity.service
    if worker.context.allows_injection and (name in worker.states or own in allows):
        allows[own] = True
    live = [each for each in reports if not each.gone and worker.now() - each.at < _LIVE_SECONDS]
    for service, running in grouped(live, lambda report: report.service).items():
        allows[service] = any(ALLOWED in each.allows for each in running)
    # Nothing is known of the callers of a name that no code has used yet.
    return any(allows.values()) if allows else is_known_to_be_allowed(worker)
