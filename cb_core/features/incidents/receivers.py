"""Send messages through Apprise. A URL is a secret, so no error, log or record shows one."""

import hashlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib.util import find_spec
from string import whitespace
from typing import Any, NamedTuple

from cb_core.errors import ConfigError
from cb_core.features.incidents.messages import Message

# Apprise says why a send failed only in its log, which also has URLs, headers and replies.

_LIBRARIES = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")
_HTTP_STATUS = re.compile(r"\berror[= ]+([1-5]\d\d)\b", re.IGNORECASE)
_SMTP_CODE = re.compile(r"(?:^Socket Exception: .*?\(|^SMTP recipient .* refused: )([45]\d\d)\b")
# Slack's API gives these, like its lasting refusals, in a reply with the status 200.
_SLACK_IS_UNWELL = re.compile(
    r"^Response Details:.*"
    r"(internal_error|fatal_error|service_unavailable|request_timeout|ratelimited)",
    re.DOTALL,
)

_withheld: ContextVar[list[logging.LogRecord] | None] = ContextVar(
    "breakerboard_withheld", default=None
)


class Failure(NamedTuple):
    problem: str
    is_final: bool = False  # Sending the same message again would not help.


@contextmanager
def withheld() -> Iterator[list[logging.LogRecord]]:
    """Give what the libraries log in this context, and keep it from every handler."""
    for name, logger in list(logging.Logger.manager.loggerDict.items()):
        if name.partition(".")[0] in _LIBRARIES and isinstance(logger, logging.Logger):
            logger.addFilter(_withhold)
    # A mail server's reply is logged for debugging only, so no level may hide it from the filter.
    logging.getLogger("apprise").isEnabledFor = _is_enabled_for  # type: ignore[method-assign]
    logged: list[logging.LogRecord] = []
    token = _withheld.set(logged)
    try:
        yield logged
    finally:
        _withheld.reset(token)


def _is_enabled_for(level: int) -> bool:
    logger = logging.getLogger("apprise")
    return _withheld.get() is not None or logging.Logger.isEnabledFor(logger, level)


def _withhold(record: logging.LogRecord) -> bool:
    logged = _withheld.get()
    if logged is not None:
        logged.append(record)
    return logged is None


def _logged_failure(logged: Sequence[logging.LogRecord]) -> Failure:
    """Explain a failed send. It is final only if it is for every target that failed."""
    found = [each for record in logged if (each := _read(record))]
    return min(found, key=lambda each: each.is_final, default=Failure("it took no message"))


def _read(record: logging.LogRecord) -> Failure | None:
    line = record.getMessage()
    if code := _SMTP_CODE.search(line):
        return Failure(f"it answered with code {code[1]}", is_final=code[1] >= "500")
    if unwell := _SLACK_IS_UNWELL.search(line):
        return Failure(f"it answered with {unwell[1]}")
    if line.startswith("Socket Exception"):
        return Failure("it cannot be reached, or is too slow")
    if record.levelno < logging.WARNING or not (found := _HTTP_STATUS.search(line)):
        return None
    status = int(found[1])
    if status == 200:
        return Failure("it refused the message", is_final=True)
    is_final = 400 <= status < 500 and status not in (408, 409, 425, 429)
    return Failure(f"it answered with status {status}", is_final)


# Services that wake someone. Each incident is one alert there, under a key that resolves it.

PAGER_SCHEMES = ("pagerduty", "opsgenie", "jira", "splunk", "victorops")


def page(service: Any, scheme: str, message: Message) -> bool:
    """Raise the alert through Apprise's plugin, or resolve it if the message is a success."""
    if scheme == "pagerduty":
        service.dedup, service.action = message.key, "map"
    elif scheme in ("splunk", "victorops"):
        service.entity_id, service.action = message.key, "map"
    elif message.level == "success":
        return _close_by_alias(service, scheme, message)
    else:
        service.alias, service.action = message.key, "new"
        # With a request for each responder, Opsgenie would take all but the first for duplicates.
        service.batch_size = service.default_batch_size
    return message.send_through(service)


def _close_by_alias(service: Any, scheme: str, message: Message) -> bool:
    """The plugins for Opsgenie and Jira can only close an alert that the same object opened."""
    import requests
    from apprise.plugins.jira import JIRA_API_LOOKUP
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    regions = JIRA_API_LOOKUP if scheme == "jira" else OPSGENIE_API_LOOKUP
    url = f"{regions[service.region_name]}/{message.key}/close"
    note = {"source": "Breakerboard", "note": message.body}
    is_accepted, _ = service._fetch(requests.post, url, note, {"identifierType": "alias"})
    return bool(is_accepted)


# Receivers, one for each URL.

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
        self.is_pager = self._scheme in PAGER_SCHEMES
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
        with withheld() as logged:
            if self.is_pager:
                is_sent = page(service, self._scheme, message)
            else:
                is_sent = message.send_through(service)
        return None if is_sent else _logged_failure(logged)

    def _service(self) -> Any:
        from apprise import Apprise

        if self._has_two_urls:
            return None
        with withheld(), suppress(Exception):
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
