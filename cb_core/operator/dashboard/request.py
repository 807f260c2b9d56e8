"""One request to the control room, as its pages see it in any framework."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import cache, cached_property
from importlib.resources import files
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar
from urllib.parse import quote, urlencode

from cb_core.circuit import policy
from cb_core.circuit.machine import State
from cb_core.control import Control
from cb_core.errors import ConfigError, StoreError
from cb_core.features.components.operations import ComponentStatus
from cb_core.features.history.operations import FailureGroup
from cb_core.features.incidents.operations import Charted
from cb_core.fleet.records import HistoryEntry
from cb_core.fleet.settings import Mode
from cb_core.operator import wording
from cb_core.operator.exports import File
from cb_core.operator.overview import OperatorControl, Overview, withheld
from cb_core.operator.statuses import ConflictError, Names
from cb_core.registry.base import BaseRegistry
from cb_core.util import values
from cb_core.worker.status import Status

if TYPE_CHECKING:
    from jinja2 import Environment

# How the overview and its map label a breaker, and which breakers they count as broken.


class Health(NamedTuple):
    label: str
    colour: State  # That of a circuit in this state.
    is_intended: bool = False  # A rule sheds some of its calls, and nothing else is wrong.

    @property
    def is_broken(self) -> bool:
        return self.colour is not State.CLOSED and not self.is_intended

    @classmethod
    def of_state(cls, state: State) -> "Health":
        return cls(wording.STATES[state], state)

    @classmethod
    def of(cls, status: Status) -> "Health":
        if wording.is_limited(status):
            verb = "Would limit" if status.mode is Mode.SHADOW else "Limited"
            label = f"{verb} to {wording.percent(status.admitted, 0)}"
            if not status.admitted and status.mode is not Mode.SHADOW:
                return cls(label, State.OPEN)
            is_intended = status.only_rules_limit and not wording.dissent(status)
            return cls(label, State.HALF_OPEN, is_intended)
        if status.state is State.CLOSED and wording.dissent(status):
            return cls("Partly open", State.HALF_OPEN)
        return cls.of_state(status.state)


# `Control` for a page, which knows what the operator saw and what they may see.

T = TypeVar("T")


class PageControl(OperatorControl):
    """`seen_at` is the `shown_timestamp` of the page whose form was sent."""

    _is_in_request = True

    def __init__(self, control: Control, seen_at: float, may_see_texts: Callable[[], bool]) -> None:
        super().__init__(control)
        self._seen_timestamp = seen_at
        self._may_see_texts = cache(may_see_texts)
        self.shown_timestamp: float | None = None  # Of the newest change, at the first read.
        self.skipped: list[str] = []  # The parked calls that an action did not suit, and why.

    # Each read that can return an exception's text.

    def statuses(self, name: Names = "*") -> list[Status]:
        return self._permitted(super().statuses(name))

    def overview(self, *, with_errors: bool) -> Overview:
        notable, calm, read = super().overview(with_errors=with_errors)
        return Overview(self._permitted(notable), calm, lambda names: self._permitted(read(names)))

    def history(self, name: str | None = None, **options: Any) -> list[HistoryEntry]:
        return self._permitted(super().history(name, **options))

    def failures(self, name: Names = "*") -> list[FailureGroup]:
        return self._permitted(super().failures(name))

    def components(self, name: Names = "*") -> list[ComponentStatus]:
        return self._permitted(super().components(name))

    def _incidents(self, *args: Any, **options: Any) -> list[Charted]:
        found = super()._incidents(*args, **options)
        incidents = self._permitted([each.incident for each in found])
        return [Charted(each, old.series) for each, old in zip(incidents, found, strict=True)]

    def _permitted(self, rows: list[T]) -> list[T]:
        without_texts = [withheld(row) for row in rows]
        return rows if without_texts == rows or self._may_see_texts() else without_texts

    # What the operator saw.

    def _seen_at(self, name: str) -> float:
        return self._seen_timestamp

    def _require_seen(self, names: Sequence[str], action: str) -> None:
        """Also refuse to replace or end a rehearsal that the operator has not seen."""
        super()._require_seen(names, action)
        if action not in ("inject", "uninject"):
            return
        for name in names:
            settings = self.worker.view.settings_of(name)
            running = settings.rehearsal_at(self.worker.now())
            if not running or settings.timestamp <= self._seen_timestamp:
                continue
            if settings.stored["inject"]["since"] > self._seen_timestamp:
                raise ConflictError(
                    f"Since you looked, {running.actor or 'someone'} has started a rehearsal "
                    f"on {name}: {running.fault}."
                )

    def _note_reading(self) -> None:
        if self.shown_timestamp is None:
            self.shown_timestamp = self.worker.view.newest_switch()

    def _unsuitable(self, id: str, problem: str) -> None:
        self.skipped.append(f"{id[:8]} {problem}")  # As much of the id as the list shows.


# One request to the control room, as its pages see it in any framework.

P = ParamSpec("P")

# Each page's name and its path under the dashboard's URL.
PATHS = {
    "changelist": "",
    "add": "add/",
    "shedding": "shedding/",
    "parked": "parked/",
    "components": "components/",
    "incidents": "incidents/",
    "failures": "failures/",
    "report": "report/",
    "styles": "assets/room.css",
    "script": "assets/room.js",
    "history": "<path:object_id>/history/",
    "delete": "<path:object_id>/delete/",
    "change": "<path:object_id>/change/",
}
# The pages that have a tab, and its label.
TABS = {
    "changelist": "Overview",
    "incidents": "Incidents",
    "shedding": "Load shedding",
    "parked": "Parked calls",
    "components": "Components",
    "failures": "Failures",
    "report": "Availability",
}
SUBMISSION = "submission"  # The field with a form's token, by which it takes effect only once.
LIVE_HEADER = "Breakerboard-Live"  # The script asks with it, and gets the page without its frame.
LOGGED_OUT = "Nothing was changed, because you were logged out. Once logged in, try again."

# A name in a URL is escaped as Django's admin does it, whose own log links to these pages.
_ESCAPES = {ord(sign): f"_{ord(sign):02X}" for sign in '":/_#?;@&=+$,[]<>%\\'}
_ESCAPED = re.compile("|".join(_ESCAPES.values()))


class Forbidden(Exception):
    """The operator lacks a permission. The framework answers 403."""


class Html(NamedTuple):
    title: str
    body: str
    parent: tuple[str, str] | None  # A name and a URL, for the breadcrumbs.


class Redirect(NamedTuple):
    url: str


Reply = Html | Redirect | File


class Fields(Protocol):
    def get(self, key: str, default: str, /) -> str: ...

    def getlist(self, key: str, /) -> list[str]: ...

    def keys(self) -> Iterable[str]: ...

    def __contains__(self, key: object, /) -> bool: ...


class DashboardRequest(ABC):
    breakers: BaseRegistry
    base: str  # The overview's URL.
    is_post: bool
    is_live: bool
    accept: str  # The header.
    query: Mapping[str, str]
    form: Fields
    actor: str
    may: Mapping[str, bool]  # view, change, add and delete.
    zone: tzinfo | None = UTC  # None is the system's.
    command: str  # How its operators reach the command line.
    has_shown_conflicts = False

    @abstractmethod
    def csrf(self) -> Mapping[str, str]:
        """Return the hidden fields that a form must send back."""

    @abstractmethod
    def show_message(self, level: str, text: str) -> None:
        """Add a message to the next page, unless the same one is waiting to be shown."""

    @abstractmethod
    def may_see_arguments(self) -> bool:
        """Tell whether parked arguments and errors' texts, with customers' data, may be shown."""

    @abstractmethod
    def may_inject(self) -> bool:
        """Tell whether the operator may make real calls fail, to rehearse a fault."""

    @cached_property
    def messages(self) -> list[tuple[str, str]]:
        """The level and text of each that this request has flashed."""
        return []

    def flash(self, level: str, text: str) -> None:
        """Show a success, warning or error on the next page. A live refresh shows none."""
        self.messages.append((level, text))
        if not self.is_live:
            self.show_message(level, text)

    def hidden_fields(self) -> Mapping[str, str]:
        """Return what every form that changes something must send back."""
        return {**self.csrf(), SUBMISSION: secrets.token_hex(16)}

    def sent(self) -> list[tuple[str, str]]:
        """Return the fields of the form that was sent, without its `hidden_fields`."""
        hidden = self.hidden_fields()
        keys = [key for key in list(self.form.keys()) if key not in hidden]
        return [(key, value) for key in keys for value in self.form.getlist(key)]

    def confirm(self, action: str, names: Sequence[str]) -> None:
        """Tell the operator of a change that the store took."""
        self.flash("success", wording.changed(action, list(names)))

    def require(self, permission: str) -> None:
        if not self.may[permission]:
            raise Forbidden

    @cached_property
    def control(self) -> PageControl:
        """It refuses to overwrite what others have changed since the form was drawn."""
        return PageControl(self.breakers.control, self.seen_at(), self.may_see_arguments)

    def seen_at(self) -> float:
        """Return how new the page was when the operator last loaded or acknowledged it."""
        with suppress(ValueError):
            return values.number(self.posted("seen"))
        return inf

    def seen(self) -> str:
        """Return what a form sends back to say how new the page was.

        A form that was refused for another reason than a conflict stays as old as it was.
        """
        sent = inf if self.has_shown_conflicts else self.seen_at()
        return repr(min(sent, self.control.shown_timestamp or 0.0))

    @property
    def signed(self) -> dict[str, Any]:
        """The `actor` and `reason` of a change."""
        return {"actor": self.actor, "reason": self.posted("reason")}

    def posted(self, key: str) -> str:
        return self.form.get(key, "").strip()

    def param(self, key: str) -> str:
        return self.query.get(key, "").strip()

    def attempt(self, change: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> bool:
        """Make a change, or show why it was not made and return False."""
        try:
            change(*args, **kwargs)
            return True
        except ConfigError as error:
            self.has_shown_conflicts = isinstance(error, ConflictError)
            self.flash("error", f"{error} Nothing was changed.")
        except StoreError as error:
            self.flash("error", f"The change was not confirmed. {error}")
        return False

    def url(self, page: str, name: str = "", **query: str) -> str:
        if name in (".", ".."):  # A browser would resolve these. Names are trimmed when read.
            name += " "
        path = PATHS[page].replace("<path:object_id>", quote(name.translate(_ESCAPES)))
        if page in ("styles", "script"):
            query = {"v": asset(path.removeprefix("assets/")).headers["ETag"].strip('"')}
        wanted = {key: value for key, value in query.items() if value}
        return self.base + path + (f"?{urlencode(wanted)}" if wanted else "")

    def here(self, **changes: object) -> str:
        """Link to this page with another query."""
        query = {**dict(self.query.items()), **changes}
        return "?" + urlencode({key: value for key, value in query.items() if value})

    def when(self, moment: datetime, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
        return moment.astimezone(self.zone).strftime(form)

    def render(
        self, page: str, title: str, parent: tuple[str, str] | None = None, **context: Any
    ) -> Html:
        context = {"stale": "", **context, "page": page, "store": self.control.worker.store}
        body = templates().get_template(f"{page}.html").render(context, request=self, may=self.may)
        return Html(title, body, parent)


def name_in(object_id: str) -> str:
    return _ESCAPED.sub(lambda escape: chr(int(escape[0][1:], 16)), object_id)


@cache
def asset(name: str) -> File:
    content = (files("cb_core.operator.dashboard") / "assets" / name).read_bytes()
    kind = "text/css" if name.endswith(".css") else "text/javascript"
    tag = hashlib.sha256(content).hexdigest()[:12]
    headers = {"ETag": f'"{tag}"', "Cache-Control": "private, max-age=86400"}
    return File(content, f"{kind}; charset=utf-8", headers=headers)


@cache
def templates() -> "Environment":
    import jinja2  # Only a worker that draws a page pays for the import.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cb_core.operator.dashboard"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        words=wording, values=values, policy=policy, health=Health.of, tabs=TABS
    )
    return environment
