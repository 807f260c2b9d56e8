"""One request to the control room, as its pages see it in any framework, and their replies."""

import hashlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import cache, cached_property
from importlib.resources import files
from math import inf
from typing import Any, NamedTuple, ParamSpec, Protocol
from urllib.parse import quote, urlencode

from cb_core.errors import ConfigError, StoreError
from cb_core.fleet.records import HistoryEntry
from cb_core.operator import journal, wording
from cb_core.operator.context import Breakers, ConflictError, Operator
from cb_core.operator.exports import File
from cb_core.util import values

P = ParamSpec("P")

SUBMISSION = "submission"  # The field with a form's token, by which it takes effect only once.
LIVE_HEADER = "Breakerboard-Live"  # The script asks with it, and gets the page without its frame.
LOGGED_OUT = "Nothing was changed, because you were logged out. Once logged in, try again."
ASSETS = {"styles": "assets/room.css", "script": "assets/room.js"}
_PATHS = {
    "changelist": "",
    **ASSETS,
    "history": "<path:object_id>/history/",
    "delete": "<path:object_id>/delete/",
    "change": "<path:object_id>/change/",
}

# A name in a URL is escaped as Django's admin does it, whose own log links to these pages.
_ESCAPES = {ord(sign): f"_{ord(sign):02X}" for sign in '":/_#?;@&=+$,[]<>%\\'}
_ESCAPED = re.compile("|".join(_ESCAPES.values()))


class Forbidden(Exception):
    """The operator lacks a permission. The framework answers 403."""


class Template(NamedTuple):
    name: str
    title: str
    parent: tuple[str, str] | None  # A name and a URL, for the breadcrumbs.
    context: Mapping[str, Any]


def render(
    name: str, title: str, parent: tuple[str, str] | None = None, **context: Any
) -> Template:
    """Reply with the template `name`.html."""
    return Template(name, title, parent, context)


class Redirect(NamedTuple):
    url: str


Reply = Template | Redirect | File


class Tab(NamedTuple):
    """A page that every other page links to."""

    label: str
    view: Callable[["DashboardRequest"], Reply]


class Fields(Protocol):
    def get(self, key: str, default: str, /) -> str: ...

    def getlist(self, key: str, /) -> list[str]: ...

    def keys(self) -> Iterable[str]: ...

    def __contains__(self, key: object, /) -> bool: ...


class DashboardRequest(ABC):
    breakers: Breakers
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
        self.flash("success", wording.changed(action, names))

    def require(self, permission: str) -> None:
        if not self.may[permission]:
            raise Forbidden

    @cached_property
    def operator(self) -> Operator:
        """It refuses to overwrite what others have changed since the form was drawn."""
        may_see_texts = cache(self.may_see_arguments)
        operator = Operator.of(self.breakers, may_see_texts=may_see_texts, is_on_a_page=True)
        with suppress(ValueError):
            operator.seen_at = values.number(self.posted("seen"))
        return operator

    def seen(self) -> str:
        """Return what a form sends back to say how new the page was.

        A form that was refused for another reason than a conflict stays as old as it was.
        """
        sent = inf if self.has_shown_conflicts else self.operator.seen_at
        return repr(min(sent, self.operator.shown_at or 0.0))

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

    def url(self, page: str, name: str = "", /, **query: str) -> str:
        if name in (".", ".."):  # A browser would resolve these. Names are trimmed when read.
            name += " "
        path = path_of(page).replace("<path:object_id>", quote(name.translate(_ESCAPES)))
        if page in ASSETS:
            query = {"v": asset(page).headers["ETag"].strip('"')}
        wanted = {key: value for key, value in query.items() if value}
        return self.base + path + (f"?{urlencode(wanted)}" if wanted else "")

    def here(self, **changes: object) -> str:
        """Link to this page with another query."""
        query = {**dict(self.query.items()), **changes}
        return "?" + urlencode({key: value for key, value in query.items() if value})

    def when(self, moment: datetime, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
        return moment.astimezone(self.zone).strftime(form)

    def recent(self, actions: Collection[str]) -> list[HistoryEntry] | None:
        """Return the last that operators did of these, or None if the store does not answer."""
        with suppress(StoreError):
            entries = journal.history(self.operator, limit=500, operators_only=True)
            return [entry for entry in entries if entry.action in actions][:20]
        return None


def path_of(page: str) -> str:
    """Return a page's route under the dashboard's URL."""
    return _PATHS.get(page, f"{page}/")


def name_in(object_id: str) -> str:
    return _ESCAPED.sub(lambda escape: chr(int(escape[0][1:], 16)), object_id)


@cache
def asset(page: str) -> File:
    content = (files("cb_core.control_room") / "dashboard" / ASSETS[page]).read_bytes()
    kind = "text/css" if page == "styles" else "text/javascript"
    tag = hashlib.sha256(content).hexdigest()[:12]
    headers = {"ETag": f'"{tag}"', "Cache-Control": "private, max-age=86400"}
    return File(content, f"{kind}; charset=utf-8", headers=headers)
