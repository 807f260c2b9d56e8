"""Wrap a function of any kind in a breaker."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator, Mapping
from types import CoroutineType, FunctionType
from typing import Any, cast
from weakref import WeakKeyDictionary

from cb_core.calls.call import Call, coroutine_error
from cb_core.calls.fallback import RunningFallback, awaited, fallback_for
from cb_core.calls.parkable import Parkable
from cb_core.calls.site import CallSite
from cb_core.calls.timeout import AsyncTimeout
from cb_core.config.declaration import TIMEOUT
from cb_core.errors import ConfigError
from cb_core.fleet.flush import flushed
from cb_core.runtime.attempt import Attempt
from cb_core.runtime.state import Path
from cb_core.runtime.stream import Stream
from cb_core.util.text import quoted

Function = Callable[..., Any]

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


def _is_async(fn: Any) -> bool:
    # Before Python 3.12, only asyncio knows the mark on Django's async views and sync_to_async.
    module = inspect if sys.version_info >= (3, 12) else sys.modules.get("asyncio", inspect)
    return bool(getattr(module, "iscoroutinefunction", inspect.iscoroutinefunction)(fn))


def _is_a(fn: Any, kind: Callable[[Any], bool]) -> bool:
    return kind(fn) or kind(type(fn).__call__)


def can_be_cancelled(fn: Any) -> bool:
    fn = fn.__func__ if isinstance(fn, staticmethod | classmethod) else fn
    return _is_a(fn, _is_async) or _is_a(fn, inspect.isasyncgenfunction)


def wrap(site: CallSite, fn: Any, register: Callable[[Parkable], None]) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(wrap(site, fn.__func__, register))
    if isinstance(fn, type) or not callable(fn):
        raise ConfigError(f"protect goes on a function or a method, not on {quoted(fn)}.")

    _wrapped.update(dict.fromkeys(_layers(fn), site.ref.name))
    options = site.options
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
            raise ConfigError(
                "is_failure judges a result, and a generator has none. Raise an exception instead."
            )
    if options.park:
        parkable = Parkable(site, fn, options.park, is_async=wrapper is _coroutine)
        register(parkable)
        return functools.wraps(fn)(parkable.wrapper())
    return functools.wraps(fn)(wrapper(site, fn))


def _fallback(site: CallSite, error: BaseException, attempt: Attempt | None) -> Function | None:
    # The wrappers that ask this are never made for a call site with `last_good`.
    return cast(Function | None, fallback_for(site.options, error, attempt))


def _after_fast_error(
    site: CallSite, error: BaseException, path: Path, started: float
) -> Function | None:
    """Count what a call on the fast path raised, and return its fallback, if any."""
    attempt = Attempt(path.state, path.ticket, site.options, started)
    attempt.raised(error)
    return _fallback(site, error, attempt)


def _function(site: CallSite, fn: Function) -> Function:
    ref, has_no_fallback = site.ref, site.options.fallback is None

    def general(*args: Any, **kwargs: Any) -> Any:
        return Call(site, fn, args, kwargs).run()

    def protected(*args: Any, **kwargs: Any) -> Any:
        path = ref.fast_path
        now = path.now
        started = now()
        if started >= path.until:
            if started < path.refuses_until and has_no_fallback:
                raise path.rejection(started)
            return Call(site, fn, args, kwargs).run()
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            fallback = _after_fast_error(site, error, path, started)
            if fallback is None:
                raise
            with RunningFallback(path.state, error):
                return fallback(error, *args, **kwargs)
        if type(result) is CoroutineType:
            raise coroutine_error(ref.name, result)
        # This is `path.succeed`, whose call would make the commonest case a sixth slower.
        path.ended = ended = now()
        took = ended - started
        path.durations.append(took)
        if took > path.slow or len(path.durations) > path.limit:
            path.state.count_buffered(path)
        return result

    return protected if site.options.is_plain else general


def _coroutine(site: CallSite, fn: Function) -> Function:
    ref, has_no_fallback = site.ref, site.options.fallback is None

    async def general(*args: Any, **kwargs: Any) -> Any:
        return await Call(site, fn, args, kwargs).run_async()

    async def protected(*args: Any, **kwargs: Any) -> Any:
        path = ref.fast_path
        now = path.now
        started = now()
        if started >= path.until:
            if started < path.refuses_until and has_no_fallback:
                raise path.rejection(started)
            return await Call(site, fn, args, kwargs).run_async()
        try:
            result = await fn(*args, **kwargs)
        except BaseException as error:
            fallback = _after_fast_error(site, error, path, started)
            if fallback is None:
                raise
            with RunningFallback(path.state, error):
                return await awaited(fallback(error, *args, **kwargs))
        ended = now()
        path.succeed(ended - started, ended)
        return result

    return protected if site.options.is_plain else general


def _stream_fallback(
    site: CallSite, error: BaseException, stream: Stream | None
) -> Function | None:
    # After the first item a fallback's items would be mixed with the real ones.
    if stream is None:
        return _fallback(site, error, None)
    return None if stream.has_begun else _fallback(site, error, stream.attempt)


def _generator(site: CallSite, fn: Function) -> Function:
    def protected(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        items = fn(*args, **kwargs)  # Its body does not run yet.
        stream = None
        try:
            stream = Stream(site.admit())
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
            fallback = _stream_fallback(site, error, stream)
            if fallback is None:
                raise
            with RunningFallback(site.state(), error):
                return (yield from fallback(error, *args, **kwargs))

    return protected


def _start_untracked(items: AsyncGenerator[Any, Any], value: None) -> Any:
    """Start a generator that only its wrapper closes. A loop that shuts down would close both."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return items.asend(value)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(site: CallSite, fn: Function) -> Function:
    async def protected(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items = fn(*args, **kwargs)
        stream = None
        try:
            stream = Stream(await site.admit_async(can_time_out=True))
            resume, value = functools.partial(_start_untracked, items), None
            while True:
                async with flushed:
                    with stream:
                        async with AsyncTimeout(stream.attempt):
                            item = await resume(value)
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as thrown:
                    resume, value = items.athrow, thrown
        except StopAsyncIteration:
            return
        except BaseException as error:
            fallback = _stream_fallback(site, error, stream)
            if fallback is None:
                raise
            with RunningFallback(site.state(), error):
                answer = await awaited(fallback(error, *args, **kwargs))
                if isinstance(answer, AsyncIterable):
                    async for item in answer:
                        yield item
                else:
                    for item in answer:
                        yield item

    return protected
