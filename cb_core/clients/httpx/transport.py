"""The transports. One serves `httpx` or `httpx2`, whichever its requests come from."""

from typing import Any, Self
from urllib.request import getproxies, proxy_bypass

from cb_core.clients.httpx.package import package_of
from cb_core.clients.httpx.request import AsyncHttpxRequest, HttpxRequest
from cb_core.clients.protection import OPTIONS, Breakers, Name, Protection
from cb_core.errors import ConfigError
from cb_core.util import values
from cb_core.util.text import quoted

# A client that is given a transport ignores its own arguments of these names.
_CONNECTING = (
    *("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy"),
    *("uds", "local_address", "socket_options"),
)


class _BaseTransport:
    _kind: str  # Of the transport that does the I/O.
    _method: str

    def __init__(
        self, breakers: Breakers, name: Name, group: str | None, inner: Any, options: dict[str, Any]
    ) -> None:
        options = values.known_keys(options, [*OPTIONS, *_CONNECTING, "default_timeout"], "option")
        self._connecting = {key: options.pop(key) for key in _CONNECTING if key in options}
        if inner is not None and (isinstance(inner, type) or not hasattr(inner, self._method)):
            raise ConfigError(f"Invalid inner={quoted(inner)}: expected one like {self._kind}().")
        if inner is not None and self._connecting:
            raise ConfigError(
                f"Give {', '.join(self._connecting)} to the inner transport, which does the I/O."
            )
        self._protection = Protection(breakers, name, group, options)
        self._protection.declare(breakers)
        self._inner = inner
        self._made: dict[tuple[type, str | None], Any] = {}
        # A client without a transport would use these.
        given = self._connecting
        is_direct = given.get("proxy") or given.get("uds") or not given.get("trust_env", True)
        self._proxies = {} if is_direct else getproxies()

    def _inner_for(self, request: Any) -> Any:
        if self._inner is not None:
            return self._inner
        key = (request.__class__, self._proxy_for(request.url) if self._proxies else None)
        if key not in self._made:
            kind = getattr(package_of(key[0]).module, self._kind)
            proxy = {"proxy": key[1]} if key[1] else {}
            self._made.setdefault(key, kind(**{**self._connecting, **proxy}))
        return self._made[key]

    def _proxy_for(self, url: Any) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass(url.netloc.decode("ascii")):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _all(self) -> list[Any]:
        return list(self._made.values()) if self._inner is None else [self._inner]


class BreakerTransport(_BaseTransport):
    _kind, _method = "HTTPTransport", "handle_request"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._protection.options.check_fallbacks_are_sync()

    def handle_request(self, request: Any) -> Any:
        inner = self._inner_for(request)
        return self._protection.send(HttpxRequest(inner.handle_request, inner, request))

    def close(self) -> None:
        for inner in self._all():
            inner.close()

    def __enter__(self) -> Self:
        if self._inner is not None:
            self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        for inner in self._all():
            inner.__exit__(*exception)


class AsyncBreakerTransport(_BaseTransport):
    _kind, _method = "AsyncHTTPTransport", "handle_async_request"

    def handle_async_request(self, request: Any) -> Any:
        inner = self._inner_for(request)
        send = inner.handle_async_request
        return self._protection.send_async(AsyncHttpxRequest(send, inner, request))

    async def aclose(self) -> None:
        for inner in self._all():
            await inner.aclose()

    async def __aenter__(self) -> Self:
        if self._inner is not None:
            await self._inner.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        for inner in self._all():
            await inner.__aexit__(*exception)
