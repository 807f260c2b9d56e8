"""One receiver's messages as the store keeps them. Times are on the store's clock."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cb_core.circuit.descriptions import without_text
from cb_core.stores import json_fields

STARTED, ENDED, SWITCHED, UNREPLAYED = "started", "ended", "switched", "unreplayed"
_NOTICE_TEXTS = ("id", "kind", "name", "text", "incident", "outcome")


class Notice(NamedTuple):
    """One thing to tell. Those of a kind that come together make one message."""

    id: str
    kind: str
    name: str
    text: str
    incident: str = ""
    injected: bool = False
    queued: float = 0.0
    outcome: str = ""  # Of an incident that has ended.
    is_minor: bool = False  # No code or setting names its breaker, so it is told last.
    reached: tuple[str, ...] = ()  # Those of the receiver's targets that have it already.

    @classmethod
    def read(cls, fields: object) -> "Notice":
        if not isinstance(fields, dict):
            raise ValueError("a notice is of the wrong type")
        texts: dict[str, Any] = {key: json_fields.text(fields, key) for key in _NOTICE_TEXTS}
        if texts["kind"] == STARTED:  # One that waited through an upgrade has the error's text.
            news, label, error = texts["text"].partition(" Last error: ")
            texts["text"] = news + label + without_text(error)
        return cls(
            **texts,
            injected=json_fields.get(fields, "injected", bool, False),
            queued=json_fields.number(fields, "queued", 0),
            is_minor=json_fields.get(fields, "is_minor", bool, False),
            reached=tuple(json_fields.texts(fields, "reached")),
        )


class Outbox(NamedTuple):
    waiting: tuple[Notice, ...] = ()
    known: Mapping[str, float] = {}  # The notices that were ever queued, and when.
    lease: str = ""  # Random for each attempt at sending.
    free_at: float = 0.0  # When the lease runs out, or the pause after a failure.
    failures: int = 0  # In a row.
    unresolved: tuple[Notice, ...] = ()  # Ends that a pager gets only once a call succeeds.
    problem: str = ""  # For `doctor`: what went wrong in the last attempt.

    def messages(self, *, one_each: bool) -> Iterator[list[Notice]]:
        """Give the notices of each message in turn. None overtakes another of its breaker."""
        if one_each:
            yield from ([each] for each in sorted(self.waiting, key=lambda each: each.is_minor))
            return
        left = list(self.waiting)
        while left:
            first, chosen, later, passed = left[0], [], [], set()
            for notice in left:
                is_alike = (notice.kind, notice.reached) == (first.kind, first.reached)
                if is_alike and notice.name not in passed:
                    chosen.append(notice)
                else:
                    later.append(notice)
                    passed.update([notice.name] if notice.kind != SWITCHED else [])
            yield chosen
            left = later

    def write(self) -> dict[str, Any]:
        return {
            **self._asdict(),
            "waiting": [notice._asdict() for notice in self.waiting],
            "unresolved": [notice._asdict() for notice in self.unresolved],
        }

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Outbox":
        return cls(
            tuple(map(Notice.read, json_fields.get(fields, "waiting", list, []))),
            json_fields.amounts(fields, "known"),
            json_fields.text(fields, "lease"),
            json_fields.number(fields, "free_at", 0),
            int(json_fields.number(fields, "failures", 0)),
            tuple(map(Notice.read, json_fields.get(fields, "unresolved", list, []))),
            json_fields.text(fields, "problem"),
        )
