"""`OUTGOING` for `requests`: whichever adapter a session chooses sends through a breaker."""

from copy import copy, deepcopy
from types import ModuleType
from typing import Any

import requests
import wrapt

from cb_core.clients.hooks import Function, Hook, in_force, protecting
from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.request import RequestsRequest

_send = protecting(RequestsRequest)


class AdapterProxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands for an adapter in all but `send`. It also covers one that a mock has changed."""

    def __init__(self, adapter: Any, wrapper: Function) -> None:
        super().__init__(adapter)
        self._self_wrapper = wrapper  # wrapt keeps names with this prefix on the proxy.

    @property
    def send(self) -> Function:
        adapter = self.__wrapped__
        send = adapter.send  # As it is now: the caller may replace it with a wrapper of this.
        return lambda *args, **kwargs: self._self_wrapper(send, adapter, args, kwargs)

    @send.setter
    def send(self, replacement: Function) -> None:
        self.__wrapped__.send = replacement

    @send.deleter
    def send(self) -> None:
        del self.__wrapped__.send

    # It may be mounted on a session, which is then copied.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.__wrapped__, memo)


def _get_adapter(get: Function, session: object, args: Any, kwargs: Any) -> Any:
    adapter = get(*args, **kwargs)
    is_protected = isinstance(adapter, BreakerAdapter | AdapterProxy)
    return AdapterProxy(adapter, _send) if in_force and not is_protected else adapter


def hooks(library: ModuleType) -> list[Hook]:
    return [Hook(requests.Session, "get_adapter", _get_adapter)]
