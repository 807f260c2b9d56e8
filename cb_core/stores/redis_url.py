"""Reads the URL of a Redis or Valkey server, and makes clients for it.

No message repeats any part of the URL: in a malformed one, any part may be the password.
"""

import re
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from cb_core.errors import ConfigError
from cb_core.util.text import nearest

# Each scheme, and the one that both client libraries know it by.
SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
TIMEOUT = 2.0  # To connect, and for each reply. No protected call waits for it.
_OPTIONS = ("prefix", "db", "socket_timeout", "socket_connect_timeout", "ssl_ca_certs")


class RedisUrl:
    def __init__(self, url: str) -> None:
        parts, query = _split(url)
        self.library = _library(parts.scheme)
        self.prefix = query.pop("prefix", None)
        # As a log may show it.
        self.place = _socket_path(parts) if parts.scheme == "unix" else _host_and_port(parts)
        if "ssl_cert_reqs" in query:
            query["ssl_cert_reqs"] = query["ssl_cert_reqs"].strip().lower()
            if query["ssl_cert_reqs"] == "none":
                # redis-py 6.0 would still check the host's name, which Python refuses to do.
                query.setdefault("ssl_check_hostname", "false")
        self._url = f"{SCHEMES[parts.scheme]}://{parts.netloc}{parts.path}?{urlencode(query)}"
        try:
            # The library would meet a wrong option only when it connects.
            self.connect().connection_pool.make_connection()
        except (TypeError, ValueError, self.library.RedisError):
            close = [nearest(key, _OPTIONS, cutoff=0.6) for key in query if key not in _OPTIONS]
            hint = next((f"; did you mean {option}?" for option in close if option), ".")
            raise ConfigError(
                f"Invalid store: {self.library.__name__}-py refuses an option in the URL{hint}"
            ) from None

    def connect(self) -> Any:
        """Return a new client, which connects when it is first used."""
        never = no_retries(self.library)
        return self.library.from_url(
            self._url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=never
        )


def no_retries(library: ModuleType) -> Any:
    """A write that timed out may have landed, and the sync knows how to find out."""
    return library.retry.Retry(library.backoff.NoBackoff(), 0)


def _split(url: str) -> tuple[SplitResult, dict[str, str]]:
    try:
        parts = urlsplit(url.strip())
        _, query = parts.port, dict(parse_qsl(parts.query, keep_blank_values=True))
    except ValueError:
        parts = None
    if parts is None or parts.fragment or "@" in parts.path + parts.query:
        raise ConfigError(
            "Invalid store: the Redis URL has a bad host or port, or a password in which "
            "/ ? # and @ are not percent-encoded."
        )
    return parts, query


def _socket_path(parts: SplitResult) -> str:
    if parts.hostname or parts.port or not parts.path.strip("/"):
        raise ConfigError(
            "Invalid store: expected a socket's whole path, such as unix:///run/redis.sock?db=0."
        )
    return unquote(parts.path)


def _host_and_port(parts: SplitResult) -> str:
    if parts.scheme not in SCHEMES or not parts.hostname:
        raise ConfigError("Invalid store: expected a Redis URL such as redis://host:6379/0.")
    if not re.fullmatch(r"/?\d*/?", parts.path):
        raise ConfigError("Invalid store: the Redis URL's path must be a database's number.")
    return f"{parts.hostname}:{parts.port or 6379}"


def _library(scheme: str) -> ModuleType:
    for name in ["redis"] if scheme.startswith("redis") else ["redis", "valkey"]:
        with suppress(ModuleNotFoundError):
            return import_module(name)
    raise ConfigError(
        "The Redis store needs redis-py: install breakerboard with its redis extra, "
        "or run `pip install redis`."
    )
