"""One box for each field of the policy. An empty box leaves the field to code and settings."""

from typing import NamedTuple

from cb_core.circuit import policy
from cb_core.control import wording
from cb_core.control.statuses import Audit
from cb_core.control.switches import tuning_conflict
from cb_core.dashboard.request import DashboardRequest
from cb_core.errors import ConfigError
from cb_core.runtime.status import Status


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
