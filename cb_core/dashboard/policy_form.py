"""One box for each field of the policy. An empty box leaves the field to code and settings."""

from typing import NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.policy import Policy
from cb_core.control import wording
from cb_core.dashboard.request import Desk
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

    def __init__(self, desk: Desk, status: Status | None, *, is_sent: bool) -> None:
        self._desk = desk
        self._status = status
        self._errors: dict[str, str] = {}
        self._edited: dict[str, str] = {}
        for name in policy.FIELDS if is_sent else ():
            typed = "" if desk.posted("undo") == name else desk.posted(name)
            if typed != desk.posted(f"initial-{name}"):
                self._edited[name] = typed

    @property
    def boxes(self) -> list[Box]:
        status, boxes = self._status, []
        for name, field in policy.FIELDS.items():
            declared = policy.show_field(
                name, getattr(status.declared if status else Policy(), name)
            )
            tuned = ""
            if status and name in status.tuned:
                tuned = policy.show_field(name, getattr(status.policy, name))
            source = wording.source(status, name) if status else "built in"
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

    def save(self) -> bool:
        desk, status = self._desk, self._status
        if not (status and self._edited):
            desk.say("warning", "No field was edited.")
            return True
        untune = [name for name, typed in self._edited.items() if not typed]
        action = "untune" if len(untune) == len(self._edited) else "tune"
        seen = {name: desk.posted(f"initial-{name}") for name in self._edited}
        reason = desk.posted("reason")
        names = desk.attempt(
            lambda: desk.control._retune(
                status.name, action, self.edits(), untune, desk.actor, reason, seen
            )
        )
        if names:
            desk.confirm(action, names, reason)
        return bool(names)
