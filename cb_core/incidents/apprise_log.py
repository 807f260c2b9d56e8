"""Apprise says why a send failed only in its log, which also has URLs, headers and replies."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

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


def failure(logged: Sequence[logging.LogRecord]) -> Failure:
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
