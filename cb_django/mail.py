"""A mail backend that puts the project's own behind a breaker, and can park its messages."""

import smtplib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.utils import DNS_NAME

from cb_core import ConfigError, Parked, ParkError, park
from cb_core.calls import decorator, runs
from cb_core.calls.admission import KeyedSites
from cb_core.calls.options import Client
from cb_core.calls.options import read_options as read_call_options
from cb_core.circuit.libraries import is_abort, lineage
from cb_core.features.shedding.rules import shed_only_by_name
from cb_core.outgoing.errors import error_types
from cb_core.util import values
from cb_core.util.logs import log
from cb_core.util.text import clean_name, quoted
from cb_core.util.unwatched import unwatched
from cb_django import breakers, conf
from cb_django.backends import stored_mail

_PATH = f"{__name__}.ProtectedEmailBackend"
_OWN_OPTIONS = ("wraps", "breaker", "park")
_SMTP_SECONDS = 15  # Without EMAIL_TIMEOUT, smtplib waits for ever.
_LARGEST = 8 * 1024 * 1024
_ERRORS = error_types(globals(), "Mail", *[smtplib.SMTPServerDisconnected] * 2)
# Does the work of a caller's own call. In a replay there is none.
_live_work: ContextVar[Callable[[], Any] | None] = ContextVar("breakerboard_mail", default=None)


class _Connected(Exception):
    """Keeps a connection from counting as a success. Only a message that is taken is one."""


class _NotSentError(Exception):
    """The backend raised nothing for a replayed message, but did not count it as sent."""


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
    path = str(named.get("wraps", "django.core.mail.backends.smtp.EmailBackend"))
    backend = conf.wrapped_backend("wraps", path, ProtectedEmailBackend)
    parks = values.read("park", named.get("park", False), values.flag)
    name = clean_name(named.get("breaker", "mail"))
    if own.get("alias") not in (None, "default") and "breaker" not in own:
        name = clean_name(f"{name}/{own['alias']}")  # One server's outage must not stop another.
    return Options(backend, name, parks)


def protected_mailers() -> list[Mapping[str, Any]]:
    """Return the OPTIONS and the alias of each mailer that uses this backend."""
    # Django 6.1 warns whoever reads EMAIL_BACKEND, even in a project that does not set it.
    with warnings.catch_warnings(action="ignore"):
        single: dict[Any, Any] = {None: {"BACKEND": getattr(settings, "EMAIL_BACKEND", None)}}
    mailers = getattr(settings, "MAILERS", None) or single
    return [
        {**each.get("OPTIONS", {}), "alias": alias}
        for alias, each in mailers.items()
        if each.get("BACKEND") == _PATH
    ]


def breaker_names() -> Iterator[str]:
    for options in protected_mailers():
        with suppress(ConfigError):  # The system check reports it.
            yield read_options(options).breaker


def declare_for_replays() -> None:
    """A replayer sends no mail of its own first, and must know the function all the same."""
    for name in breaker_names():
        with suppress(ConfigError):
            _protected(name, True)


