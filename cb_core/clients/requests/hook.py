"""`OUTGOING` and `wrap` for `requests`: the chosen adapter sends through a breaker.

An adapter may be of any class, so its class's `send` is hooked when a session first chooses it.
"""

from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import requests
from requests.adapters import HTTPAdapter

from cb_core.clients.hooks import Function, Hook, in_force, note_fault, protecting
from cb_core.clients.instrument import install
from cb_core.clients.protection import Protection
from cb_core.clients.request import sending
from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.request import RequestsRequest

_MOCKS = ("responses", "requests_mock", "unittest")
_by_pattern = protecting(RequestsRequest)


class Wrapped(NamedTuple):
    """What a wrapped session is sending. Authentication sends again through the same adapter."""

    protection: Protection
    request: object
    adapter: object


wrapped: ContextVar[Wrapped | None] = ContextVar("breakerboard_session", default=None)


def hook_adapter(adapter: object) -> None:
    if isinstance(adapter, BreakerAdapter):
        return
    for kind in type(adapter).__mro__:
        if send := vars(kind).get("send"):
            if not is_mock(send):
                install(Hook(kind, "send", send_protected))
            return


def send_protected(send: Function, adapter: Any, args: Any, kwargs: Any) -> Any:
    request, outer = args[0] if args else kwargs.get("request"), sending.get()
    # One adapter's `send` may call another, its base class's for instance.
    if isinstance(outer, RequestsRequest) and (outer.sender is adapter or outer.native is request):
        return send(*args, **kwargs)
    if isinstance(adapter, HTTPAdapter) and is_mock(vars(HTTPAdapter)["send"]):
        return send(*args, **kwargs)
    if (own := wrapped.get()) and (own.request is request or own.adapter is adapter):
        return own.protection.send(RequestsRequest(send, adapter, *args, **kwargs))
    return _by_pattern(send, adapter, args, kwargs)


def is_mock(send: object) -> bool:
    """A mocked request reaches no dependency, so it passes no breaker."""
    return str(getattr(send, "__module__", "")).partition(".")[0] in _MOCKS


def _get_adapter(get: Function, session: object, args: Any, kwargs: Any) -> Any:
    adapter = get(*args, **kwargs)
    try:
        if in_force:
            hook_adapter(adapter)
    except Exception as error:
        note_fault(error)
    return adapter


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(requests.Session, "get_adapter", _get_adapter)]
