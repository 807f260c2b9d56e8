"""Wrap a function of any kind in a breaker. The hot path is here.

The two healthy paths repeat `Cell.succeed` on purpose: a call to it would cost as much as
everything else that they do.
"""

import asyncio
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator
from types import CoroutineType
from typing import Any

from cb_core.breaker import Breaker, awaited
from cb_core.errors import ConfigError
from cb_core.permit import Stream
from cb_core.text import quoted

Function = Callable[..., Any]

if sys.version_info >= (3, 12):
    _is_async = inspect.iscoroutinefunction
else:  # Only asyncio's version knows the mark on Django's async views and on sync_to_async.
    _is_async = asyncio.iscoroutinefunction


def default_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{named.__module__}.{named.__qualname__}"


def wrap(breaker: Breaker, fn: Any) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(wrap(breaker, fn.__func__))
    if isinstance(fn, type) or not callable(fn):
        raise ConfigError(f"protect goes on a function or a method, not on {quoted(fn)}.")

    def is_a(kind: Callable[[Any], bool]) -> bool:
        return kind(fn) or kind(type(fn).__call__)

    options = breaker._options
    if is_a(_is_async):
        wrapper = _coroutine
    elif is_a(inspect.isasyncgenfunction):
        wrapper = _async_generator
    else:
        options.check_fallbacks_are_sync()
        wrapper = _generator if is_a(inspect.isgeneratorfunction) else _function
    if options.is_failure and wrapper in (_generator, _async_generator):
        raise ConfigError("is_failure judges a result, and a generator has none.")
    return functools.wraps(fn)(wrapper(breaker, fn))


def _function(breaker: Breaker, fn: Function) -> Function:
    gate = breaker._gate

    def judged(*args: Any, **kwargs: Any) -> Any:
        return breaker.call(fn, *args, **kwargs)

    def protected(*args: Any, **kwargs: Any) -> Any:
        lane = gate.lane
        now = lane.now
        started = now()
        if started >= lane.until:
            return breaker.call(fn, *args, **kwargs)
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            fallback = breaker._raised_in_lane(error, lane, started)
            if fallback is None:
                raise
            return fallback(error, *args, **kwargs)
        if type(result) is CoroutineType:
            raise breaker._unseen(result)
        lane.ended = ended = now()
        took = ended - started
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            lane.cell.fold(lane)
        return result

    return judged if breaker._options.is_failure else protected


def _coroutine(breaker: Breaker, fn: Function) -> Function:
    gate = breaker._gate

    async def judged(*args: Any, **kwargs: Any) -> Any:
        return await breaker.call_async(fn, *args, **kwargs)

    async def protected(*args: Any, **kwargs: Any) -> Any:
        lane = gate.lane
        now = lane.now
        started = now()
        if started >= lane.until:
            return await breaker.call_async(fn, *args, **kwargs)
        try:
            result = await fn(*args, **kwargs)
        except BaseException as error:
            fallback = breaker._raised_in_lane(error, lane, started)
            if fallback is None:
                raise
            return await awaited(fallback(error, *args, **kwargs))
        lane.ended = ended = now()
        took = ended - started
        lane.durations.append(took)
        if took > lane.slow or len(lane.durations) > lane.limit:
            lane.cell.fold(lane)
        return result

    return judged if breaker._options.is_failure else protected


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
            stream = Stream(breaker.acquire())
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
            stream = Stream(await breaker.acquire_async())
            resume, value = functools.partial(_begin_unseen, items), None
            while True:
                with stream:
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
            answer = await awaited(fallback(error, *args, **kwargs))
        if isinstance(answer, AsyncIterable):
            async for item in answer:
                yield item
        else:
            for item in answer:
                yield item

    return protected
