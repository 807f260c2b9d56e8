"""Refuse config that would be ignored, because of its name or because it comes too late."""

from collections.abc import Mapping
from typing import Any

from flask import Flask, request_started

from cb_core import ConfigError
from cb_core.registry.deferred import SETTINGS, misnamed

PREFIX = "CIRCUIT_BREAKERS_"
EXTRA = ("ROUTES", "OUTGOING", "MONITOR_TOKEN")  # Besides the arguments of `Registry`.
_AS_READ = "breakerboard.config"  # In the app's extensions.


def watch(app: Flask) -> None:
    """Check the config that `init_app` reads now, and again at the first request."""
    app.extensions[_AS_READ] = _ours(app)
    request_started.connect(refuse_late_changes, app)


def refuse_late_changes(app: Flask, **extra: Any) -> None:
    then, now = app.extensions[_AS_READ], _ours(app)
    for key in sorted(then.keys() | now.keys()):
        if then.get(key) != now.get(key):
            raise ConfigError(
                f"{PREFIX}{key.upper()} was set after the breakers had read the config, so it "
                "would do nothing. Set it before CircuitBreakers(app) or init_app(app)."
            )
    request_started.disconnect(refuse_late_changes, app)


def _ours(app: Flask) -> dict[str, Any]:
    """Return a copy of our settings, by their keys in lower case."""
    names = {name for name in app.config if name.upper().startswith(PREFIX)}
    ours = {
        name[len(PREFIX) :].lower(): _copied(app.config[name])
        for name in names
        if app.config[name] not in (None, "")
    }
    others = {name: value for name, value in app.config.items() if name not in names}
    for name, key in misnamed(others, (*SETTINGS, *EXTRA), ours):
        raise ConfigError(f"{name} is not read. Set {PREFIX}{key} instead.")
    return ours


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, leave a Redis client or a function as it is."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
