"""An operator's rule that refuses a share of calls, and its JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import Any

from cb_core.circuit.counts import quantile
from cb_core.errors import ConfigError
from cb_core.fleet import codec
from cb_core.util import values
from cb_core.util.text import MAX_NAME, clean_name, covers, matches, quoted
from cb_core.worker.ambient import Priority, read_priority

MOST_PATTERNS = 50
ENOUGH_CALLS = 5  # With fewer, a worker goes by the latency that the fleet had measured.
_REMEMBERED = 7 * 86400.0  # An ended rule's record stays, so that no worker puts back an older one.
# Patterns for the breakers that a bare `*` leaves alone. An integration lists those that the
# program itself stands on, such as its cache, where a refusal adds load or loses a report of it.
shed_only_by_name: set[str] = set()


@dataclass(frozen=True, slots=True)
class Rule:
    id: str
    share: float
    breakers: tuple[str, ...]
    services: tuple[str, ...]
    priorities: tuple[Priority, ...]
    slower_than: float | None
    actor: str  # Who made it or last changed it,
    reason: str  # why,
    since: datetime  # and when.
    ends_in: float | None  # Seconds, as of when it was read.

    def covers(self, name: str) -> bool:
        fitting = [pattern for pattern in self.breakers if covers(pattern, name)]
        is_named = any(pattern.strip("*/") for pattern in fitting)
        return is_named or (bool(fitting) and not is_shed_only_by_name(name))

    def binds(self, service: str) -> bool:
        return any(matches(pattern, service.casefold()) for pattern in self.services)


@dataclass(frozen=True, slots=True)
class StoredRule:
    rule: Rule
    until: float  # On this process's clock.
    timestamp: float
    slow: frozenset[str]  # The fleet's slow breakers when it was written, for a new worker.
    stored: Mapping[str, Any] = field(default_factory=dict)

    def applies_to(self, names: Sequence[str], durations: Mapping[int, int]) -> bool:
        """Take a breaker's own name and then its parent's, and one worker's latency histogram."""
        if not any(map(self.rule.covers, names)):
            return False
        if self.rule.slower_than is None:
            return True
        if sum(durations.values()) < ENOUGH_CALLS:
            return names[0] in self.slow
        return (quantile(durations, 0.5) or 0) > self.rule.slower_than

    @property
    def expires(self) -> float | None:
        """On the store's clock."""
        until = self.stored.get("until")
        return None if until is None else until + _REMEMBERED

    @classmethod
    def read(cls, id: str, data: str, offset: float) -> "StoredRule":
        fields = codec.load(data)
        timestamp = codec.number(fields, "edition", 0)
        rule = Rule(
            id=id,
            **read_terms({key: fields.get(key) for key in TERMS}),
            actor=codec.text(fields, "actor"),
            reason=codec.text(fields, "reason"),
            since=codec.utc(timestamp),
            ends_in=None,
        )
        slow = frozenset(codec.texts(fields, "slow"))
        return cls(rule, codec.number(fields, "until", inf) - offset, timestamp, slow, fields)


def is_shed_only_by_name(name: str) -> bool:
    return any(matches(pattern, name) for pattern in tuple(shed_only_by_name))


def _items(term: str, given: object) -> list[object]:
    if isinstance(given, str):
        given = [part for part in given.split(",") if part.strip()]
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise ConfigError(f"Invalid {term}={quoted(given)}: expected text or a list.")
    items = list(given)
    if not 1 <= len(items) <= MOST_PATTERNS:
        raise ConfigError(f"Invalid {term}: give from 1 to {MOST_PATTERNS} of them.")
    return items


def _patterns(term: str, given: object) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(clean_name(item, pattern=True) for item in _items(term, given)))
    except ConfigError as error:
        if term == "services" and "breaker" in str(error):
            why = f"each is a name or a pattern of up to {MAX_NAME} printable characters"
            raise ConfigError(f"Invalid services: {why}.") from None
        raise


def _priorities(given: object) -> tuple[Priority, ...]:
    words = given.replace(" ", ",") if isinstance(given, str) else given
    named = set(map(read_priority, _items("priorities", words)))
    return tuple(level for level in Priority if level in named)


TERMS: dict[str, Any] = {
    "share": lambda given: values.read("share", given, values.share),
    "breakers": lambda given: _patterns("breakers", given),
    "services": lambda given: _patterns("services", given),
    "priorities": _priorities,
    "slower_than": lambda given: values.read("slower_than", given, values.duration_or_off),
}


def read_terms(given: Mapping[str, object]) -> dict[str, Any]:
    """Check what a rule applies to, and return it as `Rule` holds it."""
    return {key: TERMS[key](value) for key, value in given.items()}
