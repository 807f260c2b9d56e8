"""Keep a rule for every breaker from shedding the project's cache, mail and replicas.

Shedding a cache or a replica moves its load to the primary database, and shedding mail loses the
reports of the very overload.
"""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed

from cb_core import ConfigError
from cb_core.features.shedding.rules import shed_only_by_name
from cb_django import cache, conf, mail

_SETTINGS = ("CACHES", "DATABASES", "EMAIL_BACKEND", "MAILERS", conf.SETTING)


def install() -> None:
    _list_backends()
    setting_changed.connect(_on_setting_changed)


def _list_backends() -> None:
    names = {f"db/{alias.casefold()}" for alias in settings.DATABASES if alias != "default"}
    for params in cache._protected_caches().values():
        with suppress(ConfigError):  # The system check reports it.
            names.add(cache._breaker_name(params.get("LOCATION", ""), params))
    for options in mail.protected_mailers():
        with suppress(ConfigError):
            name = mail.read_options(options).breaker
            names |= {name, f"{name}/*"}
    shed_only_by_name.clear()
    shed_only_by_name.update(names)


def _on_setting_changed(setting: str, **kwargs: Any) -> None:
    if setting in _SETTINGS:
        _list_backends()
