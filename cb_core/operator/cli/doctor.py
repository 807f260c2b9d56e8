"""The `doctor` command: find what is wrong with a set-up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.history.layout import DAY
from cb_core.features.incidents import Monitor
from cb_core.features.parking import Parking
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.cli.invocation import Invocation
from cb_core.operator.overview import OperatorControl
from cb_core.operator.statuses import matching
from cb_core.outgoing import hooks
from cb_core.registry import all_registries
from cb_core.util.text import hint
from cb_core.util.values import show_duration
from cb_core.worker.status import disagreement

_UNCALLED_DAYS = 30
_FORGOTTEN_SECONDS = DAY


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    name: str  # The breaker's, pattern's, rule's or receiver's. Empty if it is about a store.
    problem: str  # What is wrong, and what to do.


def doctor(cli: Invocation) -> None:
    findings: list[Finding] = []
    try:
        for check in (_store, _breakers, _switches, _uncalled, _receivers, _park_store, _backlog):
            findings += check(cli.control)
    except StoreError as error:
        findings.append(Finding("store", "", f"{error} The remaining checks need it."))
    cli.show(findings, partial(_as_text, has_settings=not vars(cli.args).get("store")))
    if findings:
        raise ConfigError(f"Found {len(findings)} problem{'s' * (len(findings) > 1)}.")


def _as_text(findings: Sequence[Finding], *, has_settings: bool) -> str:
    lines = [f"{each.name}: {each.problem}" if each.name else each.problem for each in findings]
    text = "\n".join(f"- {line}" for line in lines) or "No problems found."
    return text if has_settings else f"{text}\nSettings and alerts were not checked: use --app."


def _store(control: OperatorControl) -> Iterator[Finding]:
    worker = control.worker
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
            f"Connecting to {store} and reading takes {wording.took(took)}, and a new or idle "
            f"worker waits {show_duration(limit)} at most, so its first calls may miss a "
            "switch. Use a nearer store, or raise max_store_wait.",
        )


def _breakers(control: OperatorControl) -> Iterator[Finding]:
    """A status has one problem at most, and only of its window. Here all are looked for."""
    statuses, reports = control._survey("*")
    view = control.worker.view
    for status in statuses:
        with view.locked():
            services = dict(view.policies.get(status.name, {}))
        declared: list[Any] = [
            SimpleNamespace(service=service, options=each.options)
            for service, each in services.items()
            if service and each.fields.get("shared", True)
        ]
        blind_spots = sorted({report.blind_spot for report in reports[status.name]} - {None, ""})
        others = {disagreement(declared, status.tuned), status.problem} - {None, *blind_spots}
        for problem in [*blind_spots, *sorted(map(str, others))]:
            yield Finding("breaker", status.name, str(problem))


def _switches(control: OperatorControl) -> Iterator[Finding]:
    worker = control.worker
    with worker.locked():
        switched = sorted(worker.view.settings.items())
    for name, settings in switched:
        age = min(worker.now() - settings.since, worker.store_time())
        if settings.mode is Mode.AUTO or settings.stored.get("until") or age < _FORGOTTEN_SECONDS:
            continue
        yield Finding(
            "switch",
            name,
            f"{wording.MODES[settings.mode]} by {settings.actor} for {wording.span(age)}, with no "
            "end. Release it, or switch it again with a duration.",
        )
    for rule in control.cached_rules():
        age = worker.store_time() - rule.since.timestamp()
        if rule.ends_in is None and age >= _FORGOTTEN_SECONDS:
            yield Finding(
                "switch",
                rule.id,
                f"This rule has shed {wording.rule(rule)} for {wording.span(age)}, with no end. "
                "Unshed it, or give it a duration.",
            )


def _uncalled(control: OperatorControl) -> Iterator[Finding]:
    worker = control.worker
    registry = next(each for each in all_registries() if each._own is worker)
    called = {row.name for row in control.report(period=_UNCALLED_DAYS * DAY) if row.calls}
    called.update(status.name for status in control.statuses() if status.calls)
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


def _receivers(control: OperatorControl) -> Iterator[Finding]:
    incidents = Monitor.of(control.worker)
    for receiver in incidents.receivers.all if incidents.receivers else ():
        try:
            receiver.check()
        except ConfigError as error:
            yield Finding("notify", receiver.label, str(error))
    for label, problem in incidents.delivery_problems().items():
        advice = "Check the URL and each of its channels or addresses with `test-notification`."
        yield Finding("notify", label, f"Notifications: {problem}. {advice}")


def _park_store(control: OperatorControl) -> Iterator[Finding]:
    if not control.catalog.functions:
        return
    worker = control.worker
    queue, store = Parking.of(worker).queue, Parking.of(worker).queue.origin
    if refusal := queue.ask(lambda _: store.parking_refusal()):
        yield Finding("backlog", "", f"No call can be parked in {store}: {refusal}.")
    for risk in queue.ask(lambda _: store.parking_risks()):
        yield Finding("backlog", "", risk)
    if left := _left_in_the_breakers_store(control):
        yield Finding(
            "backlog",
            "",
            f"{wording.parked_calls(left)} {'was' if left == 1 else 'were'} left in "
            f"{worker.store}, where this program's replayers do not look. Replay once with "
            f"park_store set to {worker.store.url_for_messages}.",
        )


def _left_in_the_breakers_store(control: OperatorControl) -> int:
    """Count this program's calls from before it had a `park_store`."""
    store, queue = control.worker.store, Parking.of(control.worker).queue
    if store.address in (None, queue.origin.address):
        return 0
    names = {function.breaker_name for function in control.catalog.functions.values()}
    return control.worker.sync.run(lambda: sum(map(store.parking().count, names)))


def _backlog(control: OperatorControl) -> Iterator[Finding]:
    try:
        backlog = control.backlog()
    except StoreError:
        if control.catalog.functions:
            raise
        return
    unreplayed = control.unreplayed(backlog)
    for each in backlog:
        if stuck := each.dead + each.flagged:
            why = f"{wording.parked_calls(stuck)} cannot be delivered: dead or flagged."
            yield Finding("backlog", each.name, f"{why} See why with `parked`.")
        if each.name in unreplayed:
            why = f"It has parked calls ({wording.backlog(each)})"
            yield Finding(
                "backlog", each.name, f"{why}, and {Parking.of(control.worker).replayers.warning}"
            )
