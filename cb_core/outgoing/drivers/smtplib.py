"""smtplib. A message is one call. Connecting and the other exchanges count only if they fail."""

import smtplib
import socket
from types import ModuleType
from typing import Any

from cb_core.calls.permit import CallPermit
from cb_core.circuit.libraries import is_refused_mail
from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Command, Driver, run, safely
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook
from cb_core.outgoing.patterns import Server, server_at

_READY, _SHUTTING_DOWN = 220, 421
_SERVER = "_breakerboard_server"  # A client's attribute, from the time that it connects.


class _Unreachable(smtplib.SMTPServerDisconnected, ConnectionError):
    """A server that is down raises the one while connecting, and the other afterwards."""


def _is_outage(error: Exception) -> bool:
    is_the_messages = is_refused_mail(error) or isinstance(error, smtplib.SMTPNotSupportedError)
    # A recipient's 4xx is about that mailbox, as with greylisting.
    return isinstance(error, OSError) and not is_the_messages


_DRIVER = Driver(
    error_types(globals(), "Smtp", _Unreachable, smtplib.SMTPServerDisconnected),
    _is_outage,
    _Unreachable,
    holds_state=False,
)


class _Command(Command):
    def __init__(self, client: Any, server: Server) -> None:
        super().__init__(_DRIVER, server)
        self._client = client

    def has_timeout(self) -> bool:
        own = self._client.timeout  # A number, None, or an object that stands for the default.
        return isinstance(own, int | float) or bool(own and socket.getdefaulttimeout())


class _Exchange(_Command):
    """It returns the server's reply. Only the greeting, which opens a session, may be refused."""

    is_preparation = True

    def __init__(self, client: Any, server: Server, *, is_greeting: bool) -> None:
        super().__init__(client, server)
        self._is_greeting = is_greeting

    def may_be_refused(self) -> bool:
        return self._is_greeting

    def returned(self, permit: CallPermit, result: Any) -> None:
        code, _ = result
        if code == _SHUTTING_DOWN or (self._is_greeting and code != _READY):
            permit.fail(None, f"SMTPResponseException (SMTP {code:d})")
            return
        if permit.claim:  # A greeting may take far longer than a message, and that must be learned.
            permit.claim.end(succeeded=True)
        super().returned(permit, result)


def _address(client: Any, host: str = "localhost", port: object = 0, *_: Any, **__: Any) -> Server:
    if not port and host.count(":") == 1:
        host, _, port = host.partition(":")  # type: ignore[assignment]
    return server_at("smtp", host, port or client.default_port)


def _connect(connect: Function, client: Any, args: Any, kwargs: Any) -> Any:
    server = vars(client)[_SERVER] = safely(_address, client, *args, **kwargs)
    if server:
        return run(_Exchange(client, server, is_greeting=True), connect, args, kwargs)
    return connect(*args, **kwargs)


def _get_reply(get_reply: Function, client: Any, args: Any, kwargs: Any) -> Any:
    if server := vars(client).get(_SERVER):
        return run(_Exchange(client, server, is_greeting=False), get_reply, args, kwargs)
    return get_reply(*args, **kwargs)


def _send_mail(send_mail: Function, client: Any, args: Any, kwargs: Any) -> Any:
    if (server := vars(client).get(_SERVER)) and client.sock:
        return run(_Command(client, server), send_mail, args, kwargs)
    return send_mail(*args, **kwargs)


def hooks(library: ModuleType) -> list[Hook]:
    return [
        Hook(smtplib.SMTP, "connect", _connect),
        Hook(smtplib.SMTP, "getreply", _get_reply),
        Hook(smtplib.SMTP, "sendmail", _send_mail),
    ]
