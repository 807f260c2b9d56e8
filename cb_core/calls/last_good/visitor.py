"""Who a result is made for, so that `last_good` gives it to nobody else.

A framework is reached only through `sys.modules`, and only where the program already uses it.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, TypeVar

from cb_core.util import event_loops

# What `last_good` asks about a call's visitor.

T = TypeVar("T")

CSRF = "csrf token"  # The name of a fact.


class Visitor(ABC):
    """Its identity is part of a result's key, and is read before the call.

    Its facts, such as the session and the user, may take a query to load, which a healthy call
    must not be made to do. A result cannot depend on a fact that nothing has loaded. So it is kept
    with those that were loaded when the call ended, and they are compared before it is given out.
    """

    has_body = False  # Its request has one, which we cannot read.
    _is_shared = _is_shared_by_url = False
    _loaded_before: tuple[str, ...] = ()

    @abstractmethod
    def identity(self) -> object: ...

    def loaded(self) -> list[str]:
        """Return the names of the facts that are at hand."""
        return []

    def fact(self, name: str) -> object:
        """Return a fact as part of a key, loading it if need be."""
        return None

    def is_request(self, argument: object) -> bool:
        """Tell whether the argument is the request that the identity describes."""
        return False

    def is_view(self, argument: object) -> bool:
        """Tell whether the argument is the class-based view that serves the request."""
        return False

    def is_given_the_request(self, function: Any, arguments: Iterable[object]) -> bool:
        is_passed = any(self.is_request(each) or self.is_view(each) for each in arguments)
        return is_passed or self.view_method(function) is not None

    def url(self) -> object:
        """Return what the request asks for, whoever asks."""
        return None

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        """Do work that loads facts, without blocking the event loop."""
        return event_loops.AWAITING.work(work)

    def share(self) -> None:
        """The result is for everyone, unless the call itself puts a CSRF token in it."""
        self._is_shared, self._loaded_before = True, tuple(self.loaded())

    def share_by_url(self) -> object:
        """Return the URL. A page that itself loads the user or the session stays theirs."""
        self._is_shared_by_url = True
        return self.url()

    def was_given_a_token(self) -> bool:
        return CSRF not in self._loaded_before and CSRF in self.loaded()

    def consulted(self) -> list[str]:
        """Return the names of the facts that the result may depend on."""
        if self._is_shared_by_url:
            return [name for name in self.loaded() if name not in self._loaded_before]
        if self._is_shared:
            return [CSRF] if self.was_given_a_token() else []
        return self.loaded()

    def stand_in(self, argument: object) -> object:
        """A request and its view are new on each call. The identity or URL stands for them."""
        if self.is_view(argument):
            return Visitor, type(argument)
        return Visitor if self.is_request(argument) else argument

    def view_method(self, function: Any) -> object:
        """Name a method of the view, which Django's `method_decorator` wraps anew on each call."""
        inner = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
        if isinstance(inner, partial) and not (inner.args or inner.keywords):
            function = inner.func
        if inspect.ismethod(function) and self.is_view(function.__self__):
            return type(function.__self__), function.__func__
        return None


# The request that this thread or task is serving.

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
