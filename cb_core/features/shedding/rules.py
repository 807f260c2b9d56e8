"""An operator's rule that refuses a share of calls."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import Annotated, Any, NamedTuple

from cb_core.circuit.counts import quantile
from cb_core.errors import ConfigError
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, Fields, Moment
from cb_core.fleet.records import NewestRecords
from cb_core.fleet.settings import moved_times, timestamp_of
from cb_core.util import values
from cb_core.util.text import MAX_NAME, SERVER_SCHEMES, clean_name, covers, matches, quoted
from cb_core.worker.ambient import Priority, read_priority

MOST_PATTERNS = 50
ENOUGH_CALLS = 5  # With fewer, a worker goes by the latency that the fleet had measured.
_REMEMBERED = 7 * 86400.0  # An ended rule's record stays, so that no worker puts back an older one.
# Patterns for the breakers that a bare `*` leaves alone. An integration lists those that the
# program itself stands on, such as its cache, where a refusal adds load or loses a report of it.
# Each keeps its own entry up to date.
shed_only_by_name = defaultdict(set, servers={f"{scheme}://*" for scheme in SERVER_SCHEMES})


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


class _Signature(NamedTuple):
    actor: str = ""
    reason: str = ""


@dataclass(frozen=True, slots=True)
class StoredRule:
    rule: Annotated[Rule, NOT_STORED]
    stored: Annotated[Fields, NOT_STORED]  # An edit starts from it.
    until: Moment = inf
    timestamp: float = 0.0
    slow: frozenset[str] = frozenset()  # The fleet's slow breakers then, for a new worker.

    def applies_to(self, names: Sequence[str], durations: Mapping[int, int]) -> bool:
        """Take a breaker's own name and then its parent's, and one worker's latency histogram."""
        if not any(map(self.rule.covers, names)):
            return False
        if self.rule.slower_than is None:
            return True
        if sum(durations.values()) < ENOUGH_CALLS:
            return names[0] in self.slow
        return (quantile(durations, 0.5) or 0) > self.rule.slower_than

    def as_stored(self, offset: float) -> tuple[str, float | None]:
        until = self.stored.get("until")
        return json.dumps(self.stored), None if until is None else until + _REMEMBERED

    @classmethod
    def read(cls, id: str, fields: Fields, offset: float) -> "StoredRule":
        terms, since = (
            read_terms({key: fields.get(key) for key in TERMS}),
            codec.utc(timestamp_of(fields)),
        )
        actor, reason = codec.read(_Signature, fields)
        rule = Rule(id, **terms, actor=actor, reason=reason, since=since, ends_in=None)
        return codec.read(cls, fields, offset, rule=rule, stored=fields)


class RuleRecords(NewestRecords[StoredRule]):
    kind = "rule"
    by_operators = True

    def read(self, name: str, data: str) -> StoredRule:
        return StoredRule.read(name, codec.load(data), self.clock.offset)

    def in_force(self) -> list[str]:
        return [id for id, each in self.items() if self.clock.now() < each.until]

    def moved_in_time(self, name: str, seconds: float) -> str | None:
        known = self[name]
        fields = moved_times(known.stored, seconds, self.clock.time())
        # Later by less than any operator's change, which must win.
        stamped = fields | {codec.TIMESTAMP: known.timestamp + 0.0001}
        return None if fields == known.stored else json.dumps(stamped)


def is_shed_only_by_name(name: str) -> bool:
    patterns = set[str]().union(*shed_only_by_name.values())
    return any(matches(pattern, name) for pattern in patterns)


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
