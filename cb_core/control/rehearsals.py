"""Inject a fault into a breaker's calls in every worker that allows it, and end that."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from cb_core.control import wording
from cb_core.control.statuses import Audit, Duration, Names, stored_reports
from cb_core.control.switches import Switches
from cb_core.errors import ConfigError
from cb_core.fleet import injection
from cb_core.fleet.injection import Fault
from cb_core.fleet.records import read_reports
from cb_core.runtime.status import Status
from cb_core.runtime.worker import Worker
from cb_core.util import values


class Rehearsals(Switches):
    def inject(
        self,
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
        fault, worker = Fault.read(error, latency, share), self._find()
        seconds = values.read(
            "duration", duration, partial(values.duration, most=injection.LONGEST)
        )
        audit = Audit.read("inject", actor, reason)
        if not worker.sync.run(lambda: _is_allowed_anywhere(worker)):
            raise ConfigError(
                "No worker allows injection. Set ALLOW_INJECTION, or allow_injection=True on the "
                "Registry, in those that may have faults injected."
            )

        def edit(old: Mapping[str, Any], now: float) -> Mapping[str, Any]:
            signed = {
                "since": now,
                "until": now + seconds,
                "actor": audit.actor,
                "reason": audit.reason,
            }
            return {**old, "inject": {**fault._asdict(), **signed}}

        given = {key: value for key, value in fault._asdict().items() if value}
        return self._change(name, audit, edit, {**given, "duration": seconds})

    def uninject(self, name: Names, *, actor: str = "", reason: str = "") -> list[str]:
        """End a rehearsal now. A circuit that it opened closes at its next probe."""
        audit = Audit.read("uninject", actor, reason)
        return self._change(name, audit, lambda old, _: {k: old[k] for k in old if k != "inject"})


def in_words(status: Status) -> str:
    """Say what is being injected, if anything is."""
    if not status.injection:
        return ""
    ends = (
        f", for another {wording.span(status.injection_ends_in)}"
        if status.injection_ends_in
        else ""
    )
    return f"A rehearsal injects {status.injection}{ends}."


def in_force(worker: Worker) -> dict[str, str]:
    """Describe each breaker's rehearsal, as the worker last read them."""
    now = worker.now()
    with worker.locked():
        found = {name: each.injection_at(now) for name, each in worker.view.settings.items()}
    return {
        name: f"{each.fault}, {wording.signed(each.actor, each.until - now, '', each.reason)}"
        for name, each in sorted(found.items())
        if each and not each.is_a_tests
    }


def is_known_to_be_allowed(worker: Worker) -> bool:
    """Tell, without asking the store, whether this worker or any service allows injection."""
    with worker.locked():
        services = [by_service.values() for by_service in worker.view.declarations.values()]
        is_declared = any(injection.ALLOWED in each.origins.allows for each in chain(*services))
    return is_declared or worker.context.allows_injection


def _is_allowed_anywhere(worker: Worker) -> bool:
    return is_known_to_be_allowed(worker) or any(
        injection.ALLOWED in report.origins.allows
        for report in read_reports(stored_reports(worker), worker.view.offset)
    )
