"""A mail backend that puts the project's own behind a breaker, and can park its messages."""

import smtplib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from email.utils import formatdate, make_msgid
from functools import cache
from typing import Any, NamedTuple

from django.conf import settings
from django.core import mail
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.utils import DNS_NAME
from django.utils.module_loading import import_string

from cb_core import ConfigError, ParkError, park
from cb_core.calls import decorator
from cb_core.calls.keyed import KeyedSites
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.clients.errors import error_types
from cb_core.runtime.options import read_options as read_call_options
from cb_core.util import values
from cb_core.util.logs import log
from cb_core.util.text import clean_name, describe, quoted
from cb_django import breakers, conf, stored_mail

_PATH = f"{__name__}.ProtectedEmailBackend"
_OWN_OPTIONS = ("wraps", "breaker", "park")
_SMTP_SECONDS = 15  # Without EMAIL_TIMEOUT, smtplib waits for ever.
_LARGEST = 8 * 1024 * 1024
_ERRORS = error_types(globals(), "Mail", *[smtplib.SMTPServerDisconnected] * 2)
# Does the work of a caller's own call. In a replay there is none.
_live_work: ContextVar[Callable[[], Any] | None] = ContextVar("breakerboard_mail", default=None)


class Options(NamedTuple):
    backend: Any
    breaker: str
    parks: bool


def read_options(own: Mapping[str, Any]) -> Options:
    """Read `MAIL`, under what a mailer's OPTIONS say."""
    given = conf.read().get("mail", {})
    if not isinstance(given, Mapping):
        raise ConfigError(f"MAIL must be a dict, such as {{'park': True}}, not {quoted(given)}.")
    named = values.known_keys(given, _OWN_OPTIONS, "option of MAIL")
    named |= {key: own[key] for key in _OWN_OPTIONS if key in own}
    path = str(named.get("wraps", "django.core.mail.backends.smtp.EmailBackend")).strip()
    try:
        backend = import_string(path)
    except ImportError as error:
        raise ConfigError(f"Cannot import wraps={quoted(path)} ({describe(error)}).") from None
    if not isinstance(backend, type) or issubclass(backend, ProtectedEmailBackend):
        raise ConfigError(f"Invalid wraps={quoted(path)}: expected the real mail backend.")
    parks = values.read("park", named.get("park", False), values.flag)
    return Options(backend, clean_name(named.get("breaker", "mail")), parks)


def protected_mailers() -> list[Mapping[str, Any]]:
    """Return the OPTIONS of each mailer that uses this backend."""
    mailers = getattr(settings, "MAILERS", None) or {"": {"BACKEND": settings.EMAIL_BACKEND}}
    return [each.get("OPTIONS", {}) for each in mailers.values() if each.get("BACKEND") == _PATH]


def declare_for_replays() -> None:
    """A replayer sends no mail of its own first, and must know the function all the same."""
    with suppress(ConfigError):  # The system check reports it.
        for options in protected_mailers():
            _protected(read_options(options).breaker, True)


