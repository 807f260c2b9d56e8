"""Notices, the outbox in which they wait, and the words of the messages that they become."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from cb_core.circuit.outcomes import without_text
from cb_core.features.history.layout import listed
from cb_core.features.incidents.hurt import as_words
from cb_core.features.incidents.record import (
    NO_CALLS,
    OVERRIDDEN,
    RECOVERED,
    SUPERSEDED,
    IncidentRecord,
)
from cb_core.fleet import codec
from cb_core.fleet.codec import Fields, Number, utc
from cb_core.fleet.records import HistoryEntry
from cb_core.operator.wording import some
from cb_core.util import values

STARTED, ENDED, SWITCHED, UNREPLAYED = "started", "ended", "switched", "unreplayed"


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
    def read(cls, fields: Fields) -> "Notice":
        notice = codec.read(cls, fields)
        if notice.kind != STARTED:
            return notice
        # One that waited through an upgrade has the error's text.
        news, label, error = notice.text.partition(" Last error: ")
        return notice._replace(text=news + label + without_text(error))


_Notices = Annotated[tuple[Notice, ...], listed(Notice.read)]


class Outbox(NamedTuple):
    """One receiver's notices, as the store keeps them. Times are on the store's clock."""

    waiting: _Notices = ()
    known: Mapping[str, Number] = {}  # The notices that were ever queued, and when.
    lease: str = ""  # Random for each attempt at sending.
    free_at: float = 0.0  # When the lease runs out, or the pause after a failure.
    failures: int = 0  # In a row.
    unresolved: _Notices = ()  # Ends that a pager gets only once a call succeeds.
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


OUTCOMES = {
    RECOVERED: "Calls succeed again.",
    OVERRIDDEN: "An operator ended the refusals, and no call has succeeded since.",
    NO_CALLS: "No call has succeeded since, so the dependency may still be down.",
    SUPERSEDED: "A real outage has begun, which is an incident of its own.",
}
# The operators' actions that change what a call meets.
SWITCHES = {
    "force_open": "forced open",
    "force_close": "forced closed",
    "shadow": "put in shadow mode",
    "release": "released",
    "reset": "reset",
    "remove": "removed",
    "shed": "began shedding calls to",
    "reshed": "changed a rule that sheds calls to",
    "unshed": "stopped shedding calls to",
    "stop": "stopped the component",
    "restart": "restarted the component",
    "inject": "injected a fault into",
    "uninject": "ended the injected fault in",
}
_NAMES_IN_TITLE = 3
_NAMES_IN_BODY = 50
_DETAILS = 5  # Notices that a message gives in full.
# Chat services read <!channel>, <@user>, @everyone and [label](link) in any text.
_HARMLESS = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "@": "@\N{ZERO WIDTH SPACE}",
        "&": "&\N{ZERO WIDTH SPACE}",  # Apprise takes &lt; and &gt; for the signs themselves.
    }
)


class Message(NamedTuple):
    title: str
    body: str
    level: str  # One of Apprise's: info, success, warning or failure.
    key: str = ""  # For a pager: the alert that it raises, or that a success resolves.

    def send_through(self, service: Any) -> bool:
        """Send it with one of Apprise's plugins, which cuts it to the service's limits."""
        words = {"title": self.title, "body": self.body, "body_format": "text"}
        return bool(service.notify(**words, notify_type=self.level, overflow="truncate"))


def started(incident: IncidentRecord) -> Notice:
    since = f"{utc(incident.started):%Y-%m-%d %H:%M:%S} UTC"
    text = f"{incident.name} began refusing calls at {since}: {incident.cause}."
    text += f" Hurt so far: {as_words(incident.hurt)}." if incident.hurt else ""
    text += f" Last error: {without_text(incident.last_error)}" if incident.last_error else ""
    return _about(incident, STARTED, text)


def ended(incident: IncidentRecord) -> Notice:
    seconds = incident.ended - incident.started
    lasted = round(seconds) if seconds < 120 else 60 * round(seconds / 60)
    text = (
        f"{incident.name}: it ended at {utc(incident.ended):%Y-%m-%d %H:%M:%S} UTC, after "
        f"{values.show_duration(lasted)}. {OUTCOMES.get(incident.outcome, '')}"
    )
    if incident.failed or incident.refused:
        text += (
            f" Calls: {incident.failed:,} failed, {incident.refused:,} refused, "
            f"{incident.fallbacks:,} answered by a fallback."
        )
    text += f" Hurt: {as_words(incident.hurt)}." if incident.hurt else ""
    return _about(incident, ENDED, f"{text} Cause: {incident.cause}.")


def _about(incident: IncidentRecord, kind: str, text: str) -> Notice:
    text = f"Injected fault: {text}" if incident.injected else text
    id = f"{incident.id}:{kind}"
    notice = Notice(id, kind, incident.name, text, incident.id, incident.injected)
    outcome = incident.outcome if kind == ENDED else ""
    return notice._replace(outcome=outcome, is_minor=incident.is_minor)


def switched(entries: Sequence[HistoryEntry]) -> Notice:
    """Describe one action, which has an entry for each of its breakers."""
    first = entries[0]
    patterns = first.details.get("breakers")
    given = map(str, patterns) if isinstance(patterns, list) else (each.name for each in entries)
    names = sorted(given)
    text = f"{first.actor} {SWITCHES[first.action]} {some(names, _NAMES_IN_BODY)}"
    seconds = first.details.get("duration")
    if isinstance(seconds, int | float) and 0 < seconds <= values.YEAR:
        text += f" for {values.show_duration(seconds)}"
    text += f" at {first.at:%Y-%m-%d %H:%M:%S} UTC."
    text += f" Reason: {first.reason}" if first.reason else ""
    id = f"{first.at.timestamp():.6f}:{first.action}"
    return Notice(id, SWITCHED, some(names, _NAMES_IN_TITLE), text)


def combined(notices: Sequence[Notice], dashboard_url: str) -> Message:
    """Make one message of notices of one kind."""
    notices = sorted(notices, key=lambda notice: notice.is_minor)
    first, names = notices[0], _names(notices)
    lines = [notice.text for notice in notices[:_DETAILS]]
    if rest := notices[_DETAILS:]:
        lines.append(f"Also: {some(_names(rest), _NAMES_IN_BODY)}.")
    if first.kind == SWITCHED:
        title, level, path = "Switched by an operator", "warning", ""
    elif first.kind == UNREPLAYED:
        title, level, path = "Parked calls have no replayer", "failure", "parked/"
    else:
        subject = "Incident" if len(notices) == 1 else f"{len(notices)} incidents"
        is_injected = all(notice.injected for notice in notices)
        title = f"{subject} {first.kind}{' (injected fault)' if is_injected else ''}"
        level = "failure" if first.kind == STARTED else "success"
        if any(notice.outcome in (OVERRIDDEN, NO_CALLS, SUPERSEDED) for notice in notices):
            level = "warning"
        path = f"incidents/?id={first.incident}" if len(notices) == 1 else "incidents/"
    link = [dashboard_url + path] if dashboard_url else []
    title = _as_text(f"{title}: {some(names, _NAMES_IN_TITLE)}")
    return Message(title, "\n".join([*map(_as_text, lines), *link]), level)


def for_a_pager(notices: Sequence[Notice], dashboard_url: str) -> Message:
    """Make the message that raises or resolves one notice's alert."""
    (notice,) = notices
    subject = notice.incident or hashlib.sha256(notice.name.encode()).hexdigest()[:12]
    level = "success" if notice.kind == ENDED else "failure"
    return combined(notices, dashboard_url)._replace(level=level, key=f"breakerboard-{subject}")


def for_a_test(dashboard_url: str) -> Message:
    body = f"This is a test, and nothing is wrong. Incidents arrive here.\n{dashboard_url}"
    return Message("Test from Breakerboard", body.strip(), "info", "breakerboard-test")


def _names(notices: Sequence[Notice]) -> list[str]:
    ranked = sorted((notice.is_minor, notice.name) for notice in notices)
    return list(dict.fromkeys(name for _, name in ranked))


def _as_text(text: str) -> str:
    return text.translate(_HARMLESS).replace("](", "]\N{ZERO WIDTH SPACE}(")
