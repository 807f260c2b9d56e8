"""The commands and the page by which rules are made, previewed, changed and ended."""

from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.shedding import operations
from cb_core.features.shedding.operations import DEFAULT_TERMS, Preview, in_words, known_rules
from cb_core.features.shedding.rules import TERMS, Rule, read_terms
from cb_core.operator import journal, wording
from cb_core.operator.context import Operator
from cb_core.operator.invocation import FORGOTTEN_SECONDS, AddCommand, Finding, Invocation
from cb_core.operator.request import DashboardRequest, Redirect, Reply, Tab, render
from cb_core.util import values

Values = dict[str, Any]  # Of the form, by field.

MOST_HITS = 50  # In the preview's table.
RECENT_ENTRIES = 20
_TEXTS = ("share", "breakers", "services", "slower_than", "duration", "reason")


def author(rule: Rule) -> str:
    return wording.signed(rule.actor, rule.ends_in, "until ended", rule.reason)


def _changed(action: str, rule: Rule) -> str:
    done = {"shed": "Shedding", "reshed": "Now shedding", "unshed": "No longer shedding"}[action]
    left = rule.ends_in
    lasts = "until it is ended" if left is None else f"for {wording.span(left, whole=True)}"
    ending = "" if action == "unshed" else f", {lasts}"
    return f"{done} {in_words(rule)} (rule {rule.id}){ending}."


def _warnings(operator: Operator, rule: Rule) -> list[str]:
    """Say if a rule that is in force hits nothing."""
    with suppress(StoreError):
        return operations.preview(operator, asdict(rule)).warnings
    return []


def add_commands(add: AddCommand) -> None:
    sub = add("shed", "Refuse a share of calls, by a new rule.", _shed, changes=True)
    sub.add_argument("share", metavar="SHARE", help="such as 40%%")
    _add_terms(sub)
    sub.add_argument("--preview", action="store_true", help="only show what it would hit")
    sub = add("reshed", "Change a running rule.", _shed, changes=True)
    sub.add_argument("id", metavar="RULE")
    sub.add_argument("--share", help="such as 40%%")
    _add_terms(sub)
    add("unshed", "End a rule.", _unshed, changes=True).add_argument("id", metavar="RULE")
    add("rules", "List the rules in force.", _rules)


def _add_terms(sub: ArgumentParser) -> None:
    for option, text in {
        "--breakers": "names or patterns; all by default",
        "--services": "the calling services; all by default",
        "--priorities": "of low, normal and critical; low and normal by default",
    }.items():
        sub.add_argument(option, action="append", help=f"{text}. Put commas between several.")
    sub.add_argument("--slower-than", help="only breakers whose median latency is above this")
    sub.add_argument("--duration", help="such as 90s, 15m or 2h; otherwise until it is ended")


def _shed(cli: Invocation) -> None:
    args, operator, action = cli.args, cli.operator, cli.args.command
    terms = {key: value for key in TERMS if (value := getattr(args, key)) is not None}
    given = {k: ",".join(v) if isinstance(v, list) else v for k, v in terms.items()}
    if action == "shed" and args.preview:
        values.read("duration", args.duration, values.duration_or_off)
        preview = operations.preview(operator, read_terms({**DEFAULT_TERMS, **given}))
        cli.show(preview, partial(_preview_table, cli))
        return
    cli.warn_if_private()
    given |= cli.signed
    if args.duration is not None:
        given["duration"] = args.duration
    rule = _shed_or_reshed(operator, vars(args).get("id"), given)
    cli.show(rule, partial(_changed, action))
    for warning in _warnings(operator, rule):
        cli.warn(warning)


def _shed_or_reshed(operator: Operator, id: str | None, given: Values) -> Rule:
    if id is None:
        return operations.shed(operator, **given)
    return operations.reshed(operator, id, **given)


def _unshed(cli: Invocation) -> None:
    cli.warn_if_private()
    rule = operations.unshed(cli.operator, cli.args.id, **cli.signed)
    cli.show(rule, partial(_changed, "unshed"))
    warn_of(cli, known_rules(cli.operator.worker)[:3])


def _rules(cli: Invocation) -> None:
    cli.show(operations.rules(cli.operator), partial(table, cli))


def warn_of(cli: Invocation, rules: Sequence[Rule]) -> None:
    for rule in rules:
        cli.warn(f"the rule {rule.id} still sheds {in_words(rule)}.")


def table(cli: Invocation, rules: Sequence[Rule]) -> str:
    rows = [(rule.id, in_words(rule), author(rule)) for rule in rules]
    return cli.table("RULE,SHEDS,SET", rows, empty="No rule is shedding load.")


