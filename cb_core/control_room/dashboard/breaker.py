"""The pages about one breaker, and the switches that the overview shares with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.errors import ConfigError, StoreError
from cb_core.features.history import control_room as history_room
from cb_core.features.rehearsals import control_room as rehearsals
from cb_core.features.shedding import control_room as shedding
from cb_core.features.shedding.operations import known_rules
from cb_core.fleet.settings import Mode
from cb_core.operator import journal, switches, wording
from cb_core.operator.journal import Audit
from cb_core.operator.request import DashboardRequest, Redirect, Reply, name_in, render
from cb_core.util.text import REQUEST_QUEUE, clean_name
from cb_core.worker.status import Status

RECENT_ENTRIES = 10
HISTORY_ENTRIES = 500
RANGES = {"1h": ("Hour", 3600), "1d": ("Day", 86400), "30d": ("30 days", 30 * 86400)}
SWITCHES = {**wording.SWITCHES, wording.ENFORCE.action: wording.ENFORCE}


class UnknownBreakerError(Exception):
    """The URL names no breaker, so the operator is sent to the overview."""


class Box(NamedTuple):
    """One field of the policy. An empty box leaves the field to code and settings."""

    name: str
    help: str
    declared: str
    source: str  # Empty if the value is built in.
    tuned: str  # In the store now.
    typed: str
    error: str
    conflict: str


class PolicyForm:
    """Only what this operator edited is saved, and not if another has changed the same field."""

    def __init__(self, request: DashboardRequest, status: Status | None, *, is_sent: bool) -> None:
        self._request = request
        self._status = status
        self._errors: dict[str, str] = {}
        self._edited: dict[str, str] = {}
        for name in policy.FIELDS if is_sent else ():
            if request.posted(name) != request.posted(f"initial-{name}"):
                self._edited[name] = request.posted(name)

    @property
    def boxes(self) -> list[Box]:
        status, boxes = self._status, []
        defaults = self._request.operator.worker.context.defaults.policy
        for name, field in policy.FIELDS.items():
            if status:
                declared, source = wording.untuned_value(status, name)
            else:
                declared = policy.show_field(name, getattr(policy.running_policy(defaults), name))
                source = "defaults" if name in defaults else ""
            tuned = ""
            if status and name in status.tuned:
                tuned = policy.show_field(name, getattr(status.policy, name))
            typed, error = self._edited.get(name, tuned), self._errors.get(name, "")
            # The form now goes by the present tuning, so each change must be shown, whatever else
            # was wrong with it.
            seen = self._request.posted(f"initial-{name}")
            is_overtaken = name in self._edited and tuned not in (seen, typed)
            conflict = switches.tuning_conflict(name, tuned) if is_overtaken else ""
            boxes.append(Box(name, field.help, declared, source, tuned, typed, error, conflict))
        return boxes

    def edits(self) -> dict[str, str]:
        """Return the fields to tune, or raise `ConfigError` with every mistake in them."""
        fields = {name: typed for name, typed in self._edited.items() if typed}
        for name, typed in fields.items():
            try:
                policy.read_fields({name: typed})
            except ConfigError as error:
                self._errors[name] = str(error)
        if self._errors:
            raise ConfigError(" ".join(self._errors.values()))
        return fields

    def save(self, breaker: str) -> None:
        request, edited = self._request, self._edited
        if "undo" in request.form:  # Of one field, whatever is typed in the others.
            field = request.posted("undo")
            _retune(request, breaker, {}, [field], request.posted("reason"))
            if rest := [f"{name}={typed}" for name, typed in edited.items() if name != field]:
                request.flash("warning", f"Only {field} was changed. Not saved: {', '.join(rest)}.")
        elif edited:
            untune = [name for name, typed in edited.items() if not typed]
            _retune(request, breaker, self.edits(), untune, request.posted("reason"))
        else:
            request.flash("warning", "No field was edited.")


def _apply_suggested(request: DashboardRequest, breaker: str) -> None:
    """Tune the suggested values that were ticked. Each box sends `field=value`."""
    fields = dict(each.partition("=")[::2] for each in request.form.getlist("suggested"))
    if not fields:
        raise ConfigError("Tick the values to apply.")
    _retune(request, breaker, fields, [], "as suggested")


def _retune(
    request: DashboardRequest, breaker: str, tune: dict[str, str], untune: list[str], reason: str
) -> None:
    audit = Audit.read("tune" if tune else "untune", request.actor, reason)
    seen = {name: request.posted(f"initial-{name}") for name in (*tune, *untune)}
    names = switches.retune(request.operator, breaker, audit, tune, untune, seen)
    request.confirm(audit.action, names)


def switch(request: DashboardRequest, action: str, names: Sequence[str]) -> None:
    chosen, duration = SWITCHES.get(action), request.posted("duration")
    if chosen is None:
        raise ConfigError("Choose a switch.")
    if not names:
        raise ConfigError("Tick the breakers to switch.")
    names = list(map(clean_name, names))  # It refuses a pattern: the operator saw only these.
    if chosen is wording.ENFORCE:
        done = _enforce(request, names)
    else:
        options = {"duration": duration} if duration and chosen.timed else {}
        done = getattr(switches, action)(request.operator, names, **request.signed, **options)
    after = request.operator.statuses(done) if action in ("enforce", "release") else []
    if overridden := wording.still_overridden(after):
        done = [status.name for status in after if status.mode is Mode.AUTO]
        request.flash("warning", overridden)
    if done:
        request.confirm(action, done)
    if duration and not chosen.timed:
        request.flash("warning", f"{chosen.label} takes no duration, so that was left out.")


def _enforce(request: DashboardRequest, names: Sequence[str]) -> list[str]:
    """Shadow mode comes from an operator's switch, from the policy, or from both."""
    statuses = request.operator.statuses(names)
    if switched := [s.name for s in statuses if s.mode is Mode.SHADOW and s.mode_actor]:
        switches.release(request.operator, switched, **request.signed)
    return switches.tune(request.operator, names, **request.signed, shadow=False)


