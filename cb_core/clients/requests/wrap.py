"""`wrap` for `requests`: whichever adapter a session chooses sends through a breaker."""

from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from requests import PreparedRequest, Session

from cb_core.clients.hooks import Function
from cb_core.clients.protection import Protection
from cb_core.clients.requests.adapter import BreakerAdapter
from cb_core.clients.requests.hook import Wrapped, hook_adapter, is_mock, send_protected, wrapped
from cb_core.clients.requests.request import DEFAULT_TIMEOUT
from cb_core.config.declaration import RETRIES
from cb_core.errors import ConfigError


class WrappedMethod:
    name = "send"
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
        self.__self__ = session  # As a bound method has, or requests-mock would bind it again.
        self._protection = protection
        self._own_send = vars(session).get(self.name)  # If the program has replaced the method.
        vars(session)["__reduce_ex__"] = self._reduce

    def _reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle of the session is wrapped too."""
        session = self.__self__
        return _wrapped_copy, (type(session), session.__getstate__(), self._protection)

    def __call__(self, request: PreparedRequest, **options: Any) -> Any:
        session, adapter = self.__self__, None
        with suppress(Exception):  # What is wrong with the request is for the session to raise.
            adapter = session.get_adapter(request.url or "")
        if adapter is not None:
            hook_adapter(adapter)
            _hook_replaced_send(adapter)
        send = self._own_send or partial(type(session).send, session)
        token = wrapped.set(Wrapped(self._protection, request, adapter))
        try:
            return send(request, **options)
        finally:
            wrapped.reset(token)


def _wrapped_copy(kind: Any, state: object, protection: Protection) -> Any:
    session = kind.__new__(kind)
    session.__setstate__(state)
    session.send = WrappedMethod(session, protection)
    return session


def _hook_replaced_send(adapter: object) -> None:
    """One that the program has put on the adapter itself would lead around its class's hook."""
    send = vars(adapter).get("send")
    if send and not is_mock(send) and getattr(send, "func", None) is not _send_replaced:
        vars(adapter)["send"] = partial(_send_replaced, send, adapter)


def _send_replaced(send: Function, adapter: object, /, *args: Any, **kwargs: Any) -> Any:
    return send_protected(send, adapter, args, kwargs)
