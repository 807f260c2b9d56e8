"""How a fallback changes the type of a protected function. Only type checkers import this."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any, Generic, Never, ParamSpec, TypeAlias, overload

from typing_extensions import TypeVar  # For its defaults. Every type checker has its own copy.

from cb_core.calls.last_good import LastGood
from cb_core.calls.options import Parks
from cb_core.registry.keywords import ByError, Fallback

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")  # The function's own.
Collection = TypeVar("Collection", bound=list[Any] | dict[Any, Any] | set[Any])
Gen = TypeVar("Gen", bound=Generator[Any, Any, Any])
Iter = TypeVar("Iter", bound=Iterator[Any])
AsyncGen = TypeVar("AsyncGen", bound=AsyncGenerator[Any, Any])
AsyncIter = TypeVar("AsyncIter", bound=AsyncIterator[Any])

# Each of these is `Never`, which adds nothing to a union, unless a fallback gives one.
Answer = TypeVar("Answer", default=Never)  # What a function among the fallbacks returns,
Inner = TypeVar("Inner", default=Never)  # and what comes of awaiting or iterating that.
Receipt = TypeVar("Receipt", default=Never)  # `Parked`.
Answer_co = TypeVar("Answer_co", covariant=True)
Receipt_co = TypeVar("Receipt_co", covariant=True)


Fallbacks: TypeAlias = (
    Fallback[Answer]
    | Parks[Receipt]
    | ByError[Fallback[Answer] | Parks[Receipt] | LastGood]
    # This admits only an empty dict. But where a type is recursive, mypy reads a dict's values as
    # a union, and elsewhere as `object`.
    | Mapping["Fallbacks[Never, Never]", Never]
    | LastGood
    | None
)

_Empty: TypeAlias = list[Never] | dict[Never, Never] | set[Never]
_Items: TypeAlias = Iterable[Inner] | AsyncIterable[Inner]


class AddsFallback(Generic[Answer_co, Receipt_co]):
    """A decorator that keeps the parameters, and adds the fallback's result to the function's."""

    # No fallback, or only `last_good`.
    @overload
    def __call__(self: "AddsFallback[Never, Never]", fn: Function, /) -> Function: ...

    # A function that returns `Any`. Every later overload would claim it.
    @overload
    def __call__(self, fn: Callable[P, Never], /) -> Callable[P, Any]: ...

    # The `[]` that a lambda returns has no type of item, and takes the function's.
    @overload
    def __call__(
        self: "AddsFallback[_Empty, Receipt]", fn: Callable[P, Collection], /
    ) -> Callable[P, Collection | Receipt]: ...

    # Only `park`, and `last_good`.
    @overload
    def __call__(
        self: "AddsFallback[Never, Receipt]", fn: Callable[P, Coroutine[Any, Any, Result]], /
    ) -> Callable[P, Coroutine[Any, Any, Result | Receipt]]: ...

    # A coroutine awaits an async fallback.
    @overload
    def __call__(
        self: "AddsFallback[Awaitable[Inner], Receipt]",
        fn: Callable[P, Coroutine[Any, Any, Result]],
        /,
    ) -> Callable[P, Coroutine[Any, Any, Result | Inner | Receipt]]: ...

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, Result]], /
    ) -> Callable[P, Coroutine[Any, Any, Result | Answer_co | Receipt_co]]: ...

    # A generator yields its fallback's items. It cannot have `park`.
    @overload
    def __call__(
        self: "AddsFallback[Iterable[Inner], Never]", fn: Callable[P, Gen], /
    ) -> Callable[P, Gen | Generator[Inner, Any, Any]]: ...

    @overload
    def __call__(
        self: "AddsFallback[Iterable[Inner], Never]", fn: Callable[P, Iter], /
    ) -> Callable[P, Iter | Iterator[Inner]]: ...

    @overload
    def __call__(
        self: "AddsFallback[_Items[Inner] | Awaitable[_Items[Inner]], Never]",
        fn: Callable[P, AsyncGen],
        /,
    ) -> Callable[P, AsyncGen | AsyncGenerator[Inner, Any]]: ...

    @overload
    def __call__(
        self: "AddsFallback[_Items[Inner] | Awaitable[_Items[Inner]], Never]",
        fn: Callable[P, AsyncIter],
        /,
    ) -> Callable[P, AsyncIter | AsyncIterator[Inner]]: ...

    # Any other function.
    @overload
    def __call__(
        self, fn: Callable[P, Result], /
    ) -> Callable[P, Result | Answer_co | Receipt_co]: ...

    # No decorator is called like this. Without an overload that has no `self`, mypy gives up on a
    # fallback whose result has `Any` inside it, such as `dict[str, Any]`, and returns `Any`.
    @overload
    def __call__(*only_self: "AddsFallback[object, object]") -> Any: ...

    def __call__(*args: Any) -> Any:
        """Overloads need an implementation. The real decorator is made by `protect`."""
