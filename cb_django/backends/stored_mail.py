"""A mail message as the arguments of a parked call."""

import sys
from collections.abc import Mapping
from email import message_from_bytes, policy
from email.message import Message, MIMEPart
from email.mime.base import MIMEBase
from typing import Any

from django.core.mail import EmailMessage, EmailMultiAlternatives
from django.utils.functional import Promise

_PARTS = ("alternatives", "attachments")
# How it is sent and what came of that, which are no part of the message.
_LEFT_OUT = ("connection", "_connection", "anymail_status")


def write(message: EmailMessage) -> dict[str, Any]:
    """Raise `ValueError` if a copy that is made from the result would differ.

    Every attribute is kept, since a backend or a signal's receiver may read any of them.
    """
    names = set(vars(message))
    for kind in type(message).__mro__:
        if not kind.__module__.startswith("django."):
            names.update(_class_attributes(kind))
    alternatives = [list(each) for each in getattr(message, "alternatives", ())]
    if alternatives and not isinstance(message, EmailMultiAlternatives):
        raise ValueError("it has alternatives, but is no EmailMultiAlternatives")
    # Anymail marks an option that was not given. None is different: it overrides a default.
    unset = getattr(sys.modules.get("anymail.utils"), "UNSET", object())
    try:
        fields = {name: getattr(message, name) for name in names.difference(_PARTS, _LEFT_OUT)}
        fields = {name: _plain(value) for name, value in fields.items() if value is not unset}
    except Exception as error:  # A property that raises, or a value that holds itself.
        raise ValueError(f"reading its attributes raised {type(error).__name__}") from None
    attachments = [_write_attachment(each) for each in message.attachments]
    return {**fields, "alternatives": _plain(alternatives), "attachments": _plain(attachments)}


def read(stored: Mapping[str, Any]) -> EmailMessage:
    message = EmailMultiAlternatives()
    # Not as arguments, where Django would replace a sender of None with its default one.
    vars(message).update({name: value for name, value in stored.items() if name not in _PARTS})
    for content, mimetype in stored["alternatives"]:
        message.attach_alternative(content, mimetype)
    for each in stored["attachments"]:
        message.attach(*(each if isinstance(each, list) else [_read_part(**each)]))
    return message


def _class_attributes(kind: type) -> list[str]:
    """Return the names of a subclass's constants and properties."""
    own = vars(kind)
    if any(n in ("message", "recipients") or n.startswith(("_create_", "_add_")) for n in own):
        raise ValueError(f"{kind.__name__} builds its messages in a way of its own")
    return [
        name
        for name, value in own.items()
        if not (name.startswith("_") or callable(value) or isinstance(value, classmethod))
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, Promise):  # Translated now, in the sender's language.
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _write_attachment(attachment: Any) -> Any:
    if isinstance(attachment, Message):
        return {"data": attachment.as_bytes(), "is_modern": isinstance(attachment, MIMEPart)}
    name, content, mimetype = attachment
    content = content.message() if isinstance(content, EmailMessage) else content
    return [name, content.as_bytes() if isinstance(content, Message) else content, mimetype]


class _LegacyPart(MIMEBase):
    def __init__(self, policy: Any = policy.compat32) -> None:
        Message.__init__(self, policy)


def _read_part(data: bytes, is_modern: bool) -> Any:
    kind: Any = MIMEPart if is_modern else _LegacyPart
    return message_from_bytes(data, kind, policy=policy.default if is_modern else policy.compat32)
