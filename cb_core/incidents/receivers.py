"""Send messages through Apprise. A URL is a secret, so no error, log or record shows one."""

import hashlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from string import whitespace
from typing import Any, NamedTuple

from cb_core.errors import ConfigError
from cb_core.incidents.messages import Message

# These log URLs, headers and replies.
_LIBRARIES = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")
_SEPARATORS = whitespace + ",;|"
_BETWEEN_URLS = re.compile(rf"[{_SEPARATORS}\s]+(?=[a-z][a-z0-9+.-]*://)", re.IGNORECASE)
_URL_AS_AN_OPTION = re.compile(r"=https?://", re.IGNORECASE)  # Such as an avatar's or a link's.
_STATUS = re.compile(r"\berror[= ]+([1-5]\d\d)\b", re.IGNORECASE)
_KEY_ROUNDS = 20_000

_withheld: ContextVar[list[str] | None] = ContextVar("breakerboard_withheld", default=None)


class Receiver:
    def __init__(self, url: str, position: int, sending: ContextVar[Any]) -> None:
        self._url, self._sending = url, sending
        self._position = position
        scheme = re.match(r"([a-z][a-z0-9]{0,19})://", url, re.IGNORECASE)
        self.label = f"URL {position}" + (f" ({scheme[1].lower()})" if scheme else "")
        # The second one would be sent to the first one's host.
        self._has_two_urls = _URL_AS_AN_OPTION.sub("", url).count("://") > 1

    def check(self) -> None:
        if self._has_two_urls:
            raise ConfigError(
                f"Invalid notify: URL number {self._position} has another URL inside it. "
                "Put a comma between them, or give a list."
            )
        try:
            # Loading Apprise's plugins gives one, which a test suite may turn into an error.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                service = self._service()
        except ImportError:
            raise ConfigError(
                "notify needs Apprise. Install it with: pip install 'breakerboard[notify]'"
            ) from None
        if service is None:
            raise ConfigError(
                f"Invalid notify: Apprise cannot use URL number {self._position}, which is "
                "not shown because it is a secret. Check its scheme and its tokens. A plain "
                "webhook is jsons://host/path, or json://host/path without TLS."
            )

    @cached_property
    def key(self) -> str:
        """Equal wherever the URL is. It is short and slow to make, so it gives no password away."""
        url = self._url.encode(errors="replace")
        return hashlib.pbkdf2_hmac("sha256", url, b"breakerboard", _KEY_ROUNDS, 4).hex()

    def send(self, message: Message) -> str | None:
        """Return what went wrong, if anything did. It blocks, within Apprise's timeouts."""
        token = self._sending.set(True)  # So that OUTGOING lets it pass.
        try:
            service = self._service()
            if service is None:
                return "Apprise cannot use the URL"
            # Not `Apprise.notify`, whose threads would not see these context variables.
            with _logs_withheld() as logged:
                if service.notify(
                    body=message.body,
                    title=message.title,
                    notify_type=message.level,
                    body_format="text",
                ):
                    return None
        except ImportError:
            return "Apprise is not installed"
        except Exception as error:
            return f"Apprise raised {type(error).__name__}"
        finally:
            self._sending.reset(token)
        if status := _STATUS.search("\n".join(logged)):
            return f"it answered with status {status[1]}"
        is_unreachable = any("connection error" in line.lower() for line in logged)
        return "it cannot be reached, or is too slow" if is_unreachable else "it took no message"

    def _service(self) -> Any:
        from apprise import Apprise

        if self._has_two_urls:
            return None
        with _logs_withheld(), suppress(Exception):
            return Apprise.instantiate(self._url)
        return None


class Receivers(NamedTuple):
    all: Sequence[Receiver]
    dashboard_url: str


def read_receivers(given: object, dashboard_url: str, sending: ContextVar[Any]) -> Receivers | None:
    """Take a list of URLs, or one text with commas, semicolons or spaces between them."""
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(x, str | None) for x in listed):
        raise ConfigError("Invalid notify: it must be a list of Apprise URLs, each as text.")
    # An empty one is what an environment variable that is not set gives.
    urls = [
        url
        for text in listed
        for url in _BETWEEN_URLS.split((text or "").strip().strip(_SEPARATORS))
    ]
    unique = dict.fromkeys(filter(None, urls))
    receivers = [Receiver(url, urls.index(url) + 1, sending) for url in unique]
    return Receivers(receivers, dashboard_url) if receivers else None


@contextmanager
def _logs_withheld() -> Iterator[list[str]]:
    """Keep what the libraries log in this context from every handler, and give their warnings."""
    for name, logger in list(logging.Logger.manager.loggerDict.items()):
        if name.partition(".")[0] in _LIBRARIES and isinstance(logger, logging.Logger):
            logger.addFilter(_withhold)
    logged: list[str] = []
    token = _withheld.set(logged)
    try:
        yield logged
    finally:
        _withheld.reset(token)


def _withhold(record: logging.LogRecord) -> bool:
    logged = _withheld.get()
    if logged is not None and record.levelno >= logging.WARNING:
        logged.append(record.getMessage())
    return logged is None
