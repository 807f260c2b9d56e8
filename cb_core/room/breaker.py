"""The admin's pages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from django.contrib import messages
from django.contrib.admin.utils import unquote
from django.core.paginator import Paginator
from django.http import HttpResponse, HttpResponseRedirect

from cb_core import ConfigError, HistoryEntry, Mode, State, Status, StoreError, values, wording
from cb_core.text import clean_name
from cb_django import breakers
from cb_django.admin.forms import AddForm, PolicyForm, ReasonForm, SwitchForm
from cb_django.admin.page import Page

PER_PAGE = 100
RECENT_ENTRIES = 10
HISTORY_ENTRIES = 500


def overview(page: Page) -> HttpResponse:
    page.require("view")
    request = page.request
    form = SwitchForm(request.POST or None)
    selected = request.POST.getlist("_selected_action")
    if request.method == "POST":
        # A row's button names its own breaker; the bar above the table takes the ticked ones.
        action, _, name = request.POST.get("row", "").partition(":")
        if not name:
            action = request.POST.get("action", "")
        if _switch(page, form, action, [name] if name else selected):
            return HttpResponseRedirect(request.get_full_path())

    everything = breakers.control.statuses()
    words = request.GET.get("q", "").casefold().split()
    found = [
        status
        for status in everything
        if all(word in f"{status.name} {status.last_error or ''}".casefold() for word in words)
    ]
    filters = [
        _filter(page, "state", wording.STATES, found),
        _filter(page, "mode", wording.MODES, found),
    ]
    for key in ("state", "mode"):
        if wanted := request.GET.get(key, "").strip().casefold():
            found = [status for status in found if getattr(status, key) == wanted]
    shown = Paginator(found, PER_PAGE).get_page(request.GET.get("p"))
    return page.render(
        "overview",
        "Circuit breakers",
        rows=[_row(page, status) for status in shown],
        shown=shown,
        total=len(everything),
        stale=wording.staleness(everything),
        filters=filters,
        form=form,
        selected=selected,
        switches=wording.SWITCHES.values(),
    )


def detail(page: Page, object_id: str) -> HttpResponse:
    page.require("view")
    request = page.request
    status = _find(page, object_id)
    if status is None:
        return HttpResponseRedirect(page.url("changelist"))
    posted = request.POST if request.method == "POST" else None
    switching = posted is not None and "action" in posted
    switch_form = SwitchForm(posted if switching else None)
    policy_form = PolicyForm(None if switching else posted, status=status)
    if posted is not None and (
        _switch(page, switch_form, request.POST["action"], [status.name])
        if switching
        else _save_policy(page, policy_form, status.name)
    ):
        return HttpResponseRedirect(request.path)
    recent = [] if status.stale else breakers.control.history(status.name, limit=RECENT_ENTRIES)
    return page.render(
        "detail",
        status.name,
        row=_row(page, status),
        window=values.show_duration(status.policy.window),
        workers=[
            {
                "worker": worker,
                "state": wording.STATES[worker.state],
                "age": wording.span(worker.age),
            }
            for worker in status.workers
        ],
        stale=wording.staleness([status]),
        entries=_entries(recent),
        form=switch_form,
        policy_form=policy_form,
        switches=wording.SWITCHES.values(),
        history_url=page.url("history", status.name),
        remove_url=page.url("delete", status.name),
    )


def history(page: Page, object_id: str) -> HttpResponse:
    page.require("view")
    name = _name(page, object_id)
    if name is None:
        return HttpResponseRedirect(page.url("changelist"))
    operators_only = page.request.GET.get("only") == "operators"
    entries = breakers.control.history(name, limit=HISTORY_ENTRIES, operators_only=operators_only)
    return page.render(
        "history",
        f"History of {name}",
        parent={"name": name, "url": page.url("change", name)},
        entries=_entries(entries),
        limit=HISTORY_ENTRIES,
        operators_only=operators_only,
    )


def add(page: Page) -> HttpResponse:
    page.require("add")
    form = AddForm(page.request.POST if page.request.method == "POST" else None)
    if form.is_valid():
        name, reason = clean_name(form.cleaned_data["name"]), form.cleaned_data["reason"]
        fields, _ = form.edits()
        if fields:  # Tuning binds any code that comes to use the name.
            page.require("change")
        if breakers.control.status(name) is not None:
            form.add_error("name", f"The breaker {name!r} is already listed.")
        else:
            breakers.control.add(name, actor=page.actor, reason=reason, **fields)
            page.confirm("add", [name], reason)
            return HttpResponseRedirect(page.url("change", name) if page.may["view"] else "./")
    return page.render("add", "Add circuit breaker", policy_form=form)


def remove(page: Page, object_id: str) -> HttpResponse:
    page.require("delete")
    page.require("change")  # Removing ends a forced mode.
    status = _find(page, object_id)
    if status is None:
        return HttpResponseRedirect(page.url("changelist"))
    form = ReasonForm(page.request.POST if page.request.method == "POST" else None)
    if form.is_valid():
        reason = form.cleaned_data["reason"]
        names = breakers.control.remove(status.name, actor=page.actor, reason=reason)
        page.confirm("remove", names, reason)
        return HttpResponseRedirect(page.url("changelist"))
    row = _row(page, status)
    parent = {"name": status.name, "url": row["url"]}
    return page.render("remove", f"Remove {status.name}?", row=row, parent=parent, form=form)


def _switch(page: Page, form: SwitchForm, action: str, names: Sequence[str]) -> bool:
    page.require("change")
    switch = wording.SWITCHES.get(action)
    if switch is None:
        problem = "Choose a switch."
    elif not names:
        problem = "Tick the breakers to switch."
    elif not form.is_valid():
        problem = form.complaints()
    elif form.cleaned_data["duration"] and not switch.timed:
        problem = f"{switch.label} takes no duration."
    else:
        reason, duration = form.cleaned_data["reason"], form.cleaned_data["duration"]
        options = {"duration": duration} if duration else {}
        try:
            # clean_name refuses a pattern: the operator has seen only these names.
            changed = getattr(breakers.control, action)(
                [clean_name(name) for name in names], actor=page.actor, reason=reason, **options
            )
        except ConfigError as error:
            problem = str(error)
        except StoreError as error:
            messages.error(page.request, f"The switch was not confirmed. {error}")
            return False
        else:
            page.confirm(action, changed, reason)
            return True
    messages.error(page.request, f"{problem} Nothing was changed.")
    return False


def _save_policy(page: Page, form: PolicyForm, name: str) -> bool:
    page.require("change")
    if not form.is_valid():
        messages.error(page.request, f"{form.complaints()} Nothing was changed.")
        return False
    tune, untune = form.edits()
    if not tune and not untune:
        messages.info(page.request, "No field was edited.")
        return True
    action, reason = "tune" if tune else "untune", form.cleaned_data["reason"]
    try:
        breakers.control._retune(name, action, tune, untune, page.actor, reason)
    except ConfigError as error:
        messages.error(page.request, f"{error} Nothing was changed.")
        return False
    except StoreError as error:
        messages.error(page.request, f"The policy was not confirmed. {error}")
        return False
    page.confirm(action, [name], reason)
    return True


def _name(page: Page, object_id: str) -> str | None:
    try:
        return clean_name(unquote(object_id))
    except ConfigError as error:
        messages.warning(page.request, str(error))
        return None


def _find(page: Page, object_id: str) -> Status | None:
    name = _name(page, object_id)
    status = None if name is None else breakers.control.status(name)
    if name is not None and status is None:
        messages.warning(page.request, f"There is no breaker named {name!r}.")
    return status


def _row(page: Page, status: Status) -> dict[str, Any]:
    # The switches that an operator is most likely to want; the breaker's page has them all.
    actions = [] if status.mode is Mode.FORCED_OPEN else ["force_open"]
    if status.mode is not Mode.AUTO:
        actions.append("release")
    elif status.state is not State.CLOSED or wording.dissent(status):
        actions += ["force_close", "reset"]
    return {
        "status": status,
        "url": page.url("change", status.name),
        "state": wording.STATES[status.state],
        "mode": wording.MODES[status.mode],
        "summary": wording.summary(status),
        "workers": wording.workers(status),
        "dissent": wording.dissent(status),
        "override": wording.override(status),
        "next_probe": wording.next_probe(status),
        "traffic": wording.traffic(status),
        "slots": wording.slots(status),
        "switches": [wording.SWITCHES[action] for action in actions],
    }


def _filter(
    page: Page, key: str, labels: Mapping[Any, str], statuses: Sequence[Status]
) -> dict[str, Any]:
    counts = Counter(getattr(status, key) for status in statuses)
    counts[""] = len(statuses)
    chosen = page.request.GET.get(key, "").strip().casefold()

    def link(value: str) -> str:
        query = page.request.GET.copy()
        query.pop("p", None)
        query.setlist(key, [value] if value else [])
        return f"?{query.urlencode()}"

    choices = [
        {"label": label, "count": counts[value], "url": link(value), "chosen": value == chosen}
        for value, label in {"": "All", **labels}.items()
    ]
    return {"key": key, "chosen": chosen, "choices": choices}


def _entries(entries: Sequence[HistoryEntry]) -> list[dict[str, Any]]:
    return [
        {
            "entry": entry,
            "what": wording.ACTIONS.get(entry.action, entry.action),
            "author": wording.author(entry),
            "details": wording.details(entry),
        }
        for entry in entries
    ]
