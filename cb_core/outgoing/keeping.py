"""`last_good` for one HTTP request: its key, what is kept of its response, what it withdraws."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from cb_core.calls.last_good import Entry, answers
from cb_core.calls.last_good.answers import (
    READS,
    Headers,
    lowered,
    values_of,
    without_tracing,
    words_in,
)
from cb_core.calls.last_good.visitor import Visitor, visitor_for
from cb_core.outgoing.request import REDIRECTS, Contents, Reply, Request, address_of
from cb_core.util.clock import Clock

# The headers and query parameters that a key function cannot leave out: those whose names suggest
# who is asking, and in what form.
_TELLS_CALLERS_APART = re.compile(
    "accept|account|auth|baggage|cert|client|cookie|credential|customer|host|jwt|key|lang|locale"
    "|org|pass|project|range|secret|session|tenant|token|user|workspace",
    re.IGNORECASE,
)
_NEW_EACH_TIME = re.compile("idempotency|nonce|request.?id|timestamp", re.IGNORECASE)
_ADDED_IN_SENDING = ("connection", "proxy-authorization")  # By aiohttp, to the request itself.


class _Caller(Visitor):
    """Whoever sends the same request gets the same response, so the request is the visitor.

    But the user's own adapter may sign a copy of it, for the visitor that is being served.
    """

    def __init__(self, url: str, headers: Headers, *, may_be_signed: bool) -> None:
        self._may_be_signed = may_be_signed
        self._url = url
        self._headers = headers

    def identity(self) -> object:
        url = urlsplit(self._url)
        credentials = frozenset(
            (name, value)
            for name, value in (*without_tracing(self._headers), *parse_qsl(url.query))
            if _TELLS_CALLERS_APART.search(name) and not _NEW_EACH_TIME.search(name)
        )
        return url.netloc, credentials, self._may_be_signed and visitor_for(()).identity()

    def fact(self, name: str) -> object:
        return tuple(values_of(self._headers, name))


class Keeping:
    def __init__(self, entry: Entry, request: Request, clock: Clock) -> None:
        self._entry = entry
        self._request = request
        self._clock = clock
        entry.may_answer = not request.is_streamed
        self._contents = _contents_of(request)
        if self._contents is None:
            return
        self._headers = lowered(self._contents.headers)
        self._asked = self._summary()
        credentials, sender = self._contents.credentials, self._contents.sender
        source = (request.method, request.response_type.__module__, credentials, sender)
        whole = (request.url, without_tracing(self._headers), self._contents.body)
        args = (request.native,) if entry.owner.key else whole
        caller = _Caller(request.url, self._headers, may_be_signed=sender is not None)
        entry.place(source, args, {}, caller)

    def _summary(self) -> tuple[object, ...]:
        """Return the request as it stands now, to see whether something below changes it."""
        sent = _contents_of(self._request)
        if sent is None:
            return ()
        headers = [pair for pair in lowered(sent.headers) if pair[0] not in _ADDED_IN_SENDING]
        return self._request.url, without_tracing(headers), sent.body, sent.credentials

    def answered(self, response: Any, whole: Any, *, is_failure: bool) -> None:
        """`whole` is the response with its body, if that was fetched."""
        entry, request = self._entry, self._request
        status, headers = request.status(response), lowered(response.headers.items())
        location = values_of(headers, "location") if status in REDIRECTS else []
        if request.method not in READS:
            if status < 400 or status in (404, 410):
                named = values_of(headers, "location") + values_of(headers, "content-location")
                self._withdraw_paths(*named)
        elif status == 410:
            self._withdraw_paths()
        elif answers.is_withdrawal(status) and (is_failure or not location):
            entry.withdraw()
        elif (200 <= status < 300 or location) and self._contents and not is_failure:
            if answers.forbids_keeping(headers + self._headers):
                entry.withdraw()
            elif self._summary() != self._asked:
                entry.skip(
                    "the request was changed after the breaker saw it",
                    "Add its credentials with the client's own auth option.",
                )
                entry.withdraw()
            elif location:  # The client follows it, and the next request has its own result.
                reply = Reply(status, "", {"Location": location[0]}, None, b"")
                self._keep(reply, headers, is_private="?" in location[0])  # It may be signed.
            elif whole is not None:
                self._keep(request.keep(whole), headers)

    def unanswered(self) -> None:
        """The request may have arrived."""
        if self._request.method not in READS:
            self._withdraw_paths()

    def _keep(self, reply: Reply, headers: Headers, *, is_private: bool = False) -> None:
        kept = {name: text for name, text in reply.headers.items() if name.lower() != "set-cookie"}
        self._entry.keep(
            (*reply._replace(headers=kept), self._clock.time()),
            is_private=is_private or answers.is_private(headers),
            subject=_path_of(self._request.url),
            facts=words_in(headers, "vary"),
        )

    def _withdraw_paths(self, *others: str) -> None:
        """Withdraw every response for the request's own path, and for these."""
        for url in ("", *others):
            with suppress(ValueError):  # It is no URL.
                self._entry.withdraw_all(_path_of(urljoin(self._request.url, url)))

    def restore(self, kept: Any) -> Any:
        *fields, at = kept
        reply, age = Reply(*fields), str(max(0, round(self._clock.time() - at)))
        headers = {**reply.headers, "Breakerboard-Age": age}
        return self._request.restore(reply._replace(headers=headers))


def _contents_of(request: Request) -> Contents | None:
    return request.contents() if request.method in READS and request.can_resend() else None


def _path_of(url: str) -> object:
    return address_of(url), unquote(urlsplit(url).path).rstrip("/")
