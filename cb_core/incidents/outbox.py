"""One receiver's messages as the store keeps them. Times are on the store's clock."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cb_core.circuit.descriptions import without_text
from cb_core.stores import json_fields

STARTED, ENDED, SWITCHED, UNREPLAYED = "started", "ended", "switched", "unreplayed"
_NOTICE_TEXTS = ("id", "kind", "name", "text", "incident")


class Notice(NamedTuple):
    """One thing to tell. Those of a kind that come together make one message."""

    id: str
    kind: str
    name: str
    text: str
    incident: str = ""
    injected: bool = False
    queued: float = 0.0

    @classmethod
    def read(cls, fields: object) -> "Notice":
        if not isinstance(fields, dict):
            raise ValueError("a notice is of the wrong type")
        texts: dict[str, Any] = {key: json_fields.text(fields, key) for key in _NOTICE_TEXTS}
        if texts["kind"] == STARTED:  # One that waited through an upgrade has the error's text.
            news, label, error = texts["text"].partition(" Last error: ")
            texts["text"] = news + label + without_text(error)
        injected = json_fields.get(fields, "injected", bool, False)
        return cls(**texts, injected=injected, queued=json_fields.number(fields, "queued", 0))


class Outbox(NamedTuple):
    waiting: tuple[Notice, ...] = ()
    known: Mapping[str, float] = {}  # The notices that were ever queued, and when.
    lease: str = ""  # Random for each attempt at sending.
    free_at: float = 0.0  # When the lease runs out, or the pause after a failure.
    failures: int = 0  # In a row.

    def next_message(self) -> list[Notice]:
        """Return the oldest notice, with those of its kind that overtake none of their breaker."""
        chosen: list[Notice] = []
        passed = set()
        for notice in self.waiting:
            if notice.kind == self.waiting[0].kind and notice.name not in passed:
                chosen.append(notice)
            elif notice.kind != SWITCHED:
                passed.add(notice.name)
        return chosen

    def write(self) -> dict[str, Any]:
        return {**self._asdict(), "waiting": [notice._asdict() for notice in self.waiting]}

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Outbox":
        return cls(
            tuple(map(Notice.read, json_fields.get(fields, "waiting", list, []))),
            json_fields.amounts(fields, "known"),
            json_fields.text(fields, "lease"),
            json_fields.number(fields, "free_at", 0),
            int(json_fields.number(fields, "failures", 0)),
        )
