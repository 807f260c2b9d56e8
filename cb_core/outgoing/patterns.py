"""The `OUTGOING` setting: which breaker a request belongs to, by its host."""

import re
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, cast

from cb_core.errors import ConfigError
from cb_core.outgoing.protection import OPTIONS, Breakers, Protection, remember
from cb_core.outgoing.request import Request, clean_host
from cb_core.util import values
from cb_core.util.text import clean_name, matches, quoted

_PATTERN = re.compile(r"(\[[\da-f:.*]+]|[\w.*-]+)(?:\s*:\s*([\d*]{1,5}))?")
NO_MATCH: Any = object()
# Taken as a name, each of these would put all of a pattern's hosts behind one enforcing breaker.
_OFF = ("off", "none", "null", "false", "no", "disabled")
_ON = ("on", "true", "yes", "enabled", "auto", "enforce")

# A wildcard leaves telemetry and credential lookups alone. Refusing them would hide an outage or
# widen it, and some lookups fail by design. These modules send them, to any host.
_SUPPORT_MODULES = (
    "opentelemetry.exporter.",
    "sentry_sdk.transport",
    "botocore.credentials",
    "aiobotocore.credentials",
    "google.auth.compute_engine.",
    "google.oauth2.",
    "azure.identity.",
)
_SUPPORT_DEPTH = 25  # The most frames that lie between one of those and our hook.
_METADATA_HOSTS = {
    *("169.254.169.254", "169.254.170.2", "169.254.170.23", "[fd00:ec2::254]", "[fd00:ec2::23]"),
    "metadata.google.internal",
}


class Outgoing:
    def __init__(self, breakers: Breakers, given: object) -> None:
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"OUTGOING must be a dict of hosts and breakers, not {type(given).__name__}."
            )
        # Tells whether it is meant for this caller. A process may have several Flask apps.
        self.applies: Callable[[], bool] | None = None
        self.known: dict[object, Protection] = {}  # By origin, where a pattern names the host.
        self._caught: dict[object, Protection] = {}  # And where a wildcard fits it.
        self._patterns: dict[str, Protection | None] = {}
        for pattern, target in given.items():
            try:
                address = _pattern(pattern)
                self._add(address, _protection(breakers, target, _is_one_host(address)))
            except ConfigError as error:
                raise ConfigError(f"{error} (in OUTGOING, for {_shown(pattern)})") from None

    def declare(self, breakers: Breakers) -> None:
        for protection in filter(None, self._patterns.values()):
            protection.declare(breakers)

    def _add(self, pattern: str, protection: Protection | None) -> None:
        for earlier in self._patterns:
            if matches(earlier, pattern):
                shown = earlier.removesuffix(":*")
                raise ConfigError(
                    f"It can never match, since {shown!r} comes before it. Put it first."
                )
        self._patterns[pattern] = protection

    def find(self, request: Request) -> Protection | None:
        """Return the first fit's protection, None if it is to have none, or `NO_MATCH`."""
        is_support = _is_sent_by_support_module()
        if not is_support and (caught := self._caught.get(request.origin)):
            return caught
        host, port = request.address
        if not host:
            return None
        is_passed_over = False
        for pattern, protection in self._patterns.items():
            if not matches(pattern, f"{host}:{port}"):
                continue
            if protection is None:
                return None
            is_named = _is_one_host(pattern)
            if is_named or not (is_support or host in _METADATA_HOSTS):
                if not is_passed_over:  # Or the program's own requests would find it too.
                    cache = self.known if is_named else self._caught
                    remember(cache, request, request.origin, protection)
                return protection
            is_passed_over = True
        return cast(None, NO_MATCH)


def _is_sent_by_support_module() -> bool:
    frame: FrameType | None = sys._getframe()
    for _ in range(_SUPPORT_DEPTH):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(_SUPPORT_MODULES):
            return True
        frame = frame.f_back
    return False


def _is_one_host(pattern: str) -> bool:
    return "*" not in pattern.rpartition(":")[0]


def _pattern(given: object) -> str:
    """Return it as `host:port`."""
    text = given.strip().casefold() if isinstance(given, str) else ""
    if any(char in text for char in "/@?#"):
        raise ConfigError("A pattern has no scheme, user or path. Give only the host.")
    found = _PATTERN.fullmatch(text) if len(text) < 300 else None
    if not (found and found[1].strip(".")):
        raise ConfigError(
            "A pattern is one host, such as api.example.com, *.example.com:8443 or [::1]."
        )
    host, port = found[1], found[2] or "*"
    if host.startswith("."):
        raise ConfigError(f"For its subdomains, write *{host}.")
    if port.isdecimal() and not 0 < int(port) < 2**16:
        raise ConfigError("A port is from 1 to 65535.")
    return f"{clean_host(host)}:{int(port) if port.isdecimal() else port}"


def _shown(pattern: object) -> str:
    """Leave out what may be a password, a path or a query."""
    if not isinstance(pattern, str):
        return quoted(pattern)
    return quoted(re.split("[/?#]", pattern.rpartition("@")[2].split("://")[-1])[0])


def _protection(breakers: Breakers, target: object, is_one_host: bool) -> Protection | None:
    word = str(target).strip().casefold() if isinstance(target, str | bool | None) else None
    if word in _OFF:
        return None
    if word in _ON:
        raise ConfigError(
            f"{quoted(target)} is not a breaker's name. For a breaker for each host, give {{}}."
        )
    if word == "shadow":
        target = {"shadow": True}
    if not isinstance(target, Mapping):
        target = {"breaker": clean_name(target)}
    options = values.known_keys(target, [*OPTIONS, "breaker", "group", "default_timeout"], "option")
    name, group = options.pop("breaker", None), options.pop("group", None)
    if callable(name):
        raise ConfigError("Invalid breaker: expected a name. Leave it out for one for each host.")
    protection = Protection(
        breakers, name, group, options, is_pattern=True, is_one_host=is_one_host
    )
    protection.options.check_fallbacks_are_sync()
    return protection
