"""Make a form take effect once, however often it is sent and whichever workers get the copies.

Each form carries a random token. The first copy claims it in the store, and leaves its answer
there. A later copy waits for that answer and repeats it: after a double click, the browser shows
only the answer to the second.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from cb_core.errors import StoreError
from cb_core.features.history.layout import DAY, SUBMISSIONS, read_page
from cb_core.fleet import codec
from cb_core.operator.dashboard.request import SUBMISSION, DashboardRequest, Redirect, Reply
from cb_core.stores.base import Page, new_mark
from cb_core.util import clock

WAIT_SECONDS = 20.0  # For the first copy's answer.
FRESH_SECONDS = 10.0  # An older answer is not repeated as news: things may have changed since.
_POLL_SECONDS = 0.1


def once(request: DashboardRequest, url: str, view: Callable[[], Reply]) -> Reply:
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
    def __init__(self, request: DashboardRequest) -> None:
        self._request, self._worker = request, request.control.worker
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
