"""The control room's pages. The Django admin and the Flask blueprint both serve them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from cb_core.circuit import policy
from cb_core.control_room.dashboard import breaker, overview
from cb_core.control_room.dashboard.health import Health
from cb_core.errors import StoreError
from cb_core.features import control_room_parts
from cb_core.features.history.layout import DAY, SUBMISSIONS, read_page
from cb_core.fleet import codec
from cb_core.operator import wording
from cb_core.operator.exports import File
from cb_core.operator.request import (
    ASSETS,
    SUBMISSION,
    DashboardRequest,
    Forbidden,
    Redirect,
    Reply,
    Tab,
    Template,
    asset,
    name_in,
    path_of,
    render,
)
from cb_core.stores.base import Page, new_mark
from cb_core.util import clock, values

if TYPE_CHECKING:
    from jinja2 import Environment

__all__ = ["PATHS", "Forbidden", "Html", "Redirect", "serve", "templates"]

TABS = {"changelist": Tab("Overview", overview.overview)}
TABS |= {
    page: tab
    for part in control_room_parts().values()
    for page, tab in getattr(part, "TABS", {}).items()
}
_VIEWS: dict[str, Callable[..., Reply]] = {
    **{page: tab.view for page, tab in TABS.items()},
    "add": breaker.add,
    "styles": lambda _: asset("styles"),
    "script": lambda _: asset("script"),
    "history": breaker.history,
    "delete": breaker.remove,
    "change": breaker.detail,
}
PATHS = {page: path_of(page) for page in _VIEWS}
_NEEDS = {"add": "add", "delete": "delete"}  # The rest need "view".

WAIT_SECONDS = 20.0  # For the answer to the first copy of a form.
FRESH_SECONDS = 10.0  # An older answer is not repeated as news: things may have changed since.
_POLL_SECONDS = 0.1


class Html(NamedTuple):
    """A page, for the framework to put in its frame."""

    title: str
    body: str
    parent: tuple[str, str] | None  # A name and a URL, for the breadcrumbs.


def serve(page: str, request: DashboardRequest, **arguments: Any) -> Html | Redirect | File:
    """Answer a request whose CSRF token the framework has checked. It may raise `Forbidden`."""
    if not (page in ASSETS and any(request.may.values())):
        request.require(_NEEDS.get(page, "view"))
    if request.is_post and page != "add":
        request.require("change")
    url = request.url(page, name_in(arguments.get("object_id", "")))
    try:
        reply = _once(request, url, lambda: _view(page, request, arguments))
    except StoreError as error:
        if request.is_post and not request.messages:
            request.flash("error", "The change was not confirmed.")
        reply = render("unavailable", "Circuit breakers", error=error)
    if request.is_live and isinstance(reply, Redirect):  # What the open page shows is gone.
        reply = render("gone", "Circuit breakers")
    return _draw(request, reply) if isinstance(reply, Template) else reply


def _view(page: str, request: DashboardRequest, arguments: dict[str, Any]) -> Reply:
    try:
        return _VIEWS[page](request, **arguments)
    except breaker.UnknownBreakerError as error:
        request.flash("warning", str(error))
        return Redirect(request.url("changelist"))


def _draw(request: DashboardRequest, reply: Template) -> Html:
    template, store = templates().get_template(f"{reply.name}.html"), request.operator.worker.store
    body = template.render(
        reply.context, page=reply.name, store=store, request=request, may=request.may
    )
    return Html(reply.title, body, reply.parent)


@cache
def templates() -> "Environment":
    """A template has each feature's `control_room` module under the feature's name."""
    import jinja2  # Only a worker that draws a page pays for the import.

    parts = control_room_parts()
    packages = [__name__, *(part.__name__.rpartition(".")[0] for part in parts.values())]
    with_templates = [each for each in packages if files(each).joinpath("templates").is_dir()]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(list(map(jinja2.PackageLoader, with_templates))),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        parts, words=wording, values=values, policy=policy, health=Health.of, tabs=TABS
    )
    return environment


def _once(request: DashboardRequest, url: str, view: Callable[[], Reply]) -> Reply:
    """Run the view at `url`, unless a copy of its form has. A view that has acted redirects."""
    if not (request.is_post and request.posted(SUBMISSION)) or request.is_live:
        return view()
    submission = _Submission(request)
    try:
        if repeated := submission.claim_or_repeat(url):
            return repeated
    except StoreError:  # Switches must work even where the history's pages do not.
        return view()
    reply = None
    try:
        return (reply := view())
    finally:
        with suppress(StoreError):
            submission.finish(reply)


class _Submission:
    """Makes a form take effect once, however many copies are sent, to whichever workers.

    Each form carries a random token. The first copy claims it in the store, and leaves its answer
    there. A later copy waits for that answer and repeats it: after a double click, the browser
    shows only the answer to the second.
    """

    def __init__(self, request: DashboardRequest) -> None:
        self._request, self._worker = request, request.operator.worker
        # The Back button brings back a token, and another button may be pressed with it.
        fields = sorted(pair for pair in request.sent() if pair[0] != "seen")
        content = (request.posted(SUBMISSION), request.actor, fields)
        self._name = sha256(ascii(content).encode()).hexdigest()[:32]
        self._mark = new_mark()

    def claim_or_repeat(self, url: str) -> Redirect | None:
        """Return None if this copy is the one to act."""
        worker = self._worker
        give_up_at = worker.now() + WAIT_SECONDS
        while True:
            found = read_page(worker.sync.run(self._claim, briefly=True), dict)
            if found.get("mark") == self._mark:
                return None
            if "url" in found:
                return self._repeat(found)
            if worker.now() >= give_up_at:
                self._request.flash(
                    "warning",
                    "This form was sent before, and its result is not known. "
                    "Check below whether it took effect.",
                )
                return Redirect(url)
            clock.sleep(worker.clock, _POLL_SECONDS)

    def _claim(self) -> Page | None:
        store, claim = self._worker.store, self._page({"mark": self._mark})
        if store.write_pages([claim], claim._replace(data=None)):
            return claim
        return next(iter(store.pages([SUBMISSIONS], [self._name])), None)

    def _repeat(self, answer: Mapping[str, Any]) -> Redirect:
        request = self._request
        if self._worker.store_time() - answer["at"] <= FRESH_SECONDS:
            for level, text in answer["messages"]:
                request.flash(level, text)
        else:
            request.flash(
                "warning",
                f"This form was already sent at {request.when(codec.utc(answer['at']))}, "
                "so nothing was done this time. To do it again, use this page.",
            )
        return Redirect(answer["url"])

    def finish(self, reply: Reply | None) -> None:
        """Leave the answer. A form that was refused gives up its claim, and may be sent again."""
        worker, page = self._worker, Page(SUBMISSIONS, self._name, None)
        if isinstance(reply, Redirect):
            messages = self._request.messages
            page = self._page({"url": reply.url, "messages": messages, "at": worker.store_time()})
        worker.sync.run(lambda: worker.store.write_pages([page]), briefly=True)

    def _page(self, fields: Mapping[str, Any]) -> Page:
        expires = self._worker.store_time() + DAY
        return Page(SUBMISSIONS, self._name, codec.dump(fields), expires)
