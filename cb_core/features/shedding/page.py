"""The page on which rules are made, previewed, changed and ended."""

from typing import Any

from cb_core.errors import ConfigError
from cb_core.features.shedding.operations import Preview
from cb_core.features.shedding.rules import SHEDDING, Rule, read_terms
from cb_core.operator import wording
from cb_core.operator.dashboard import switching
from cb_core.operator.dashboard.request import DashboardRequest, Redirect, Reply
from cb_core.util import values

Values = dict[str, Any]  # Of the form, by field.

MOST_HITS = 50  # In the preview's table.
RECENT_ENTRIES = 20
_TEXTS = ("share", "breakers", "services", "slower_than", "duration", "reason")


def shedding(request: DashboardRequest) -> Reply:
    done = Redirect(request.url("shedding"))
    is_sent = request.is_post and "unshed" not in request.form
    is_saved = is_sent and "save" in request.form
    if request.is_post and not is_sent and request.attempt(switching.end_rule, request):
        return done
    rules = request.control.rules()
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
    return request.render(
        "shedding",
        "Change a rule" if edited else "Load shedding",
        ("Load shedding", done.url) if edited else None,
        rules=rules,
        edited=edited,
        typed=typed,
        drawn={key: _text(value) for key, value in drawn.items()},
        seen=request.seen(),
        preview=preview,
        problem=problem,
        most_hits=MOST_HITS,
        entries=request.control.history(SHEDDING, limit=RECENT_ENTRIES),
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
        return request.control.preview(_terms(typed, typed["share"] or "100%")), ""
    except ConfigError as error:
        return None, str(error)


def _save(request: DashboardRequest, typed: Values, touched: Values, edited: Rule | None) -> None:
    control, terms = request.control, _terms(typed, typed["share"])
    given = {key: terms[key] for key in terms if key in touched or not edited}
    given |= {"actor": request.actor, "reason": typed["reason"]}
    if typed["duration"]:
        given["duration"] = typed["duration"]
    rule = control.reshed(edited.id, **given) if edited else control.shed(**given)
    request.flash("success", wording.rule_changed("reshed" if edited else "shed", rule))
    for warning in control.rule_warnings(rule):
        request.flash("warning", warning)
