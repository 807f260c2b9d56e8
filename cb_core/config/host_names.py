"""A host's breaker is named `host:port`. A name without the port stands for each of its ports."""

import re

from cb_core.errors import ConfigError
from cb_core.util.text import matches

_URL = re.compile(r"[a-z][a-z0-9+.-]*://(?:[^/?#]*@)?(\[[\da-f:.]+]|[\w.*-]*)")


def may_be_a_host(name: str) -> bool:
    """Tell whether it ends in a host without a port. A plain word, as in shard:1, is not one."""
    last = name.rpartition("/")[2]
    return ("." in last and ":" not in last) or last == "localhost" or last.endswith("]")


def without_port(name: str) -> str:
    """Return the name of a host's breaker without its port, or "" for any other name."""
    host, _, port = name.rpartition(":")
    return host if port.isdecimal() and may_be_a_host(host) else ""


def covers(pattern: str, name: str) -> bool:
    """Tell whether a name or pattern stands for this breaker."""
    return matches(pattern, name) or bool((host := without_port(name)) and matches(pattern, host))


def refuse_url(name: str) -> None:
    """Raise `ConfigError` if it is a URL. Only its host is shown, as the rest may be a secret."""
    if found := _URL.match(name):
        # A later "@" may end a password that has a "/" in it.
        host = "api.example.com" if "@" in name[found.end() :] else found[1]
        raise ConfigError(
            f"A host's breaker has the host's name, not a URL. Write it as in {host!r}, with a "
            "port after it if only one port is meant."
        )
