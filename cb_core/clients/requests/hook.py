"""`OUTGOING` for `requests`: whichever adapter a session chooses sends through a breaker."""

from types import ModuleType
from typing import Any

import requests
import wrapt

from cb_core.clients.hooks import Function, Hook, in_force, protecting
from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.request import RequestsRequest

_send = protecting(RequestsRequest)


class _Adapter(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands for an adapter in all but `send`. It also covers one that a mock has changed."""

    def send(self, *args: Any, **kwargs: Any) -> Any:
        adapter = self.__wrapped__
        return _send(adapter.send, adapter, args, kwargs)


def _get_adapter(get: Function, session: object, args: Any, kwargs: Any) -> Any:
    adapter = get(*args, **kwargs)
    return _Adapter(adapter) if in_force and not isinstance(adapter, BreakerAdapter) else adapter


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(requests.Session, "get_adapter", _get_adapter)]
