"""Runs scripts on Redis or Valkey, and follows an address to its new primary after a failover."""

import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import inf
from types import ModuleType
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from cb_core.errors import ConfigError, StoreError
from cb_core.stores.base import REDIS_SCHEMES
from cb_core.util.process import per_process_lock
from cb_core.util.text import nearest, type_and_text
from cb_core.util.unwatched import unwatched

# Each scheme, and the one that both client libraries know it by.
TIMEOUT = 2.0  # To connect, and for each reply. No protected call waits for it.
_OPTIONS = ("prefix", "db", "socket_timeout", "socket_connect_timeout", "ssl_ca_certs")

# Seconds. An old primary that was never demoted gives no sign of it, so no connection is kept long.
MAX_AGE = 30.0
# Seconds. A connection can die unannounced, and a write that is sent on it cannot be repeated.
MAX_IDLE = 1.0

# A replica answers reads as if all were well, so every script ends with a write that changes
# nothing. It comes last because a full server lets a script go on once it has begun to write.
_REFUSED_BY_A_REPLICA = """local result = (function() %s
end)()
if ARGV[#ARGV] == 'primary' then
  local reply = redis.pcall('HDEL', KEYS[1], 'no such field')
  if type(reply) == 'table' and reply.err:find('READONLY') then return reply end
end
return result"""

# By text, since inside a script these errors have no code of their own on every version.
_IS_A_REPLICA = re.compile(r"against a read only|Link with \w+ is down|master is now a slave")
_LACKS_PERMISSION = re.compile(r"no permissions|user executing the script|ACL failure", re.I)
_COMMANDS = "+@read +@write +@connection -@dangerous +evalsha +script|load +time +info"


@dataclass(eq=False, repr=False)
class RedisConnection:
    """Runs scripts through a client of `library`, which is redis-py or valkey-py, in one process.

    `connect` makes a new client. If the client is the user's, it returns that same one each time,
    and its connections are closed only when they lead to a replica.
    """

    library: ModuleType
    connect: Callable[[], Any]
    key_prefix: str
    is_ours: bool
    replace_when_idle: bool = False

    def __post_init__(self) -> None:
        self._locked = per_process_lock()
        self._client: Any = None
        self._scripts: dict[str, Any] = {}  # Each works with any client.
        self._made_at = self._used_at = -inf

    def run(self, lua: str, keys: Sequence[str], given: object, *, only_reads: bool = False) -> Any:
        """Run a script with `given` as its JSON argument, and retry where that is safe."""
        return self._run(lua, keys, given, lambda script, client: script(client), only_reads)

    def run_durably(self, lua: str, keys: Sequence[str], given: object) -> list[Any]:
        """Run a write that must not be lost. Return the reply of each primary that it ran on."""
        return [self.run(lua, keys, given)]

    def _run(
        self,
        lua: str,
        keys: Sequence[str],
        given: object,
        send: Callable[[Callable[[Any], Any], Any], Any],  # Takes the script and a client.
        only_reads: bool = False,
    ) -> Any:
        if lua not in self._scripts:
            self._scripts[lua] = self._current_client().register_script(_REFUSED_BY_A_REPLICA % lua)
        script, argument = self._scripts[lua], json.dumps(given)
        try:
            return self._attempt(partial(send, partial(script, keys, [argument, "primary"])))
        except self.library.RedisError as error:
            was_cut = self.is_ours and isinstance(error, self.library.ConnectionError)
            # A replica wrote nothing. After any other fault, a write may have landed.
            if not (_IS_A_REPLICA.search(str(error)) or (was_cut and only_reads)):
                raise
        # If the address itself leads to a replica, what it has is better than nothing.
        return self._attempt(partial(send, partial(script, keys, [argument, "any"])))

    def close(self) -> None:
        """Close our own connections. One that is in use is closed when its command ends."""
        if self.is_ours and (client := self._client):
            self._discard(client)

    def _attempt(self, send: Callable[[Any], Any]) -> Any:
        client = self._current_client()
        try:
            with unwatched():
                return send(client)
        except self.library.RedisError as error:
            if _LACKS_PERMISSION.search(str(error)):
                raise StoreError(
                    f"its ACL user needs `~{self.key_prefix}:* {_COMMANDS}` "
                    f"({type_and_text(error)})"
                ) from None
            # The pool's other connections most likely share this one's fate.
            is_lost = isinstance(error, self.library.ConnectionError | self.library.TimeoutError)
            if _IS_A_REPLICA.search(str(error)) or (is_lost and self.is_ours):
                self._discard(client)
            raise
        finally:
            if client is not self._client:
                _close_idle_connections(client)

    def _current_client(self) -> Any:
        now, client = time.monotonic(), self._client
        is_idle = self.replace_when_idle and now - self._used_at >= MAX_IDLE
        self._used_at = now
        if client and self.is_ours and (is_idle or now - self._made_at >= MAX_AGE):
            self._discard(client)
        if client := self._client:
            return client
        # A new client, so that no connection that another thread is using comes back to its pool.
        client = self.connect()
        with self._locked():
            if self._client is None:
                self._client, self._made_at = client, now
            return self._client

    def _discard(self, client: Any) -> None:
        with self._locked():
            if self._client is client:
                self._client = None
        _close_idle_connections(client)


def _close_idle_connections(client: Any) -> None:
    # A cluster's client has no single pool, and finds a new primary by itself.
    if pool := getattr(client, "connection_pool", None):
        with suppress(TypeError):  # Some versions' blocking pool can only close all, in use or not.
            pool.disconnect(inuse_connections=False)


class RedisUrl:
    """It makes clients. No error repeats a part of it: if malformed, any may be the password."""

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
        self._url = f"{REDIS_SCHEMES[parts.scheme]}://{parts.netloc}{parts.path}?{urlencode(query)}"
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
    if parts.scheme not in REDIS_SCHEMES or not parts.hostname:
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