def _is_shadow_by_policy(status: Status) -> bool:
    return status.mode is Mode.SHADOW and not status.mode_actor


def main_switch(status: Status) -> wording.Switch:
    """Return the switch for a row of the overview. The breaker's page has them all."""
    if status.mode_actor:
        return SWITCHES["release"]
    if _is_shadow_by_policy(status):
        return wording.ENFORCE
    if status.name == REQUEST_QUEUE:
        return SWITCHES["force_close"]
    if status.state is not State.CLOSED or wording.dissent(status):
        return SWITCHES["reset"]
    return SWITCHES["force_open"]


def _all_switches(status: Status) -> list[wording.Switch]:
    """Return the switches for a breaker's page."""
    usual = list(wording.SWITCHES.values())
    if status.name == REQUEST_QUEUE:
        usual.remove(SWITCHES["force_open"])
    if not status.policy.shadow:
        return usual
    if not _is_shadow_by_policy(status):
        return [*usual, wording.ENFORCE]
    return [wording.ENFORCE, *(each for each in usual if each.action != "release")]


def detail(request: DashboardRequest, object_id: str) -> Reply:
    status = _find(request, object_id)
    operator, name, sent = request.operator, status.name, _form_sent(request)
    form = PolicyForm(request, status, is_sent=sent == "policy")

    def submit() -> None:
        if "unshed" in request.form:
            shedding.end_rule(request)
        elif request.posted("action") == "uninject":
            rehearsals.end(request, name)
        elif sent == "switch":
            switch(request, request.posted("action"), [name])
        elif sent == "inject":
            rehearsals.begin(request, name)
        elif sent == "apply":
            _apply_suggested(request, name)
        else:
            form.save(name)

    if request.is_post and request.attempt(submit):
        return Redirect(request.url("change", name, range=request.param("range")))

    chosen = request.param("range") if request.param("range") in RANGES else "1h"
    past: dict[str, Any] = dict.fromkeys(("entries", "charts", "suggestion", "failures", "trouble"))
    try:
        if not status.stale:
            past["entries"] = journal.history(operator, name, limit=RECENT_ENTRIES)
            past |= history_room.of_breaker(request, name, RANGES[chosen][1])
    except StoreError as error:
        past["trouble"] = str(error)
    return render(
        "detail",
        name,
        status=status,
        rules=[rule for rule in known_rules(operator.worker) if rule.covers(name)],
        stale=wording.staleness([status]),
        ranges=RANGES,
        chosen=chosen,
        typed=lambda in_form, field: request.posted(field) if in_form == sent else "",
        switches=_all_switches(status),
        form=form,
        **past,
    )


def _form_sent(request: DashboardRequest) -> str | None:
    """Tell which of the forms on a breaker's page this request sends."""
    if not request.is_post:
        return None
    if "action" in request.form or "unshed" in request.form:
        return "switch"
    return next((button for button in ("inject", "apply") if button in request.form), "policy")


def history(request: DashboardRequest, object_id: str) -> Reply:
    name = _name(object_id)
    operators_only = request.param("only") == "operators"
    entries = journal.history(
        request.operator, name, limit=HISTORY_ENTRIES, operators_only=operators_only
    )
    return render(
        "history",
        f"History of {name}",
        (name, request.url("change", name)),
        entries=entries,
        limit=HISTORY_ENTRIES,
        operators_only=operators_only,
    )


def add(request: DashboardRequest) -> Reply:
    form = PolicyForm(request, None, is_sent=request.is_post)

    def submit() -> None:
        name, fields = clean_name(request.posted("name")), form.edits()
        if request.operator.status(name) is not None:
            raise ConfigError(f"The breaker {name!r} is already listed.")
        request.confirm("add", switches.add(request.operator, name, **request.signed, **fields))

    if any(map(request.posted, policy.FIELDS)) and request.is_post:
        request.require("change")  # Tuning applies to any code that comes to use the name.
    if request.is_post and request.attempt(submit):
        url = request.url("change", clean_name(request.posted("name")))
        return Redirect(url if request.may["view"] else request.url("add"))
    return render("add", "Add circuit breaker", form=form)


def remove(request: DashboardRequest, object_id: str) -> Reply:
    request.require("change")  # Removing ends a forced mode.
    status = _find(request, object_id)
    name = status.name
    if request.is_post and request.attempt(
        switches.remove, request.operator, name, **request.signed
    ):
        request.confirm("remove", [name])
        return Redirect(request.url("changelist"))
    parent = (name, request.url("change", name))
    return render("remove", f"Remove {name}?", parent, status=status)


def _name(object_id: str) -> str:
    try:
        return clean_name(name_in(object_id))
    except ConfigError as error:
        raise UnknownBreakerError(error) from None


def _find(request: DashboardRequest, object_id: str) -> Status:
    name = _name(object_id)
    if (status := request.operator.status(name)) is None:
        # This raises if the store is down, and so could not tell.
        request.operator.worker.sync.run(lambda: None, briefly=True)
        raise UnknownBreakerError(f"There is no breaker named {name!r}. It may have been removed.")
    return status