def _preview_table(cli: Invocation, preview: Preview) -> str:
    rows = [
        (
            hit.name + (" (shadow: nothing is refused)" if hit.is_shadow else ""),
            *(", ".join(hit.services) or "-", wording.rate(hit.calls_per_second)),
            wording.span(hit.p50),
        )
        for hit in preview.hits
    ]
    rate = wording.rate(preview.shed_per_second)
    total = f"It would refuse about {rate} calls a second: {preview.terms}."
    hits = cli.table("NAME,SERVICES,CALLS/S THAT FIT,P50", rows)
    return "\n".join(filter(None, [hits, *preview.warnings, total]))


def _forgotten(operator: Operator) -> Iterator[Finding]:
    for rule in known_rules(operator.worker):
        age = operator.worker.store_time() - rule.since.timestamp()
        if rule.ends_in is None and age >= FORGOTTEN_SECONDS:
            advice = "Unshed it, or give it a duration."
            why = f"This rule has shed {in_words(rule)} for {wording.span(age, whole=True)}"
            yield Finding("switch", rule.id, f"{why}, with no end. {advice}")


def _page(request: DashboardRequest) -> Reply:
    done = Redirect(request.url("shedding"))
    is_sent = request.is_post and "unshed" not in request.form
    is_saved = is_sent and "save" in request.form
    if request.is_post and not is_sent and request.attempt(end_rule, request):
        return done
    rules = operations.rules(request.operator)
    edited = next((rule for rule in rules if rule.id == request.param("rule")), None)
    if request.param("rule") and not edited:
        request.flash("error", "That rule has ended." + " Nothing was changed." * is_saved)
        return done

    drawn = _initial(request, edited)
    touched = _touched(request) if is_sent else {}
    typed = {**drawn, **touched}
    if is_saved and request.attempt(_save, request, typed, touched, edited):
        return done
    preview, problem = _preview(request, typed)
    return render(
        "shedding",
        "Change a rule" if edited else "Load shedding",
        ("Load shedding", done.url) if edited else None,
        rules=rules,
        edited=edited,
        typed=typed,
        drawn={key: _text(value) for key, value in drawn.items()},
        preview=preview,
        problem=problem,
        entries=journal.history(request.operator, journal.SHEDDING, limit=RECENT_ENTRIES),
    )


def _touched(request: DashboardRequest) -> Values:
    """Return what the operator edited. The rest follows the rule, whoever has changed it."""
    sent: Values = {key: request.posted(key) for key in _TEXTS}
    sent["priorities"] = request.form.getlist("priorities")
    return {
        key: value
        for key, value in sent.items()
        if f"initial-{key}" not in request.form or _text(value) != request.posted(f"initial-{key}")
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else " ".join(value)


def _initial(request: DashboardRequest, rule: Rule | None) -> Values:
    typed: Values = dict.fromkeys(_TEXTS, "")
    if rule is None:
        return {**typed, "breakers": request.param("breakers"), "priorities": ["low", "normal"]}
    return {
        **typed,
        "share": values.show_share(rule.share),
        "breakers": ", ".join(rule.breakers),
        "services": ", ".join(rule.services),
        "priorities": rule.priorities,
        "slower_than": values.show_duration(rule.slower_than) if rule.slower_than else "",
        "reason": rule.reason,
    }


def _terms(typed: Values, share: str) -> Values:
    if not share:
        raise ConfigError("Give the share of calls to refuse, such as 40%.")
    if not typed["priorities"]:
        raise ConfigError("Tick a priority.")
    given = {key: typed[key] or "*" for key in ("breakers", "services")}
    slower_than = typed["slower_than"] or None
    return read_terms(
        {**given, "share": share, "priorities": typed["priorities"], "slower_than": slower_than}
    )


def _preview(request: DashboardRequest, typed: Values) -> tuple[Preview | None, str]:
    try:
        return operations.preview(request.operator, _terms(typed, typed["share"] or "100%")), ""
    except ConfigError as error:
        return None, str(error)


def _save(request: DashboardRequest, typed: Values, touched: Values, edited: Rule | None) -> None:
    terms = _terms(typed, typed["share"])
    given = {key: terms[key] for key in terms if key in touched or not edited}
    given |= {"actor": request.actor, "reason": typed["reason"]}
    if typed["duration"]:
        given["duration"] = typed["duration"]
    rule = _shed_or_reshed(request.operator, edited.id if edited else None, given)
    request.flash("success", _changed("reshed" if edited else "shed", rule))
    for warning in _warnings(request.operator, rule):
        request.flash("warning", warning)


def end_rule(request: DashboardRequest) -> None:
    rule = operations.unshed(request.operator, request.posted("unshed"), **request.signed)
    request.flash("success", _changed("unshed", rule))


TABS = {"shedding": Tab("Load shedding", _page)}
CHECKS = [_forgotten]
