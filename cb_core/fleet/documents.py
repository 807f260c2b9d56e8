"""Records that workers write for each other, and that no circuit depends on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cb_core.fleet.records import next_timestamp
from cb_core.stores import json_fields

INCIDENT = "incident"  # The kind of record that holds a breaker's latest incident.
OUTBOX = "outbox"  # The kind that holds the messages for one receiver of notifications.
CACHE_PAUSE = "cache_pause"  # The kind that says until when a cache's pages are not stored.
DOCUMENT_KINDS = (INCIDENT, OUTBOX, CACHE_PAUSE)


class Document(NamedTuple):
    """A view keeps the newest that it has seen, and puts it back if the store loses it."""

    content: Mapping[str, Any] = {}
    timestamp: float = 0.0
    expires: float = 0.0  # On the store's clock, as every time in `content` is.

    def followed_by(self, content: Mapping[str, Any], now: float, keep: float) -> "Document":
        return Document(content, next_timestamp(self.timestamp, now), now + keep)

    def write(self) -> str:
        return json_fields.dump(self._asdict())

    @classmethod
    def read(cls, data: str) -> "Document":
        fields = json_fields.load(data)
        times = (json_fields.number(fields, key, 0) for key in ("timestamp", "expires"))
        return cls(json_fields.get(fields, "content", dict, {}), *times)


NO_DOCUMENT = Document()
