"""One box for each field of the policy. An empty box leaves the field to code and settings."""

from typing import NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.policy import Policy
from cb_core.control.statuses import Audit
from cb_core.dashboard.request import DashboardRequest
from cb_core.errors import ConfigError
from cb_core.runtime.status import Status


class Box(NamedTuple):
    name: str
    help: str
    declared: str
    source: str
    tuned: str  # In the store now.
    typed: str
    error: str


class PolicyForm:
    """Only what this operator edited is saved, and not if another has changed the same field."""

    def __init__(self, request: DashboardRequest, status: Status | None, *, is_sent: bool) -> None:
        self._request = request
        self._status = status
        self._errors: dict[str, str] = {}
        self._edited: dict[str, str] = {}
        for name in policy.FIELDS if is_sent else ():
            typed = "" if request.posted("undo") == name else request.posted(name)
            if typed != request.posted(f"initial-{name}"):
                self._edited[name] = typed

    @property
    def boxes(self) -> list[Box]:
        status, boxes = self._status, []
        in_code = status.declared if status else Policy()
        for name, field in policy.FIELDS.items():
            declared = policy.show_field(name, getattr(in_code, name))
            tuned = ""
            if status and name in status.tuned:
                tuned = policy.show_field(name, getattr(status.policy, name))
            source = (status.sources if status else {}).get(name, "built in")
            typed, error = self._edited.get(name, tuned), self._errors.get(name, "")
            boxes.append(Box(name, field.help, declared, source, tuned, typed, error))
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
        if not self._edited:
            request.flash("warning", "No field was edited.")
            return
        untune = [name for name, typed in self._edited.items() if not typed]
        action = "untune" if len(untune) == len(self._edited) else "tune"
        seen = {name: request.posted(f"initial-{name}") for name in self._edited}
        fields, audit = self.edits(), Audit.read(action, **request.signed)
        request.confirm(action, request.control.retune(breaker, audit, fields, untune, seen))
