"""Wrap a function of any kind in a breaker. The hot path is here.

The two healthy paths repeat `FastPath.succeed` on purpose: a call to it would cost as much as
everything else that they do.
"""

import asyncio
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator, Mapping
from types import CoroutineType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from cb_core.calls.admission import seat, seat_async
from cb_core.calls.breaker import Breaker
from cb_core.calls.call import Call, unseen
from cb_core.calls.fallback import Answering, awaited
from cb_core.calls.parkable import Parkable
from cb_core.calls.timeout import Deadline
from cb_core.config.declaration import TIMEOUT
from cb_core.errors import ConfigError
from cb_core.fleet.flush import flushed
from cb_core.runtime.permit import Stream
from cb_core.util.text import quoted

Function = Callable[..., Any]

if sys.version_info >= (3, 12):
    _is_async = inspect.iscoroutinefunction
else:  # Only asyncio's version knows the mark on Django's async views and on sync_to_async.
    _is_async = asyncio.iscoroutinefunction


# Each function that `protect` was given, or that lies inside one, with the breaker's name.
_wrapped: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()


def _layers(fn: object) -> list[FunctionType]:
    """Return a function and those that it wraps, outermost first."""
    found: list[FunctionType] = []
    while isinstance(fn, FunctionType) and fn not in found:
        found.append(fn)
        fn = getattr(fn, "__wrapped__", None)
    return found


