"""Name a request's breaker. No credential, path or query becomes part of a name."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from cb_core.errors import ConfigError
from cb_core.util.text import MAX_NAME, clean_name


def clean_host(host: str) -> str:
    """Return the one spelling of a host that all clients agree on."""
    host = host.rstrip(".").lower()
    if not host.isascii():
        with suppress(UnicodeError):
            return host.encode("idna").decode()
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def default_port(scheme: str) -> int:
    return 443 if scheme in ("https", "wss") else 80


def origin_of(url: str) -> str:
    """Return a URL up to its path, or all of it if it has none."""
    return url[: url.find("/", url.find("://") + 3) + 1] or url


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(origin_of(url))
    return clean_host(parts.hostname or ""), parts.port or default_port(parts.scheme)


@lru_cache(256)
def host_name(prefix: str, host: str, port: int) -> str:
    return valid_name(prefix, f"{host}:{port}")


def valid_name(prefix: str, chosen: object) -> str:
    """Make a valid name of anything, so that no customer's URL fails because of its name."""
    with suppress(ConfigError):
        return clean_name(prefix + clean_name(str(chosen)))
    name = prefix + str(chosen).strip().casefold()
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = "".join(c if c.isascii() and c.isprintable() and c != "*" else "_" for c in name)
    return f"{readable[: MAX_NAME - len(digest) - 1]}~{digest}"
