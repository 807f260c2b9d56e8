"""The page on which rules are made, previewed, changed and ended."""

from typing import Any

from cb_core.control import wording
from cb_core.control.shedding import Preview
from cb_core.dashboard import switching
from cb_core.dashboard.request import Desk, Redirect, Reply
from cb_core.errors import ConfigError
from cb_core.fleet.records import SHEDDING
from cb_core.fleet.shed_rule import Rule, read_terms
from cb_core.util import values

MOST_HITS = 50  # In the preview's table.
RECENT_ENTRIES = 20
_TEXTS = ("share", "breakers", "services", "slower_than", "duration", "reason")


def shedding(desk: Desk) -> Reply:
    done = Redirect(desk.url("shedding"))
    is_sent = desk.is_post and "unshed" not in desk.form
    if desk.is_post and not is_sent and switching.end_rule(desk):
        return done
    rules = desk.control.rules()
    edited = next((rule for rule in rules if rule.id == desk.asked("rule")), None)
    if desk.asked("rule") and not edited:
        if not desk.is_live:
            desk.say("error", "That rule has ended. Nothing was changed.")
        return done

    drawn = _drawn(desk, edited)
    touched = _touched(desk) if is_sent else {}
    typed = {**drawn, **touched}
    # After a refusal, which says what changed, the rule counts as seen. After a preview, not.
    seen = desk.posted("seen") if is_sent and "save" not in desk.form else desk.seen()
    if is_sent and "save" in desk.form and _save(desk, typed, touched, edited):
        return done
    preview, problem = _preview(desk, typed)
    return desk.render(
        "shedding",
        "Change a rule" if edited else "Load shedding",
        ("Load shedding", done.url) if edited else None,
        rules=rules,
        edited=edited,
        typed=typed,
        drawn={key: _text(value) for key, value in drawn.items()},
        seen=seen,
        preview=preview,
        problem=problem,
        most_hits=MOST_HITS,
        entries=desk.control.history(SHEDDING, limit=RECENT_ENTRIES),
    )


def _touched(desk: Desk) -> dict[str, Any]:
    """Return what the operator edited. The rest follows the rule, whoever has changed it."""
    sent: dict[str, Any] = {key: desk.posted(key) for key in _TEXTS}
    sent["priorities"] = desk.form.getlist("priorities")
    return {
        key: value
        for key, value in sent.items()
        if f"initial-{key}" not in desk.form or _text(value) != desk.posted(f"initial-{key}")
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else " ".join(value)


def _drawn(desk: Desk, rule: Rule | None) -> dict[str, Any]:
    typed: dict[str, Any] = dict.fromkeys(_TEXTS, "")
    if rule is None:
        return {**typed, "breakers": desk.asked("breakers"), "priorities": ["low", "normal"]}
    return {
        **typed,
        "share": values.show_share(rule.share),
        "breakers": ", ".join(rule.breakers),
        "services": ", ".join(rule.services),
        "priorities": rule.priorities,
        "slower_than": values.show_duration(rule.slower_than) if rule.slower_than else "",
        "reason": rule.reason,
    }


def _terms(typed: dict[str, Any], share: str) -> dict[str, Any]:
    if not share:
        raise ConfigError("Give the share of calls to refuse, such as 40%.")
    if not typed["priorities"]:
        raise ConfigError("Tick a priority.")
    given = {key: typed[key] or "*" for key in ("breakers", "services")}
    slower_than = typed["slower_than"] or None
    return read_terms(
        {**given, "share": share, "priorities": typed["priorities"], "slower_than": slower_than}
    )


def _preview(desk: Desk, typed: dict[str, Any]) -> tuple[Preview | None, str]:
    try:
        return desk.control._preview(_terms(typed, typed["share"] or "100%")), ""
    except ConfigError as error:
        return None, str(error)


def _save(desk: Desk, typed: dict[str, Any], touched: dict[str, Any], edited: Rule | None) -> bool:
    def change() -> Rule:
        terms = _terms(typed, typed["share"])
        given = {key: terms[key] for key in terms if key in touched or not edited}
        given |= {"actor": desk.actor, "reason": typed["reason"]}
        if typed["duration"]:
            given["duration"] = typed["duration"]
        return desk.control.reshed(edited.id, **given) if edited else desk.control.shed(**given)

    rule = desk.attempt(change)
    if rule:
        desk.say("success", wording.rule_changed("reshed" if edited else "shed", rule))
        for warning in desk.control._warnings(rule):
            desk.say("warning", warning)
    return bool(rule)
