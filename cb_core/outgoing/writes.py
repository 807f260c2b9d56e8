"""Know when a refused request follows a write that was sent, so that the refusal is not taken for
a promise that nothing was.
"""

from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from cb_core.outgoing.request import Request

# Know a write's redirect, whose refusal must not tell the caller that nothing was sent.
# Most clients do not link the two requests. But the redirect is the next that their thread or task
# sends, and it goes where the response said.

_target: ContextVar[object] = ContextVar("breakerboard_redirect", default=None)
expected_redirect = _target.get


def expect_redirect(url: str, location: str) -> None:
    with suppress(ValueError):  # The client will not follow it either.
        _target.set(_place(urljoin(url, location)))


def redirect_arrives(url: str) -> bool:
    """Tell whether this is the expected request. None is expected after it."""
    target = _target.get()
    _target.set(None)
    return _place(url) == target


def _place(url: str) -> object:
    parts = urlsplit(url)
    return parts.hostname, unquote(parts.path) or "/"


# Know an SDK's retry of a write, whose refusal must not tell the caller that nothing was sent.
# An SDK retries above the HTTP client, and raises only its last try's error. So each thread or task
# remembers the writes that it has lately sent. The headers below tell a retry from a new call.
# Without them, any write to the same host may be a retry.

# The tries of one call have the same value. Stripe sends the first, and boto3 the second.
_CALL_IDS = ("idempotency-key", "amz-sdk-invocation-id")
_TRIES_BEFORE = "x-stainless-retry-count"  # Of openai and anthropic.
_REMEMBERED_SECONDS = 900.0  # Longer than those SDKs wait for a reply and then pause.
_MOST_REMEMBERED = 32

# When each call last sent. Tasks inherit the dict, so it is replaced and never changed.
_sent: ContextVar[dict[int, float]] = ContextVar("breakerboard_writes")


class Write(NamedTuple):
    call: int  # A hash, since an origin may hold a password.
    is_retry: bool
    may_be_a_retry: bool

    def note_sent(self, now: float) -> None:
        sent = _without(self.call)
        sent[self.call] = now
        if len(sent) > _MOST_REMEMBERED:
            del sent[next(iter(sent))]
        _sent.set(sent)


def begin_write(request: Request, sender: str, now: float) -> Write:
    """Compare a write with the earlier ones that went through the same `sender`."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    call_id = next((headers[name] for name in _CALL_IDS if name in headers), None)
    call = hash((sender, request.origin, call_id))
    if call_id is None and headers.get(_TRIES_BEFORE) == "0":
        _sent.set(_without(call))
    sent_at = _sent.get({}).get(call)
    was_sent = sent_at is not None and now - sent_at < _REMEMBERED_SECONDS
    is_labelled = call_id is not None or _TRIES_BEFORE in headers
    return Write(call, was_sent and is_labelled, was_sent)


def _without(call: int) -> dict[int, float]:
    sent = dict(_sent.get({}))
    sent.pop(call, None)
    return sent