def registered_unprotected(views: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Find the views that were registered before `protect` wrapped them. Give each one's breaker.

    A function may be used both bare and protected on purpose. Then its name in its module still
    means the bare one, or another view wraps it.
    """
    inside_others = {layer for view in views.values() for layer in _layers(view)[1:]}
    for name, view in views.items():
        if isinstance(view, FunctionType) and view in _wrapped and view not in inside_others:
            module = sys.modules.get(view.__module__)
            if getattr(module, view.__name__, None) is not view:
                yield name, _wrapped[view]


def default_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{named.__module__}.{named.__qualname__}"


def _is_a(fn: Any, kind: Callable[[Any], bool]) -> bool:
    return kind(fn) or kind(type(fn).__call__)


def can_be_cancelled(fn: Any) -> bool:
    fn = fn.__func__ if isinstance(fn, staticmethod | classmethod) else fn
    return _is_a(fn, _is_async) or _is_a(fn, inspect.isasyncgenfunction)


def wrap(breaker: Breaker, fn: Any, register: Callable[[Parkable], None]) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(wrap(breaker, fn.__func__, register))
    if isinstance(fn, type) or not callable(fn):
        raise ConfigError(f"protect goes on a function or a method, not on {quoted(fn)}.")

    _wrapped.update(dict.fromkeys(_layers(fn), breaker.name))
    options = breaker._options
    if TIMEOUT in options.wanted and type(fn).__name__ == "SyncToAsync":
        raise ConfigError(
            "A timeout cannot cancel sync_to_async's thread. "
            "Put protect on the blocking function, inside sync_to_async."
        )
    if _is_a(fn, _is_async):
        wrapper = _coroutine
    elif _is_a(fn, inspect.isasyncgenfunction):
        wrapper = _async_generator
    else:
        options.check_fallbacks_are_sync()
        wrapper = _generator if _is_a(fn, inspect.isgeneratorfunction) else _function
    if wrapper in (_generator, _async_generator):
        options.check_fits("a generator", can_time_out=wrapper is _async_generator)
        if options.is_failure:
            raise ConfigError("is_failure judges a result, and a generator has none.")
    if options.park:
        parkable = Parkable(breaker, fn, options.park, is_async=wrapper is _coroutine)
        register(parkable)
        return functools.wraps(fn)(parkable.wrapper())
    return functools.wraps(fn)(wrapper(breaker, fn))


def _function(breaker: Breaker, fn: Function) -> Function:
    gate, has_no_fallback = breaker._gate, breaker._options.fallback is None

    def judged(*args: Any, **kwargs: Any) -> Any:
        return Call(breaker, fn, args, kwargs).run()

    def protected(*args: Any, **kwargs: Any) -> Any:
        lane = gate.lane
        now = lane.now
        started = now()
        if started >= lane.until:
            if started < lane.barred_until and has_no_fallback:
                raise lane.rejection(started)
            return Call(breaker, fn, args, kwargs).run()
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            fallback = breaker._raised_in_lane(error, lane, started)
            if fallback is None:
                raise
            with Answering(lane.cell, error):
                return fallback(error, *args, **kwargs)
        if type(result) is CoroutineType:
            raise unseen(gate.name, result)
        lane.ended = ended = now()
        took = ended - started
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            lane.cell.fold(lane)
        return result

    return protected if breaker._options.is_plain else judged


def _coroutine(breaker: Breaker, fn: Function) -> Function:
    gate, has_no_fallback = breaker._gate, breaker._options.fallback is None

    async def judged(*args: Any, **kwargs: Any) -> Any:
        return await Call(breaker, fn, args, kwargs).run_async()

    async def protected(*args: Any, **kwargs: Any) -> Any:
        lane = gate.lane
        now = lane.now
        started = now()
        if started >= lane.until:
            if started < lane.barred_until and has_no_fallback:
                raise lane.rejection(started)
            return await Call(breaker, fn, args, kwargs).run_async()
        try:
            result = await fn(*args, **kwargs)
        except BaseException as error:
            fallback = breaker._raised_in_lane(error, lane, started)
            if fallback is None:
                raise
            with Answering(lane.cell, error):
                return await awaited(fallback(error, *args, **kwargs))
        lane.ended = ended = now()
        took = ended - started
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            lane.cell.fold(lane)
        return result

    return protected if breaker._options.is_plain else judged


def _stream_fallback(
    breaker: Breaker, error: BaseException, stream: Stream | None
) -> Function | None:
    # After the first item a fallback's items would be mixed with the real ones.
    if stream is None:
        return breaker._fallback(error, None)
    return None if stream.has_begun else breaker._fallback(error, stream.permit)


def _generator(breaker: Breaker, fn: Function) -> Function:
    def protected(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        items = fn(*args, **kwargs)  # Its body does not run yet.
        stream = None
        try:
            stream = Stream(seat(breaker._pass()))
            resume, value = items.send, None
            while True:
                with stream:
                    item = resume(value)
                try:
                    resume, value = items.send, (yield item)
                except BaseException as thrown:  # GeneratorExit too.
                    resume, value = items.throw, thrown
        except StopIteration as end:
            return end.value
        except BaseException as error:
            fallback = _stream_fallback(breaker, error, stream)
            if fallback is None:
                raise
            with Answering(breaker._cell(), error):
                return (yield from fallback(error, *args, **kwargs))

    return protected


def _begin_unseen(items: AsyncGenerator[Any, Any], value: None) -> Any:
    """Start a generator that only its wrapper closes. A loop that shuts down would close both."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return items.asend(value)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(breaker: Breaker, fn: Function) -> Function:
    async def protected(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items = fn(*args, **kwargs)
        stream = None
        try:
            stream = Stream(await seat_async(await breaker._pass_async()))
            resume, value = functools.partial(_begin_unseen, items), None
            while True:
                async with flushed:
                    with stream:
                        async with Deadline(stream.permit):
                            item = await resume(value)
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as thrown:
                    resume, value = items.athrow, thrown
        except StopAsyncIteration:
            return
        except BaseException as error:
            fallback = _stream_fallback(breaker, error, stream)
            if fallback is None:
                raise
            with Answering(breaker._cell(), error):
                answer = await awaited(fallback(error, *args, **kwargs))
                if isinstance(answer, AsyncIterable):
                    async for item in answer:
                        yield item
                else:
                    for item in answer:
                        yield item

    return protected
