"""Make, change and end the rules that shed load."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from math import inf, isfinite
from typing import Any

from cb_core.errors import ConfigError
from cb_core.features.shedding import Shedder
from cb_core.features.shedding.rules import TERMS, Rule, RuleRecords, StoredRule, read_terms
from cb_core.fleet import codec, records
from cb_core.fleet.codec import Fields
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.context import ConflictError, Duration, Names, Operator
from cb_core.operator.journal import SHEDDING, Audit
from cb_core.stores.base import StoreBusyError
from cb_core.util import values
from cb_core.util.logs import log
from cb_core.util.text import covers, nearest, quoted, refuse_url
from cb_core.worker.status import Status
from cb_core.worker.wiring import Worker

MOST_RULES = 50
_LATER = "the rule covers any that does later."
DEFAULT_TERMS = {"breakers": "*", "services": "*", "priorities": "low, normal", "slower_than": None}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Hit:
    """A breaker that a rule covers."""

    name: str
    services: list[str]
    calls_per_second: float  # Of the services and priorities named, before shedding.
    p50: float | None
    is_shadow: bool  # Then nothing is refused.


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Preview:
    hits: list[Hit]
    shed_per_second: float
    warnings: list[str]
    terms: str  # In words.


def in_words(rule: Rule) -> str:
    """Say what a rule refuses."""
    return _terms_in_words(asdict(rule))


def _terms_in_words(terms: Fields) -> str:
    share, breakers, services, priorities, slower_than = (terms[key] for key in TERMS)
    to = "every breaker" if "*" in breakers else ", ".join(breakers)
    slow = f" slower than {values.show_duration(slower_than)}" if slower_than else ""
    source = "" if "*" in services else f", from {', '.join(services)}"
    return f"{values.show_share(share)} of {' and '.join(priorities)} calls to {to}{slow}{source}"


def _describe(details: Fields) -> list[str]:
    with suppress(KeyError, ValueError):
        terms = read_terms({key: details[key] for key in TERMS})
        return [f"rule {details['rule']}: {_terms_in_words(terms)}"]
    return []


wording.ACTIONS |= {"shed": "Began shedding", "reshed": "Changed a rule", "unshed": "Ended a rule"}
wording.DETAILS.append(_describe)


def shed(
    operator: Operator,
    share: float | str,
    *,
    breakers: Names = "*",
    services: Names = "*",
    priorities: str | Iterable[str] = ("low", "normal"),
    slower_than: Duration = None,
    duration: Duration = None,
    actor: str = "",
    reason: str = "",
) -> Rule:
    """Refuse a share of the calls that fit all the terms, until `unshed` or for `duration`."""
    given = (share, breakers, services, priorities, slower_than)
    terms = read_terms(dict(zip(TERMS, given, strict=True)))
    id = "r" + os.urandom(3).hex()
    return _write_rule(operator, Audit.read("shed", actor, reason), id, terms, duration)


def reshed(
    operator: Operator, /, id: str, *, actor: str = "", reason: str = "", **changes: Any
) -> Rule:
    """Change a running rule. It takes the arguments of `shed`, and keeps those not given."""
    named = values.known_keys(changes, [*TERMS, "duration"], "option")
    if not named and not reason:
        raise ConfigError("There is nothing to change: give a new share, term or duration.")
    duration = named.pop("duration", ...)
    audit = Audit.read("reshed", actor, reason)
    return _write_rule(operator, audit, id, read_terms(named), duration)


def unshed(operator: Operator, id: str, *, actor: str = "", reason: str = "") -> Rule:
    """End a rule, and return it."""
    return _write_rule(operator, Audit.read("unshed", actor, reason), id, {}, None)


def rules(operator: Operator) -> list[Rule]:
    """Return the rules in force, the largest share first."""
    worker = operator.worker
    worker.sync.run(lambda: None, briefly=True)  # It refreshes the view first.
    operator.note_reading()
    return known_rules(worker)


def known_rules(worker: Worker) -> list[Rule]:
    """Return the rules in force, as the worker last read them."""
    live = [_as_of(each, worker.now()) for each in Shedder.of(worker).running()]
    return sorted(live, key=lambda rule: (-rule.share, rule.id))


def preview(operator: Operator, terms: Fields) -> Preview:
    """Say what a rule with these checked terms would hit."""
    terms = _as_meant(operator, terms)
    statuses, reports = operator.survey("*")
    fields = {key: terms[key] for key in TERMS}
    fields["slow"] = _slower_than(terms["slower_than"] or inf, statuses)
    stored = StoredRule.read("", fields, 0)
    rule, shedder, hits = stored.rule, Shedder.of(operator.worker), []
    services: set[str] = set()
    for status in statuses:
        everyone = shedder.callers(status, reports[status.name])
        services.update(caller.service.casefold() for caller in everyone)
        if fitting := [caller for caller in everyone if caller.is_hit_by(stored)]:
            rate = sum(caller.per_second for caller in fitting)
            calling = sorted({caller.service for caller in fitting if caller.per_second})
            is_shadow = status.mode is Mode.SHADOW
            hits.append(Hit(status.name, calling, rate, status.p50, is_shadow))
    hits.sort(key=lambda hit: (-hit.calls_per_second, hit.name))

    known = {
        "breaker": (rule.breakers, [status.name for status in statuses]),
        "service": (rule.services, services),
    }
    warnings = [
        f"No {kind} matches {pattern!r} now; {_LATER}"
        + (f" Did you mean {close!r}?" if (close := nearest(pattern, names, 0.7)) else "")
        for kind, (patterns, names) in known.items()
        for pattern in patterns
        if not any(covers(pattern, name) for name in names) and (kind, pattern) != ("service", "*")
    ]
    if not hits and not warnings:
        warnings.append(f"No breaker fits all the terms now; {_LATER}")
    fitting_names = [s.name for s in statuses if any(covers(p, s.name) for p in rule.breakers)]
    if spared := sorted(name for name in fitting_names if not rule.covers(name)):
        warnings.append(f"Only a rule that names them sheds {', '.join(spared)}.")
    refusable = sum(hit.calls_per_second for hit in hits if not hit.is_shadow)
    return Preview(hits, rule.share * refusable, warnings, in_words(rule))


def _write_rule(
    operator: Operator, audit: Audit, id: str, terms: dict[str, Any], duration: Any
) -> Rule:
    """A `duration` of `...` keeps the rule's end as it is."""
    worker, id = operator.worker, str(id).strip().casefold()
    action, actor, reason = audit
    terms = _as_meant(operator, terms)
    if duration is not ...:
        duration = values.read("duration", duration, values.duration_or_off)
    slow: list[str] | None = None
    if terms.keys() & {"slower_than", "breakers"}:
        known = {rule.id: rule.slower_than for rule in known_rules(worker)}
        if limit := terms.get("slower_than", known.get(id)):
            slow = _slower_than(limit, operator.survey("*")[0])

    def write() -> tuple[StoredRule, dict[str, Any]]:
        view = worker.view
        old, now = _running(operator, action, id), worker.store_time()
        fields = {**(old.stored if old else {}), **terms, "actor": actor}
        fields["reason"] = reason or fields.get("reason", "")
        fields[codec.TIMESTAMP] = records.next_timestamp(old.timestamp if old else 0, now)
        if slow is not None:
            was_slow = old and old.rule.slower_than == fields["slower_than"]
            fields["slow"] = sorted({*slow, *(old.slow if old and was_slow else ())})
        if action == "unshed":
            fields["until"] = now - 1  # So that it has ended by every worker's clock.
        elif duration is not ...:
            fields["until"] = duration and now + duration
        new = StoredRule.read(id, fields, view.offset)
        details = {"rule": id, **{key: new.stored[key] for key in TERMS}}
        if duration is not ... and action != "unshed":
            details["duration"] = duration
        entry = audit.entry(worker, SHEDDING, now, details=details)
        if not view.write({(RuleRecords.kind, id): new}, [entry]):
            raise StoreBusyError("others kept changing the same rule")
        return new, details

    new, details = worker.sync.run(write)
    log.info("Rule %s: %s", id, str(audit))
    audit.emit(worker, SHEDDING, details)
    return _as_of(new, worker.now())