class ProtectedEmailBackend(BaseEmailBackend):
    def __init__(self, fail_silently: bool = False, **kwargs: Any) -> None:
        self.fail_silently, self.alias = fail_silently, kwargs.get("alias")
        options = read_options(kwargs)
        shed_only_by_name["Django"].add(options.breaker)  # The settings may not name it.
        theirs = {key: value for key, value in kwargs.items() if key not in _OWN_OPTIONS}
        # It must raise, so that its failures are counted.
        self._backend = options.backend(**theirs)
        if getattr(self._backend, "timeout", 0) is None:
            self._backend.timeout = _SMTP_SECONDS
        # A replay could not rebuild a connection that has a server or a password of its own.
        custom = _beyond_the_settings(kwargs)
        host = custom.get("host")
        self._name = options.breaker
        self._host = None if host in (None, getattr(settings, "EMAIL_HOST", None)) else host
        self._parks = options.parks and not custom
        self._stays_open = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_backend"), name)

    def open(self) -> bool | None:
        was_open, self._stays_open = self._stays_open, True
        if not self._parks:  # Otherwise the first message connects, and is parked if it cannot.
            try:
                with suppress(_Connected):
                    self._run(self._connect)
            except Exception as error:
                self._stays_open = was_open
                self._raise_unless_silent(error)
                return None
        return not was_open

    @unwatched()
    def _connect(self) -> None:
        self._backend.open()
        raise _Connected

    def close(self) -> None:
        self._stays_open = False
        self._disconnect()

    def send_messages(self, email_messages: Iterable[EmailMessage]) -> int:
        """Return how many were sent or parked."""
        count = 0
        try:
            for message in email_messages:
                try:
                    sent = message.recipients() and self._send(message)
                    count += isinstance(sent, Parked) or bool(sent)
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
        if not isinstance(self._backend, smtp.EmailBackend):
            fixed = {}  # Providers' APIs set these themselves, and some refuse a message with them.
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

    @unwatched()
    def _transmit(self, message: EmailMessage) -> Any:
        """Send one message, outside the breaker."""
        runs.note_timeout(True if getattr(self._backend, "timeout", None) else None)
        try:
            self._backend.open()
            return self._backend.send_messages([message])
        except BaseException:
            self._disconnect()  # So that the next message connects afresh.
            raise

    @unwatched()
    def _disconnect(self) -> None:
        with suppress(OSError):  # What was sent has been accepted.
            self._backend.close()

    def _raise_unless_silent(self, error: Exception) -> None:
        is_anymails = "anymail.exceptions.AnymailError" in lineage(error)
        if not self.fail_silently or is_abort(error) or (_is_malformed(error) and not is_anymails):
            raise error
        if isinstance(error, ParkError):
            log.warning("%s", error)


def _beyond_the_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a connection that the one made for a replay would lack."""
    usual = getattr(settings, "MAILERS", {}).get(given.get("alias"), {}).get("OPTIONS", {})
    harmless = ("alias", "timeout", "park", "breaker", "_ignore_unknown_kwargs")
    return {k: v for k, v in given.items() if k not in harmless and v not in (None, usual.get(k))}


def _send(message: Any, mailer: str | None = None) -> Any:
    if work := _live_work.get():
        return work()
    mailers: Any = getattr(mail, "mailers", None)
    # A message from before the project had MAILERS names none of them.
    has_mailers = mailer or (mailers is not None and getattr(settings, "MAILERS", None))
    backend: Any = mailers[mailer or "default"] if has_mailers else mail.get_connection()
    try:
        rebuilt = stored_mail.read(message)
        if isinstance(backend, ProtectedEmailBackend):
            sent = backend._transmit(rebuilt)
        else:
            sent = backend.send_messages([rebuilt])
    finally:
        backend.close()
    if sent == 0:
        raise _NotSentError
    return sent


def _is_malformed(error: Exception) -> bool:
    return isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)


def _is_no_outage(error: Exception) -> bool:
    is_refused = "anymail.exceptions.AnymailRecipientsRefused" in lineage(error)
    is_harmless = isinstance(error, smtplib.SMTPNotSupportedError | _Connected)
    return is_refused or _is_malformed(error) or is_harmless


@cache
def _protected(name: str, parks: bool, by_host: bool = False) -> Callable[..., Any]:
    unordered = park(name="send_mail", max_bytes=_LARGEST, order_by=None)
    fallback = {Exception: unordered} if parks else None
    given = {"ignore": _is_no_outage, "fallback": fallback}
    options, declaration = read_call_options(given, may_park=True)
    site = breakers._site(
        name, replace(options, errors=_ERRORS, client=Client.BACKEND), declaration
    )
    keyed = KeyedSites(site, lambda host: host, declaration) if by_host else None
    protected: Callable[..., Any] = decorator.wrap(
        site, _send, keyed, breakers._catalog.functions.add
    )
    return protected
