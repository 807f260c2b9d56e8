"""The pages about one breaker."""

from typing import Any, NamedTuple

from cb_core.circuit import policy
from cb_core.errors import ConfigError, StoreError
from cb_core.operator import wording
from cb_core.operator.dashboard import charts, switching
from cb_core.operator.dashboard.request import DashboardRequest, Forbidden, Redirect, Reply, name_in
from cb_core.operator.statuses import Audit
from cb_core.operator.switches import tuning_conflict
from cb_core.util.text import clean_name
from cb_core.worker.status import Status

# One box for each field of the policy. An empty box leaves the field to code and settings.


class Box(NamedTuple):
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
        defaults = self._request.control.worker.context.defaults.policy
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
            conflict = tuning_conflict(name, tuned) if is_overtaken else ""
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
        request = self._request
        if "undo" in request.form:
            self._undo(breaker, request.posted("undo"))
            return
        if not self._edited:
            request.flash("warning", "No field was edited.")
            return
        untune = [name for name, typed in self._edited.items() if not typed]
        action = "untune" if len(untune) == len(self._edited) else "tune"
        seen = {name: request.posted(f"initial-{name}") for name in self._edited}
        fields, audit = self.edits(), Audit.read(action, **request.signed)
        request.confirm(action, request.control.retune(breaker, audit, fields, untune, seen))

    def _undo(self, breaker: str, field: str) -> None:
        """Untune the one field whose button was pressed, whatever is typed in the others."""
        request = self._request
        audit, seen = Audit.read("untune", **request.signed), request.posted(f"initial-{field}")
        request.confirm(
            "untune", request.control.retune(breaker, audit, {}, [field], {field: seen})
        )
        if rest := [f"{name}={typed}" for name, typed in self._edited.items() if name != field]:
            request.flash("warning", f"Only {field} was changed. Not saved: {', '.join(rest)}.")


def apply_suggested(request: DashboardRequest, breaker: str) -> None:
    """Tune the suggested values that were ticked. Each box sends `field=value`."""
    fields = dict(each.partition("=")[::2] for each in request.form.getlist("suggested"))
    if not fields:
        raise ConfigError("Tick the values to apply.")
    seen = {name: request.posted(f"initial-{name}") for name in fields}
    audit = Audit.read("tune", request.actor, "as suggested")
    request.confirm("tune", request.control.retune(breaker, audit, fields, [], seen))


# The pages about one breaker.

RECENT_ENTRIES = 10
HISTORY_ENTRIES = 500
RANGES = {"1h": ("Hour", 3600), "1d": ("Day", 86400), "30d": ("30 days", 30 * 86400)}


class UnknownBreakerError(Exception):
    """The URL names no breaker, so the operator is sent to the overview."""


def detail(request: DashboardRequest, object_id: str) -> Reply:
    status = _find(request, object_id)
    name, sent = status.name, _form_sent(request)
    form = PolicyForm(request, status, is_sent=sent == "policy")

    def submit() -> None:
        if sent == "switch":
            _switch(request, name)
        elif sent == "inject":
            _inject(request, name)
        elif sent == "apply":
            apply_suggested(request, name)
        else:
            form.save(name)

    if request.is_post and request.attempt(submit):
        return Redirect(request.url("change", name, range=request.param("range")))

    chosen = request.param("range") if request.param("range") in RANGES else "1h"
    past: dict[str, Any] = dict.fromkeys(("entries", "charts", "suggestion"))
    past |= {"failures": [], "trouble": ""}
    try:
        if not status.stale:
            control, seconds = request.control, RANGES[chosen][1]
            past["entries"] = control.history(name, limit=RECENT_ENTRIES)
            past["failures"] = control.failures(name)
            past["report"] = next(iter(control.report(name, period=seconds)), None)
            past["charts"] = charts.charts(*control.series(name, seconds))
            if not request.is_live:  # It reads weeks of history, and a refresh does not show it.
                past["suggestion"] = control.suggest(name)
    except StoreError as error:
        past["trouble"] = str(error)
    return request.render(
        "detail",
        name,
        status=status,
        rules=[rule for rule in request.control.cached_rules() if rule.covers(name)],
        stale=wording.staleness([status]),
        ranges=RANGES,
        chosen=chosen,
        typed=lambda in_form, field: request.posted(field) if in_form == sent else "",
        may_inject=request.may["change"] and _may_inject(request),
        switches=switching.all_switches(status),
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


def _switch(request: DashboardRequest, name: str) -> None:
    if "unshed" in request.form:
        switching.end_rule(request)
    elif request.posted("action") == "uninject":
        request.confirm("uninject", request.control.uninject(name, **request.signed))
    else:
        switching.switch(request, request.posted("action"), [name])


def _may_inject(request: DashboardRequest) -> bool:
    # In this order, a project that has no rehearsals is never asked about their permission.
    return request.control.is_injection_allowed() and request.may_inject()


def _inject(request: DashboardRequest, name: str) -> None:
    if not _may_inject(request):
        raise Forbidden
    given: dict[str, Any] = {key: request.posted(key) for key in ("error", "latency", "duration")}
    share = request.posted("share") or 1
    request.confirm("inject", request.control.inject(name, **given, share=share, **request.signed))


def history(request: DashboardRequest, object_id: str) -> Reply:
    name = _name(object_id)
    operators_only = request.param("only") == "operators"
    entries = request.control.history(name, limit=HISTORY_ENTRIES, operators_only=operators_only)
    return request.render(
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
        if request.control.status(name) is not None:
            raise ConfigError(f"The breaker {name!r} is already listed.")
        request.confirm("add", request.control.add(name, **request.signed, **fields))

    if any(map(request.posted, policy.FIELDS)) and request.is_post:
        request.require("change")  # Tuning applies to any code that comes to use the name.
    if request.is_post and request.attempt(submit):
        url = request.url("change", clean_name(request.posted("name")))
        return Redirect(url if request.may["view"] else request.url("add"))
    return request.render("add", "Add circuit breaker", form=form)


def remove(request: DashboardRequest, object_id: str) -> Reply:
    request.require("change")  # Removing ends a forced mode.
    status = _find(request, object_id)
    name = status.name
    if request.is_post and request.attempt(request.control.remove, name, **request.signed):
        request.confirm("remove", [name])
        return Redirect(request.url("changelist"))
    parent = (name, request.url("change", name))
    return request.render("remove", f"Remove {name}?", parent, status=status)


def _name(object_id: str) -> str:
    try:
        return clean_name(name_in(object_id))
    except ConfigError as error:
        raise UnknownBreakerError(error) from None


def _find(request: DashboardRequest, object_id: str) -> Status:
    name = _name(object_id)
    if (status := request.control.status(name)) is None:
        request.control.rules()  # It raises if the store is down, and so could not tell.
        raise UnknownBreakerError(f"There is no breaker named {name!r}. It may have been removed.")
    return status
