"""`wrap` for `requests`: whichever adapter a session chooses sends through a breaker."""

from typing import Any, ClassVar, cast

from requests import Response, Session

from cb_core.clients.hooks import Function
from cb_core.clients.protection import Protection
from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.hook import AdapterProxy
from cb_core.clients.requests.request import DEFAULT_TIMEOUT, RequestsRequest
from cb_core.config.declaration import RETRIES
from cb_core.errors import ConfigError


class WrappedMethod:
    name = "get_adapter"
    defaults: ClassVar[dict[str, Any]] = {"default_timeout": DEFAULT_TIMEOUT}

    def __init__(self, session: Session, protection: Protection) -> None:
        protection.options.check_fallbacks_are_sync()
        for adapter in session.adapters.values():
            if isinstance(adapter, BreakerAdapter):
                raise ConfigError(
                    "This session has a breaker's adapter. Use that or wrap, not both."
                )
            has_retries = getattr(getattr(adapter, "max_retries", None), "total", 0) != 0
            if has_retries and RETRIES in protection.options.wanted:
                raise ConfigError(
                    "Give retries or max_retries, not both: their attempts would multiply."
                )
        self._session, self._protection = session, protection
        # A copy or a pickle of a session keeps only what this lists.
        vars(session)["__attrs__"] = [*session.__attrs__, "__attrs__", self.name]

    def __call__(self, url: str) -> AdapterProxy:
        adapter = type(self._session).get_adapter(self._session, url)
        if isinstance(adapter, AdapterProxy):  # This breaker takes the place of OUTGOING's.
            adapter = adapter.__wrapped__
        return AdapterProxy(adapter, self._send)

    def _send(self, send: Function, adapter: Any, args: Any, kwargs: Any) -> Response:
        response: Response = self._protection.send(RequestsRequest(send, adapter, *args, **kwargs))
        # Digest authentication sends its second request here.
        response.connection = cast(Any, AdapterProxy(adapter, self._send))
        return response
