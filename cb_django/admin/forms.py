"""The admin's forms. The core checks every value, so their messages are the same as everywhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django import forms

from cb_core import ConfigError, Policy, Status, policy, values
from cb_core.text import MAX_NOTE, clean_name, clean_note


class Checked(forms.CharField):
    """Text that one of the core's readers must accept. It is passed on as it was typed."""

    def __init__(self, check: Callable[[str], object], placeholder: str = "", **kwargs: Any):
        attrs = {"placeholder": placeholder, "autocomplete": "off"}
        super().__init__(**{"required": False, "widget": forms.TextInput(attrs), **kwargs})
        self._check = check

    def validate(self, value: Any) -> None:
        super().validate(value)
        try:
            if value:
                self._check(value)
        except ConfigError as error:
            raise forms.ValidationError(str(error)) from None


class ReasonForm(forms.Form):
    reason = Checked(partial(clean_note, "reason"), "kept in the history", max_length=MAX_NOTE)

    def complaints(self) -> str:
        return " ".join(str(error) for errors in self.errors.values() for error in errors)


class SwitchForm(ReasonForm):
    duration = Checked(
        lambda text: values.read("duration", text, values.duration), "until released, or e.g. 15m"
    )


class PolicyForm(ReasonForm):
    """One box per field. An empty box leaves the field to code and settings."""

    def __init__(self, data: Any = None, *, status: Status | None = None) -> None:
        super().__init__(data, auto_id="policy_%s")
        declared = status.declared if status else Policy()
        for name, field in policy.FIELDS.items():
            tuned = status is not None and name in status.tuned
            self.fields[name] = Checked(
                partial(_check_field, name),
                policy.show_field(name, getattr(declared, name)) if status else "",
                label=name,
                help_text=field.help,
                initial=policy.show_field(name, getattr(status.policy, name))
                if status and tuned
                else "",
                # Only what this operator edited is saved, whatever another did meanwhile.
                show_hidden_initial=True,
            )
        self.rows = [
            (self[name], policy.show_field(name, getattr(declared, name))) for name in policy.FIELDS
        ]

    def edits(self) -> tuple[dict[str, str], list[str]]:
        """Return the fields to tune, and those that were emptied."""
        edited = {name: self.cleaned_data[name] for name in policy.FIELDS}
        edited = {name: text for name, text in edited.items() if name in self.changed_data}
        return {k: v for k, v in edited.items() if v}, [k for k, v in edited.items() if not v]


class AddForm(PolicyForm):
    name = Checked(
        clean_name,
        required=True,
        help_text="As the code names it. A host's breaker is named like api.example.com:443.",
    )


def _check_field(name: str, text: str) -> None:
    policy.read_fields({name: text})
