"""Follow a primary that Sentinel manages, and keep writes through its planned failovers.

In a planned failover the old primary goes on accepting writes for about ten seconds, and then drops
them. redis-py asks the sentinels only when it connects, so its own client does not notice.
"""

import inspect
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from types import ModuleType
from typing import Any, NamedTuple

from cb_core.errors import StoreError
from cb_core.stores.parking import UnknownResultError
from cb_core.stores.redis.connection import TIMEOUT, RedisConnection, no_retries
from cb_core.util.process import PerProcess
from cb_core.util.text import type_and_text
from cb_core.util.unwatched import unwatched

# Seconds.
SENTINEL_TIMEOUT = 0.5
_TRUSTED = 0.25  # How long a sentinel's answer is used,
_TRUSTED_IF_ALONE = 5.0  # and how long it is used again when no sentinel gives a new one.
_REPLICA_WAIT = 0.5
_FAILOVER_WAIT = 4.0  # Less than an operator waits for the store.
_POLL = 0.05

Address = tuple[str, int]


class Answer(NamedTuple):
    """What one sentinel says."""

    primary: Address
    epoch: int  # Each failover raises it.
    is_down: bool
    is_promoting: bool  # It has begun a failover, and cannot yet name the new primary.
    replicas: int
    linked_replicas: int  # Those that are up, and receive the primary's writes.


class Sentinels:
    """One process's links to the sentinels behind a pool that `Sentinel.master_for` made."""

    def __init__(self, library: ModuleType, pool: Any) -> None:
        self._library = library
        self._service = pool.service_name
        self._clients = _sentinel_clients(library, pool.sentinel_manager)  # The best first.
        self._answer: Answer | None = None
        self._trusted_until = -inf

    def close(self) -> None:
        for client in self._clients:
            client.connection_pool.disconnect(inuse_connections=False)

    def recent_answer(self) -> Answer:
        """Go by the first sentinel that can reach the primary, as redis-py does."""
        if self._answer and time.monotonic() < self._trusted_until:
            return self._answer
        errors: list[str] = []
        for sentinel, answer in self._answers(errors):
            if not answer.is_down:
                return self._trust(sentinel, answer)
        if self._answer is None:
            why = errors[-1] if errors else "it is down"
            raise StoreError(f"no sentinel can name the primary of {self._service!r} ({why})")
        self._trusted_until = time.monotonic() + _TRUSTED_IF_ALONE
        return self._answer

    def settled_primary(self, deadline: float) -> Address:
        """Ask every sentinel, since only the one that leads a failover knows of it at first."""
        while time.monotonic() < deadline:
            answers = dict(self._answers([]))
            if not answers:
                raise UnknownResultError("no sentinel answers, so its primary may have changed")
            if not any(answer.is_promoting for answer in answers.values()):
                newest = max(answers, key=lambda sentinel: answers[sentinel].epoch)
                return self._trust(newest, answers[newest]).primary
            time.sleep(_POLL)
        raise UnknownResultError("it is in the middle of a failover")

    def _trust(self, sentinel: Any, answer: Answer) -> Answer:
        self._clients = sorted(self._clients, key=lambda each: each is not sentinel)
        self._answer, self._trusted_until = answer, time.monotonic() + _TRUSTED
        return answer

    def _answers(self, errors: list[str]) -> Iterator[tuple[Any, Answer]]:
        for sentinel in self._clients:
            try:
                yield sentinel, _ask(sentinel, self._service)
            except self._library.RedisError as error:
                errors.append(type_and_text(error))


