"""Know a write's redirect, whose refusal must not tell the caller that nothing was sent.

Most clients do not link the two requests. But the redirect is the next that their thread or task
sends, and it goes where the response said.
"""

from contextlib import suppress
from contextvars import ContextVar
from urllib.parse import unquote, urljoin, urlsplit

_target: ContextVar[object] = ContextVar("breakerboard_redirect", default=None)
expected = _target.get


def expect(url: str, location: str) -> None:
    with suppress(ValueError):  # The client will not follow it either.
        _target.set(_place(urljoin(url, location)))


def arrives(url: str) -> bool:
    """Tell whether this is the expected request. None is expected after it."""
    target = _target.get()
    _target.set(None)
    return _place(url) == target


def _place(url: str) -> object:
    parts = urlsplit(url)
    return parts.hostname, unquote(parts.path) or "/"
