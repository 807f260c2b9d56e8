"""The request that this thread or task is serving."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from types import ModuleType
from typing import Any

# A Django request, a WSGI environ or an ASGI scope.
request: ContextVar[Any] = ContextVar("breakerboard_request", default=None)


class serving:
    """The block in which a request is served."""

    __slots__ = ("_outer", "_served")

    def __init__(self, served: object) -> None:
        self._served = served

    def __enter__(self) -> None:
        self._outer = request.get()
        request.set(self._served)

    def __exit__(self, *error: object) -> None:
        request.set(self._outer)  # Not a token's reset: the collector may close it elsewhere.


@cache  # Once.
def watch_django() -> None:
    """Follow Django's requests, if the program ever loads Django, with or without our middleware.

    The `request_started` signal would not do. It does not carry the request, and under ASGI its
    receivers run in another context than the view.
    """
    import wrapt  # It is slow to import.

    wrapt.register_post_import_hook(_wrap_handler, "django.core.handlers.base")


def _wrap_handler(module: ModuleType) -> None:
    handler = module.BaseHandler
    respond: Callable[..., Any] = handler.get_response
    respond_async: Callable[..., Any] = handler.get_response_async

    @wraps(respond)
    def get_response(self: object, request: object) -> Any:
        with serving(request):
            return respond(self, request)

    @wraps(respond_async)
    async def get_response_async(self: object, request: object) -> Any:
        with serving(request):
            return await respond_async(self, request)

    handler.get_response, handler.get_response_async = get_response, get_response_async
