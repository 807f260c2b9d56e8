"""The transport adapter."""

from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter

from cb_core.clients.protection import OPTIONS, Breakers, Name, Protection
from cb_core.clients.requests.request import DEFAULT_TIMEOUT, RequestsRequest
from cb_core.config.declaration import RETRIES
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import quoted

_POOLING = ("pool_connections", "pool_maxsize", "max_retries", "pool_block")


class BreakerAdapter(HTTPAdapter):
    # What a pickle or a deep copy keeps.
    __attrs__ = [*HTTPAdapter.__attrs__, "_protection", "_inner"]

    def __init__(
        self,
        breakers: Breakers,
        name: Name = None,
        *,
        group: str | None = None,
        inner: BaseAdapter | None = None,
        **options: Any,
    ) -> None:
        options = values.known_keys(options, [*OPTIONS, *_POOLING, "default_timeout"], "option")
        pooling = {key: options.pop(key) for key in _POOLING if key in options}
        if inner is not None and not isinstance(inner, BaseAdapter):
            raise ConfigError(f"Invalid inner={quoted(inner)}: expected a requests adapter.")
        if inner is not None and pooling:
            raise ConfigError(
                f"Give {', '.join(pooling)} to the inner adapter, which does the I/O."
            )
        options.setdefault("default_timeout", DEFAULT_TIMEOUT)
        self._protection = protection = Protection(breakers, name, group, options)
        if RETRIES in protection.options.wanted and pooling.get("max_retries"):
            raise ConfigError(
                "Give retries or max_retries, not both: their attempts would multiply."
            )
        protection.options.check_fallbacks_are_sync()
        protection.declare(breakers)
        self._inner = inner
        super().__init__(**pooling)

    def send(
        self,
        request: PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> Response:
        send, sender = self._inner.send if self._inner else super().send, self._inner or self
        response: Response = self._protection.send(
            RequestsRequest(
                send, sender, request, stream, timeout, verify=verify, cert=cert, proxies=proxies
            )
        )
        response.connection = self  # Digest authentication sends its second request here.
        return response

    def close(self) -> None:
        super().close()
        if self._inner:
            self._inner.close()
