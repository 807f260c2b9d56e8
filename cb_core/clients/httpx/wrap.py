"""`wrap` for `httpx` and `httpx2`: whichever transport a client chooses sends through a breaker."""

from copy import copy
from typing import Any, ClassVar, NamedTuple
from weakref import ref

from cb_core.clients.httpx.request import AsyncHttpxRequest, HttpxRequest
from cb_core.clients.protection import Protection
from cb_core.errors import ConfigError


class _Transport(NamedTuple):
    """Serves one request. The client itself opens and closes the real transport."""

    chosen: Any
    protection: Protection

    def handle_request(self, request: Any) -> Any:
        chosen = self.chosen
        return self.protection.send(HttpxRequest(chosen.handle_request, chosen, request))

    def handle_async_request(self, request: Any) -> Any:
        chosen = self.chosen
        return self.protection.send_async(
            AsyncHttpxRequest(chosen.handle_async_request, chosen, request)
        )


class WrappedMethod:
    # It is private, but nothing public sees the choice among a client's mounts and proxies.
    name = "_transport_for_url"
    defaults: ClassVar[dict[str, Any]] = {"default_timeout": None}

    def __init__(self, client: Any, protection: Protection) -> None:
        if not hasattr(client, self.name):
            raise ConfigError("wrap cannot protect this version of httpx. Upgrade Breakerboard.")
        if not hasattr(client, "aclose"):
            protection.options.check_fallbacks_are_sync()
        # A cycle would keep an abandoned client's sockets open. But a copy may outlive the client.
        self._client, self._for_copies, self._protection = ref(client), copy(client), protection

    def __call__(self, url: Any) -> _Transport:
        client = self._client() or self._for_copies
        # The class's method is looked up each time, since a mock such as respx may replace it.
        return _Transport(type(client)._transport_for_url(client, url), self._protection)
