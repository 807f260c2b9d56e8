"""The commands that propose a policy, and that print the operators' tuning as settings."""

import json
import shlex
from collections.abc import Sequence

from cb_core.circuit.policy import show_field
from cb_core.errors import StoreError
from cb_core.features.history.suggest import Suggestion
from cb_core.operator.cli.invocation import Invocation
from cb_core.operator.exports import as_json
from cb_core.operator.statuses import matching, read_patterns
from cb_core.worker.status import Status


def suggest(cli: Invocation) -> None:
    statuses = sorted(_fresh_statuses(cli), key=lambda status: status.name)
    suggestions = [cli.control.suggest(status.name) for status in statuses]
    if cli.args.json:
        cli.out(as_json(suggestions[0] if cli.has_one_name else suggestions))
        return
    pages = [_page(cli, *pair) for pair in zip(suggestions, statuses, strict=True)]
    cli.out("\n\n".join(pages) or f"No breakers in {cli.control.worker.store}.")


def _page(cli: Invocation, suggestion: Suggestion, status: Status) -> str:
    changes = [
        f"{key}={show_field(key, value)}"
        for key, value in suggestion.fields.items()
        if key not in suggestion.needs_code and value != getattr(status.policy, key)
    ]
    command = shlex.join(["tune", *["--"] * status.name.startswith("-"), status.name, *changes])
    parts = [
        f"{status.name}: {suggestion.summary}",
        cli.tables.suggestion(suggestion, status.policy),
        f"To apply them: {command}" if changes else "",
    ]
    return "\n".join(filter(None, parts))


def export(cli: Invocation) -> None:
    _fresh_statuses(cli)
    view = cli.control.worker.view
    with view.locked():
        tuned = {name: each.tuning for name, each in view.settings.items() if each.tuning}
    # Only text and whole numbers, so that it is both Python and JSON.
    settings = {
        name: {
            key: value if type(value) is int else show_field(key, value)
            for key, value in sorted(tuned[name].items())
        }
        for name in sorted(matching(read_patterns(cli.args.names or "*"), tuned))
    }
    cli.out(json.dumps(settings, indent=4, ensure_ascii=False))
    if not cli.args.json:
        advice = "Merge this into the BREAKERS setting. Once that is deployed, untune them."
        cli.err(advice if settings else "Nothing is tuned.")


def _fresh_statuses(cli: Invocation) -> Sequence[Status]:
    statuses = cli.control.statuses(cli.args.names or "*")
    cli.require_matches(cli.args.names, [status.name for status in statuses])
    if any(status.stale for status in statuses):
        raise StoreError(f"Cannot use {cli.control.worker.store}: it is not answering.")
    return statuses
