"""A mail message as the arguments of a parked call."""

from collections.abc import Mapping
from email import message_from_bytes, policy
from email.message import Message, MIMEPart
from email.mime.base import MIMEBase
from typing import Any

from django.core.mail import EmailMessage, EmailMultiAlternatives
from django.utils.functional import Promise

_ARGUMENTS = ("subject", "body", "from_email", "to", "cc", "bcc", "reply_to")
_ATTRIBUTES = (
    *("extra_headers", "content_subtype", "mixed_subtype", "alternative_subtype", "encoding"),
    # django-anymail's.
    *("envelope_sender", "esp_extra", "metadata", "send_at", "tags", "template_id"),
    *("merge_data", "merge_global_data", "merge_headers", "merge_metadata"),
    *("track_clicks", "track_opens"),
)


def write(message: EmailMessage) -> dict[str, Any]:
    """Raise `ValueError` if a copy that is made from the result would differ."""
    for kind in type(message).__mro__:
        builds = any(
            n in ("message", "recipients") or n.startswith(("_create_", "_add_"))
            for n in vars(kind)
        )
        if builds and not kind.__module__.startswith("django."):
            raise ValueError(f"{kind.__name__} builds its messages in a way of its own")
    fields = {name: getattr(message, name, None) for name in (*_ARGUMENTS, *_ATTRIBUTES)}
    is_set = {name: value for name, value in fields.items() if _is_set(message, name, value)}
    is_set["alternatives"] = [list(each) for each in getattr(message, "alternatives", ())]
    is_set["attachments"] = [_write_attachment(each) for each in message.attachments]
    stored: dict[str, Any] = _plain(is_set)
    return stored


def read(stored: Mapping[str, Any]) -> EmailMessage:
    message = EmailMultiAlternatives(**{key: stored[key] for key in _ARGUMENTS if key in stored})
    for name in stored.keys() & set(_ATTRIBUTES):
        setattr(message, name, stored[name])
    for content, mimetype in stored["alternatives"]:
        message.attach_alternative(content, mimetype)
    for each in stored["attachments"]:
        message.attach(*(each if isinstance(each, list) else [_read_part(**each)]))
    return message


def _is_set(message: EmailMessage, name: str, value: object) -> bool:
    """Leave out Django's defaults, and the marker that anymail has for an option not given."""
    is_default = value is getattr(EmailMultiAlternatives, name, None)
    return not is_default and type(value) is not object


def _plain(value: Any) -> Any:
    if isinstance(value, Promise):  # Translated now, in the sender's language.
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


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