class SentinelConnection(RedisConnection):
    """Makes clients of its own, with the pool's settings, for the primary that sentinels name."""

    def __init__(
        self,
        library: ModuleType,
        pool: Any,
        sentinels: PerProcess[Sentinels],
        key_prefix: str,
        *,
        replace_when_idle: bool = False,
    ) -> None:
        super().__init__(library, self._connect, key_prefix, True, replace_when_idle)
        self._options = _primary_options(library, pool)
        self._sentinels = sentinels.get()

    def run_durably(self, lua: str, keys: Sequence[str], given: object) -> list[Any]:
        """Run a script, and again on the new primary if a failover may have left it behind."""
        replies = []
        deadline = time.monotonic() + _FAILOVER_WAIT
        while True:
            answer = self._sentinels.recent_answer()
            send = partial(self._send_and_wait, replicas=answer.linked_replicas)
            reply, written_to, copies = self._run(lua, keys, given, send)
            replies.append(reply)
            if 0 < answer.replicas <= copies:  # Whichever of them is promoted has it.
                return replies
            if self._sentinels.settled_primary(deadline) == written_to:
                return replies

    def close(self) -> None:
        super().close()
        self._sentinels.close()

    def _send_and_wait(self, script: Any, client: Any, replicas: int) -> tuple[Any, Address, int]:
        """Return the reply, the server that gave it, and how many replicas have the write."""
        with client.client() as pinned:  # WAIT covers only its own connection's writes.
            reply, copies = script(pinned), 0
            with suppress(self.library.RedisError):  # Then the sentinels must vouch for it.
                copies = pinned.wait(replicas, int(_REPLICA_WAIT * 1000))
        return reply, _address_of(client), copies

    def _connect(self) -> Any:
        return self.library.Redis(*self._sentinels.recent_answer().primary, **self._options)

    def _current_client(self) -> Any:
        primary = self._sentinels.recent_answer().primary
        if (client := self._client) and _address_of(client) != primary:
            self._discard(client)
        return super()._current_client()


def _ask(sentinel: Any, service: str) -> Answer:
    with unwatched(), sentinel.pipeline(transaction=False) as commands:
        commands.execute_command("SENTINEL GET-MASTER-ADDR-BY-NAME", service)
        commands.execute_command("SENTINEL MASTERS")
        commands.execute_command("SENTINEL SLAVES", service)
        (host, port), masters, replicas = commands.execute()
    state = masters[service]
    primary = (state["ip"], int(state["port"]))
    # Until all replicas follow the promoted one, only the first command gives its address.
    promoted = (host.decode() if isinstance(host, bytes) else host, int(port))
    is_failing_over = "failover_in_progress" in state["flags"]
    has_promoted = is_failing_over and promoted != primary
    return Answer(
        primary=promoted if has_promoted else primary,
        epoch=int(state["config-epoch"]),
        is_down=state["is_sdown"] and not has_promoted,
        is_promoting=is_failing_over and not has_promoted,
        replicas=len(replicas),
        linked_replicas=sum(
            each["master-link-status"] == "ok" and not (each["is_sdown"] or each["is_disconnected"])
            for each in replicas
        ),
    )


def _address_of(client: Any) -> Address:
    given = client.connection_pool.connection_kwargs
    return given["host"], given["port"]


def _sentinel_clients(library: ModuleType, manager: Any) -> list[Any]:
    """By default redis-py 6 and 7 would wait for a frozen sentinel for ever, and then retry."""
    options = manager.sentinel_kwargs | {
        "socket_timeout": SENTINEL_TIMEOUT,
        "socket_connect_timeout": SENTINEL_TIMEOUT,
        "retry": no_retries(library),
    }
    return [library.Redis(*_address_of(each), **options) for each in manager.sentinels]


def _primary_options(library: ModuleType, pool: Any) -> dict[str, Any]:
    # The pool keeps objects of its own among the user's settings.
    accepted = inspect.signature(library.Redis).parameters.keys() - {"connection_pool"}
    given = {key: value for key, value in pool.connection_kwargs.items() if key in accepted}
    return given | {
        "socket_timeout": given.get("socket_timeout") or TIMEOUT,
        "socket_connect_timeout": given.get("socket_connect_timeout") or TIMEOUT,
        "ssl": issubclass(pool.connection_class, library.SSLConnection),
        "retry": no_retries(library),
    }