class ProtectedEmailBackend(BaseEmailBackend):
    def __init__(self, fail_silently: bool = False, **kwargs: Any) -> None:
        self.fail_silently, self.alias = fail_silently, kwargs.get("alias")
        options = read_options(kwargs)
        theirs = {key: value for key, value in kwargs.items() if key not in _OWN_OPTIONS}
        # It must raise, so that its failures are counted.
        self._backend = options.backend(**theirs)
        if getattr(self._backend, "timeout", 0) is None:
            self._backend.timeout = _SMTP_SECONDS
        # A replay could not rebuild a connection that has a server or a password of its own.
        is_custom = self.alias is None and any(value is not None for value in theirs.values())
        host = theirs.get("host") if is_custom else None
        self._name = options.breaker
        self._host = None if host in (None, getattr(settings, "EMAIL_HOST", None)) else host
        self._parks = options.parks and not is_custom
        self._stays_open = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_backend"), name)

    def open(self) -> bool | None:
        was_open, self._stays_open = self._stays_open, True
        if not self._parks:  # Otherwise the first message connects, and is parked if it cannot.
            try:
                self._run(self._backend.open)
            except Exception as error:
                self._stays_open = was_open
                self._raise_unless_silent(error)
                return None
        return not was_open

    def close(self) -> None:
        self._stays_open = False
        self._disconnect()

    def send_messages(self, email_messages: Iterable[EmailMessage]) -> int:
        """Return how many were sent or parked."""
        count = 0
        try:
            for message in email_messages:
                try:
                    count += bool(message.recipients() and self._send(message))
                except Exception as error:
                    self._raise_unless_silent(error)
        finally:
            if not self._stays_open:
                self._disconnect()
        return count

    def _send(self, message: EmailMessage) -> object:
        if not self._parks:
            return self._run(lambda: self._transmit(message))
        headers = {name.lower() for name in message.extra_headers}
        # A message that was taken just before its server died is then known as the same one.
        fixed = {"Message-ID": make_msgid(domain=str(DNS_NAME)), "Date": formatdate(localtime=True)}
        own = copy(message)
        own.extra_headers = {k: v for k, v in fixed.items() if k.lower() not in headers}
        own.extra_headers.update(message.extra_headers)
        try:
            stored = stored_mail.write(own)
        except ValueError as why:
            log.warning("In an outage, this mail could not be parked: %s.", why)
            return self._run(lambda: self._transmit(message))
        try:
            return self._run(lambda: self._transmit(own), stored)
        finally:  # Some backends leave their result on the message.
            vars(message).update(vars(own), extra_headers=message.extra_headers)

    def _run(self, work: Callable[[], Any], stored: Mapping[str, Any] | None = None) -> Any:
        token = _live_work.set(work)
        try:
            if stored is None:
                return _protected(self._name, False, bool(self._host))(self._host)
            return _protected(self._name, True)(stored, self.alias)
        finally:
            _live_work.reset(token)

    def _transmit(self, message: EmailMessage) -> Any:
        """Send one message, outside the breaker."""
        try:
            self._backend.open()
            return self._backend.send_messages([message])
        except BaseException:
            self._disconnect()  # So that the next message connects afresh.
            raise

    def _disconnect(self) -> None:
        with suppress(OSError):  # What was sent has been accepted.
            self._backend.close()

    def _raise_unless_silent(self, error: Exception) -> None:
        is_anymails = "anymail.exceptions.AnymailError" in lineage(error)
        is_a_bug = isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)
        if not self.fail_silently or is_abort(error) or (is_a_bug and not is_anymails):
            raise error
        if isinstance(error, ParkError):
            log.warning("%s", error)


def _send(message: Any, mailer: str | None = None) -> Any:
    if work := _live_work.get():
        return work()
    backend: Any = getattr(mail, "mailers")[mailer] if mailer else mail.get_connection()  # noqa: B009
    try:
        rebuilt = stored_mail.read(message)
        if isinstance(backend, ProtectedEmailBackend):
            return backend._transmit(rebuilt)
        return backend.send_messages([rebuilt])
    finally:
        backend.close()


def _is_the_messages_fault(error: Exception) -> bool:
    is_refused = "anymail.exceptions.AnymailRecipientsRefused" in lineage(error)
    is_malformed = isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)
    return is_refused or is_malformed or isinstance(error, smtplib.SMTPNotSupportedError)


@cache
def _protected(name: str, parks: bool, by_host: bool = False) -> Callable[..., Any]:
    fallback = {Exception: park(name="send_mail", max_bytes=_LARGEST)} if parks else None
    given = {"ignore": _is_the_messages_fault, "fallback": fallback}
    options, declaration = read_call_options(given, may_park=True)
    site = breakers._site(name, replace(options, errors=_ERRORS), declaration)
    keyed = KeyedSites(site, lambda host: host, declaration) if by_host else None
    protected: Callable[..., Any] = decorator.wrap(site, _send, keyed, breakers._catalog)
    return protected
