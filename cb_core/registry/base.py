"""The API that a `Registry`, Django's `breakers` and the Flask extension all offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from cb_core.calls import decorator
from cb_core.calls.admission import SHUT, BreakerRef, CallSite, KeyedSites, check_key
from cb_core.calls.breaker import Breaker
from cb_core.calls.options import CallOptions, Kind, kind_of, read_options
from cb_core.circuit.declaration import NO_DECLARATION, TIMEOUT, Declaration
from cb_core.errors import ConfigError
from cb_core.events import Listener, Listeners, note_a_listener
from cb_core.features.catalog import Catalog
from cb_core.features.components import Component
from cb_core.features.components.plan import read_plan
from cb_core.util.process import new_id, per_process_lock
from cb_core.util.text import clean_name, quoted
from cb_core.worker.state import BreakerPath
from cb_core.worker.table import Override
from cb_core.worker.wiring import Worker

if TYPE_CHECKING:
    from aiohttp import ClientMiddlewareType
    from requests import PreparedRequest
    from requests.adapters import BaseAdapter

    from cb_core.control import Control
    from cb_core.outgoing.requests import BreakerAdapter
    from cb_core.registry.decorators import AddsFallback, Answer, Fallbacks, Receipt
    from cb_core.registry.keywords import (
        AdapterOptions,
        Options,
        ProtectOptions,
        WrapOptions,
    )

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
L = TypeVar("L", bound=Listener)
ClientName = str | Callable[[Any], str | None] | None  # Or a function of the request.

# Held while breakers are declared or registries are swapped, which may span several registries. It
# is taken before a registry's own lock, and no call takes it.
configuring = per_process_lock()

_by_token: WeakValueDictionary[str, "BaseRegistry"] = WeakValueDictionary()


class BaseRegistry(ABC):
    def __init__(self) -> None:
        self._catalog = Catalog()
        self._listeners = Listeners()
        self._refs: dict[str, BreakerRef] = {}
        self._origins: dict[object, BreakerPath] = {}  # Those that HTTP clients have found.
        self._routed: dict[str, str] = {}  # The breakers of routes, each with a pattern of its.
        self._declarations: dict[str, Declaration] = {}
        self._handles: dict[str, Breaker] = {}  # Those without options.
        self._overrides: list[Override] = []
        self._token = new_id()
        _by_token[self._token] = self

    @cached_property
    def control(self) -> "Control":
        """Shows and switches the breakers of every worker."""
        from cb_core.control import Control  # Most workers never need it.

        return Control(self._worker, self._catalog)

    @overload
    def protect(self, name: F, /, **options: "Unpack[ProtectOptions]") -> F: ...

    @overload
    def protect(
        self,
        name: str | None = None,
        *,
        fallback: "Fallbacks[Answer, Receipt]" = None,
        **options: "Unpack[ProtectOptions]",
    ) -> "AddsFallback[Answer, Receipt]": ...

    def protect(self, name: Any = None, **options: Any) -> Any:
        """Decorate a function, method, coroutine or generator. By default it names the breaker.

        With `key`, a function of the call's arguments, each key has a breaker `name/KEY`.
        """
        key = options.pop("key", None)
        call_options, declaration = read_options(options, may_park=True)
        bare = callable(name) or isinstance(name, classmethod)
        given = None if bare or name is None else clean_name(name)

        def decorate(fn: Any) -> Any:
            own = given or clean_name(decorator.default_name(fn))
            is_async = kind_of(fn) in (Kind.COROUTINE, Kind.ASYNC_GENERATOR)
            said = declaration.allowing(TIMEOUT) if is_async else declaration
            if key is not None:
                check_key(own, key, parks=call_options.park is not None)
            site = self._site(own, call_options, said)
            keyed = None if key is None else KeyedSites(site, key, said)
            return decorator.wrap(site, fn, keyed, self._catalog.functions.add)

        return decorate(name) if bare else decorate

    def get(self, name: str, **options: "Unpack[Options]") -> Breaker:
        """Return a handle that holds these call-site options over the name's shared state."""
        if not options and type(name) is str and (known := self._handles.get(name)):
            return known
        breaker = Breaker(self._site(clean_name(name), *read_options(options)))
        if not options and name == breaker.name:
            self._handles[name] = breaker
        return breaker

    def wrap(
        self,
        client: T,
        name: ClientName = None,
        *,
        group: str | None = None,
        **options: "Unpack[WrapOptions]",
    ) -> T:
        """Protect a client of httpx or httpx2, or a session of requests or aiohttp, and return it.

        All of its own settings still hold. By default each host has a breaker.
        """
        from cb_core.outgoing.protection import wrap

        wrap(self, client, name, group, options)
        return client

    def adapter(
        self,
        name: "str | Callable[[PreparedRequest], str | None] | None" = None,
        *,
        group: str | None = None,
        inner: "BaseAdapter | None" = None,
        **options: "Unpack[AdapterOptions]",
    ) -> "BreakerAdapter":
        """Return an adapter for a `requests.Session`. By default each host has a breaker."""
        with _needs_extra("requests"):
            from cb_core.outgoing.requests import BreakerAdapter
        return BreakerAdapter(self, name, group=group, inner=inner, **options)

    def aiohttp_middleware(
        self, name: ClientName = None, *, group: str | None = None, **options: "Unpack[Options]"
    ) -> "ClientMiddlewareType":
        """Return one for `ClientSession(middlewares=[...])`. By default each host has a breaker."""
        with _needs_extra("aiohttp"):
            from cb_core.outgoing.aiohttp import BreakerClientMiddleware
        return BreakerClientMiddleware(self, name, group, dict(options))

    if not TYPE_CHECKING:  # Or a type checker would accept every misspelt name.

        def __getattr__(self, name: str) -> Any:
            if name in ("transport", "async_transport"):
                raise AttributeError(
                    f"{name} is replaced by wrap. Give the client its own settings, and write "
                    'breakers.wrap(httpx.Client(...), "name").'
                )
            return object.__getattribute__(self, name)  # For its usual error.

    def instrument(self, outgoing: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Protect every HTTP client and driver in this process, by patterns of their hosts.

        It takes effect at once. If the result is used in a `with` block, the block's end undoes it.
        """
        from cb_core.outgoing.hooks import Instrumented, Outgoing

        patterns = Outgoing(self, outgoing)
        patterns.declare(self)
        return Instrumented(patterns)

    @overload
    def supervise(
        self,
        name: str,
        *,
        start: Callable[..., Coroutine[Any, Any, T]],
        stop: Callable[[T], object] | None = None,
        on: Mapping[Any, str],
        parent: Component[object] | None = None,
        **options: Any,
    ) -> Component[T]: ...

    @overload
    def supervise(
        self,
        name: str,
        *,
        start: Callable[..., T],
        stop: Callable[[T], object] | None = None,
        on: Mapping[Any, str],
        parent: Component[object] | None = None,
        **options: Any,
    ) -> Component[T]: ...

    def supervise(
        self,
        name: str,
        *,
        start: Any,
        stop: Any = None,
        on: Any,
        parent: Any = None,
        **options: Any,
    ) -> Component[Any]:
        """Own a resource, and let `on` say by an exception's type what becomes of it."""
        if not isinstance(parent, Component | None):
            raise ConfigError(f"Invalid parent={quoted(parent)}: expected what supervise returned.")
        above = parent._plan if parent else None
        plan = read_plan(clean_name(name), start, stop, on, above, options)
        component: Component[Any] = Component(plan, self._worker)
        self._catalog.add_component(component)
        return component

    def subscribe(self, listener: L) -> L:
        """Call `listener` with every event. It returns the listener, so it works as a decorator."""
        self._listeners.add(listener)
        note_a_listener()
        return listener

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners.remove(listener)

    @abstractmethod
    def close(self) -> None:
        """Stop this worker's components and its thread, and flush its state to the store."""

    @abstractmethod
    def _worker(self) -> Worker:
        """Return the worker that the caller means."""

    @abstractmethod
    def _is_fixed(self, worker: Worker) -> bool:
        """Tell whether every caller means this worker."""

    @abstractmethod
    def _declare(self, name: str, declaration: Declaration) -> None: ...

    def _site(self, name: str, options: CallOptions, declaration: Declaration) -> CallSite:
        known = self._declarations.get(name)
        if known is None or not declaration.is_in(known):
            with configuring():
                self._declare(name, declaration)
                self._refs.setdefault(name, BreakerRef(name, self._worker, self._is_fixed))
                known = self._declarations.get(name, NO_DECLARATION)
                self._declarations[name] = known.merged(declaration, name)
        return CallSite(self._refs[name], options)

    def _forget_fast_paths(self) -> None:
        self._origins.clear()
        for ref in self._refs.values():
            ref.fast_path = SHUT

    # A copied or pickled session keeps its adapter, which must go on using the same breakers.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._token, self._recipe())

    def _recipe(self) -> "Callable[[], BaseRegistry] | None":
        """Return a picklable way to make this registry's equal in another process."""
        return None


@contextmanager
def _needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs {error.name}: install breakerboard with its {extra} extra."
        ) from error


def all_base_registries() -> list[BaseRegistry]:
    return [registry for reference in _by_token.valuerefs() if (registry := reference())]


def _revive(token: str, recipe: Callable[[], BaseRegistry] | None) -> BaseRegistry:
    registry = _by_token.get(token)
    if registry is None:
        if recipe is None:
            raise ConfigError(
                "These breakers belong to another process. Mount the adapter in this one."
            )
        registry = _by_token[token] = recipe()
    return registry
