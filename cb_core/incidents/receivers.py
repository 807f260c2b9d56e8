"""Send messages through Apprise. A URL is a secret, so no error, log or record shows one."""

import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from importlib.util import find_spec
from string import whitespace
from typing import Any, NamedTuple

from cb_core.errors import ConfigError
from cb_core.incidents import apprise_log, pagers
from cb_core.incidents.apprise_log import Failure
from cb_core.incidents.messages import Message

_SEPARATORS = whitespace + ",;|"
_BETWEEN_URLS = re.compile(rf"[{_SEPARATORS}\s]+(?=[a-z][a-z0-9+.-]*://)", re.IGNORECASE)
_URL_AS_AN_OPTION = re.compile(r"=https?://", re.IGNORECASE)  # Such as an avatar's or a link's.
_KEY_ROUNDS = 20_000

Unprotected = Callable[[], AbstractContextManager[None]]  # Within it, no breaker sees a request.


class Result(NamedTuple):
    """What became of a message. One URL may have several targets, such as channels or addresses."""

    failure: Failure | None = None
    reached: frozenset[str] = frozenset()
    missed: frozenset[str] = frozenset()


class _Targets:
    """Stands in for the record that a plugin keeps, so as to retry only the targets that failed."""

    def __init__(self, url: str, skip: frozenset[str]) -> None:
        self._url, self._skip = url, skip
        self.tried: set[str] = set()
        self.reached: set[str] = set()

    def is_delivered(self, key: object, per_message: bool = False) -> bool:
        target = self._named(key)
        self.tried |= target - self._skip
        return bool(target & (self._skip | self.reached))

    def mark_delivered(self, key: object, per_message: bool = False) -> None:
        self.reached |= self._named(key)

    def _named(self, key: object) -> set[str]:
        """Give a name that the store may keep. A bare object is Apprise's key for all targets."""
        text = f"{self._url} {key!r}".encode(errors="replace")
        return set() if type(key) is object else {_digest(text)}


class Receiver:
    def __init__(self, url: str, position: int, unprotected: Unprotected) -> None:
        self._url, self._unprotected = url, unprotected
        self._position = position
        scheme = re.match(r"([a-z][a-z0-9]{0,19})://", url, re.IGNORECASE)
        self._scheme = scheme[1].lower() if scheme else ""
        self.label = f"URL {position}" + (f" ({self._scheme})" if scheme else "")
        self.is_pager = self._scheme in pagers.SCHEMES
        # The second one would be sent to the first one's host.
        self._has_two_urls = _URL_AS_AN_OPTION.sub("", url).count("://") > 1

    def check(self, *, loads_apprise: bool = True) -> None:
        """Raise `ConfigError` for a wrong URL. Only Apprise can judge its scheme and tokens."""
        if self._has_two_urls:
            raise ConfigError(
                f"Invalid notify: URL number {self._position} has another URL inside it. "
                "Put a comma between them, or give a list."
            )
        if find_spec("apprise") is None:
            raise ConfigError(
                "notify needs Apprise. Install it with: pip install 'breakerboard[notify]'"
            )
        # Loading Apprise's plugins gives one, which a test suite may turn into an error.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            is_usable = self._service() is not None if loads_apprise else bool(self._scheme)
        if not is_usable:
            raise ConfigError(
                f"Invalid notify: Apprise cannot use URL number {self._position}, which is "
                "not shown because it is a secret. Check its scheme and its tokens. A plain "
                "webhook is jsons://host/path, or json://host/path without TLS."
            )

    @property
    def key(self) -> str:
        """Equal wherever the URL is."""
        return _digest(self._url.encode(errors="replace"))

    def send(self, message: Message, skip: frozenset[str] = frozenset()) -> Result:
        """Send to the targets that are not in `skip`. It blocks, within Apprise's timeouts."""
        targets = _Targets(self._url, skip)
        try:
            with self._unprotected():
                failure = self._send(message, targets)
        except ImportError:
            failure = Failure("Apprise is not installed")
        except Exception as error:
            failure = Failure(f"Apprise raised {type(error).__name__}")
        reached = frozenset(targets.reached)
        return Result(failure, reached, frozenset(targets.tried) - reached)

    def _send(self, message: Message, targets: _Targets) -> Failure | None:
        service = self._service()
        if service is None:
            return Failure("Apprise cannot use the URL", is_final=True)
        service.is_delivered, service.mark_delivered = targets.is_delivered, targets.mark_delivered
        # Not `Apprise.notify`, whose threads would not see this context's variables.
        with apprise_log.withheld() as logged:
            if self.is_pager:
                is_sent = pagers.page(service, self._scheme, message)
            else:
                is_sent = message.send_through(service)
        return None if is_sent else apprise_log.failure(logged)

    def _service(self) -> Any:
        from apprise import Apprise

        if self._has_two_urls:
            return None
        with apprise_log.withheld(), suppress(Exception):
            return Apprise.instantiate(self._url)
        return None


class Receivers(NamedTuple):
    all: Sequence[Receiver]
    dashboard_url: str


def read_receivers(given: object, dashboard_url: str, unprotected: Unprotected) -> Receivers | None:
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
    receivers = [Receiver(url, urls.index(url) + 1, unprotected) for url in unique]
    return Receivers(receivers, dashboard_url) if receivers else None


@lru_cache(maxsize=256)
def _digest(secret: bytes) -> str:
    """It is short and slow to make, so it gives no password away."""
    return hashlib.pbkdf2_hmac("sha256", secret, b"breakerboard", _KEY_ROUNDS, 4).hex()
