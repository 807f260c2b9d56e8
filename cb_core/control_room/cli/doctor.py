"""The `doctor` command: find what is wrong with a set-up."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features import control_room_parts
from cb_core.features.history.operations import report
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.context import Operator, matching
from cb_core.operator.invocation import FORGOTTEN_SECONDS, Finding, Invocation
from cb_core.registry import all_registries
from cb_core.util.text import hint
from cb_core.util.values import show_duration
from cb_core.worker.status import Status, disagreement

_UNCALLED_DAYS = 30


def doctor(cli: Invocation) -> None:
    findings: list[Finding] = []
    of_features = [
        check for part in control_room_parts().values() for check in getattr(part, "CHECKS", ())
    ]
    try:
        for check in (_store, _breakers, _switches, _uncalled, *of_features):
            findings += check(cli.operator)
    except StoreError as error:
        findings.append(Finding("store", "", f"{error} The remaining checks need it."))
    has_settings = not vars(cli.args).get("store")
    cli.show(findings, partial(_as_text, has_settings=has_settings))
    if has_settings:
        _say_what_is_unseen(cli)
    if findings:
        raise ConfigError(f"Found {len(findings)} problem{'s' * (len(findings) > 1)}.")


def _say_what_is_unseen(cli: Invocation) -> None:
    from cb_core.control_room.cli import unseen  # No other command needs the clients' core.

    called: set[str] = set()
    with suppress(StoreError):  # It is among the findings.
        called = _called(cli.operator)
    if notes := [f"- {note}" for note in unseen.notes(cli.operator.worker.store, called)]:
        (cli.err if cli.args.json else cli.out)("\n".join(["What it cannot see:", *notes]))


def _as_text(findings: Sequence[Finding], *, has_settings: bool) -> str:
    lines = [f"{each.name}: {each.problem}" if each.name else each.problem for each in findings]
    text = "\n".join(f"- {line}" for line in lines) or "No problems found."
    return text if has_settings else f"{text}\nSettings and alerts were not checked: use --app."


def _store(operator: Operator) -> Iterator[Finding]:
    worker = operator.worker
    store, limit = worker.store, worker.sync.link().connect_wait

    def timed_read() -> float:
        store.close()  # A new or idle worker has to connect first.
        began = worker.now()
        store.select([], [("settings", "doctor")])
        return worker.now() - began

    if not store.shared:
        why = f"No other process sees {store}, so each worker is alone and no switch reaches it."
        yield Finding("store", "", f"{why} Give the workers one database, file or Redis.")
    if caveat := store.caveat():
        yield Finding("store", "", caveat)
    took = median(worker.sync.run(timed_read) for _ in range(3))
    if limit and took > limit / 2:
        yield Finding(
            "store",
            "",
            f"Connecting to {store} and reading takes {wording.span(took)}, and a new or idle "
            f"worker waits {show_duration(limit)} at most, so its first calls may miss a "
            "switch. Use a nearer store, or raise max_store_wait.",
        )


def _breakers(operator: Operator) -> Iterator[Finding]:
    """A status has one problem at most, and only of its window. Here all are looked for."""
    statuses, reports = operator.survey("*")
    view = operator.worker.view
    for status in statuses:
        with view.locked():
            services = dict(view.policies.get(status.name, {}))
        declared: list[Any] = [
            SimpleNamespace(service=service, options=each.options)
            for service, each in services.items()
            if service and each.fields.get("shared", True)
        ]
        blind_spots = sorted({each.blind_spot for each in reports[status.name]} - {None, ""})
        others = {disagreement(declared, status.tuned), status.problem} - {None, *blind_spots}
        for problem in [*blind_spots, *sorted(map(str, others))]:
            yield Finding("breaker", status.name, str(problem))
        if status.overdue:
            yield Finding("stuck", status.name, f"{wording.stuck(status)} {_cure_for(status)}")


def _cure_for(status: Status) -> str:
    if status.mode is Mode.SHADOW:
        return "In shadow mode they can take every worker. Enforce it, and give them a timeout."
    return "Each holds its worker until it times out. `breakers exposure` shows any that never do."


def _switches(operator: Operator) -> Iterator[Finding]:
    worker = operator.worker
    with worker.locked():
        switched = sorted(worker.view.settings.items())
    for name, settings in switched:
        age = min(worker.now() - settings.since, worker.store_time())
        if settings.mode is Mode.AUTO or settings.stored.get("until") or age < FORGOTTEN_SECONDS:
            continue
        lasted = wording.span(age, whole=True)
        yield Finding(
            "switch",
            name,
            f"{wording.MODES[settings.mode]} by {settings.actor} for {lasted}, with no end. "
            "Release it, or switch it again with a duration.",
        )


def _called(operator: Operator) -> set[str]:
    called = {row.name for row in report(operator, period=f"{_UNCALLED_DAYS}d") if row.calls}
    return called | {status.name for status in operator.statuses() if status.calls}


def _uncalled(operator: Operator) -> Iterator[Finding]:
    from cb_core.outgoing import hooks  # No other command needs the HTTP clients' core.

    worker = operator.worker
    registry = next(each for each in all_registries() if each._own is worker)
    called = _called(operator)
    used = called | registry._names_in_code
    unused = f"nothing has called it in {_UNCALLED_DAYS} days"
    for name in worker.config.entries:
        # Before the first call, a pattern has had no chance to fit.
        if not matching([name, f"{name}/*", f"{name}:*"], used) and (called or "*" not in name):
            why = f"It has settings, but no code here declares it, and {unused}."
            yield Finding("unused", name, why + (hint(name, used) or " Correct or remove it."))
    named = {
        protection.name
        for outgoing in hooks.in_force
        for protection in filter(None, outgoing._patterns.values())
        if isinstance(protection.name, str) and protection.breakers._worker() is worker
    }
    for name in sorted(named - called) if called else ():
        yield Finding("unused", name, f"It is in OUTGOING, but {unused}. Check its host.")
    for name in sorted(registry._routed.keys() - called) if called else ():
        why = f"It is in ROUTES, but {unused}. Check the pattern {registry._routed[name]!r}."
        yield Finding("unused", name, why)