def _running(operator: Operator, action: str, id: str) -> StoredRule | None:
    worker = operator.worker
    old = Shedder.of(worker).records.get(id)
    if action == "shed":
        if len(known_rules(worker)) >= MOST_RULES:
            raise ConfigError(f"There are {MOST_RULES} rules already, which is the limit.")
        return None
    if old is None or old.until <= worker.now():
        running = ", ".join(rule.id for rule in known_rules(worker)) or "none"
        problem = f"The rule {id} has ended" if old else f"There is no rule {quoted(id)}"
        raise ConfigError(f"{problem}. Rules in force: {running}.")
    if old.timestamp > operator.seen_at:
        change = f"{old.rule.actor} has changed the rule {id} to {in_words(old.rule)}"
        raise ConflictError(f"Since you looked, {change}.")
    return old


def _as_meant(operator: Operator, terms: Fields) -> dict[str, Any]:
    """Take "all" for `*`, and refuse a URL, unless something really has that name."""
    meant = dict(terms)
    for term in terms.keys() & {"breakers", "services"}:
        odd = {name for name in terms[term] if name == "all" or "://" in name}
        unknown = odd - _known(operator, term) if odd else odd
        for name in unknown:
            refuse_url(name)
        if "all" in unknown:
            meant[term] = ("*",)
    return meant


def _known(operator: Operator, term: str) -> set[str]:
    statuses = operator.statuses()
    if term == "breakers":
        return {status.name for status in statuses}
    return {worker.service.casefold() for status in statuses for worker in status.workers}


def _as_of(each: StoredRule, now: float) -> Rule:
    return replace(each.rule, ends_in=max(0.0, each.until - now) if isfinite(each.until) else None)


def _slower_than(seconds: float, statuses: Iterable[Status]) -> list[str]:
    return [status.name for status in statuses if (status.p50 or 0) > seconds]
