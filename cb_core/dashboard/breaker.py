"""The pages about one breaker."""

from typing import Any

from cb_core.circuit import policy
from cb_core.control import wording
from cb_core.dashboard import charts, switching
from cb_core.dashboard.policy_form import PolicyForm, apply_suggested
from cb_core.dashboard.request import DashboardRequest, Forbidden, Redirect, Reply, name_in
from cb_core.errors import ConfigError, StoreError
from cb_core.runtime.status import Status
from cb_core.util.text import clean_name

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
