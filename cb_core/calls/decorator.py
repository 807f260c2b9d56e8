"""Wrap a function of any kind in a breaker."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CoroutineType, FunctionType
from typing import Any, cast
from weakref import WeakKeyDictionary

from cb_core.calls import generators
from cb_core.calls.admission import CallSite, KeyedSites
from cb_core.calls.call import (
    Call,
    RunningFallback,
    as_coroutine,
    as_function,
    awaited,
    coroutine_error,
    fallback_for,
)
from cb_core.calls.options import Kind, kind_of
from cb_core.calls.permit import CallPermit
from cb_core.calls.runs import current_run
from cb_core.circuit.declaration import TIMEOUT
from cb_core.circuit.outcomes import PLAIN_TYPES, is_plain
from cb_core.errors import ConfigError
from cb_core.guards.worker_share import has_seat
from cb_core.util.text import quoted
from cb_core.worker import deadlines
from cb_core.worker.state import BreakerPath

Function = Callable[..., Any]
Wrapper = Callable[[CallSite, Function], Function]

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


def wrap(site: CallSite, fn: Any, keyed: KeyedSites | None, parkable: Wrapper) -> Any:
    """`parkable` wraps it if its call site has `park`."""
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(wrap(site, fn.__func__, keyed, parkable))
    if isinstance(fn, type) or not callable(fn):
        raise ConfigError(f"protect goes on a function or a method, not on {quoted(fn)}.")

    _wrapped.update(dict.fromkeys(_layers(fn), site.ref.name))
    options, kind = site.options, kind_of(fn)
    if TIMEOUT in options.wanted and type(fn).__name__ == "SyncToAsync":
        raise ConfigError(
            "A timeout cannot cancel sync_to_async's thread. "
            "Put protect on the blocking function, inside sync_to_async."
        )
    if kind in (Kind.FUNCTION, Kind.GENERATOR):
        options.check_fallbacks_are_sync()
    if kind in (Kind.GENERATOR, Kind.ASYNC_GENERATOR):
        generators.check_options(options, kind)
    for fallback in options.fallback_functions():
        from cb_core.calls.signatures import check_takes_a_call  # Many programs never need it.

        check_takes_a_call(fallback, fn)
    if options.park:
        return functools.wraps(fn)(parkable(site, fn))
    if options.is_plain and not keyed and kind in (Kind.FUNCTION, Kind.COROUTINE):
        fast = _fast_function if kind is Kind.FUNCTION else _fast_coroutine
        return functools.wraps(fn)(fast(site, fn))
    wrappers: dict[Kind, Callable[[CallSite, Function, KeyedSites | None], Function]] = {
        Kind.FUNCTION: as_function,
        Kind.COROUTINE: as_coroutine,
        Kind.GENERATOR: generators.wrap_sync,
        Kind.ASYNC_GENERATOR: generators.wrap_async,
    }
    return functools.wraps(fn)(wrappers[kind](site, fn, keyed))


def _after_fast_error(
    site: CallSite, error: BaseException, path: BreakerPath, started: float
) -> Function | None:
    """Count what a call on the fast path raised, and return its fallback, if any."""
    permit = CallPermit(path.state, path.admission, site.options, started)
    permit.raised(error)
    if site.options.fallback is None:
        return None
    # The fast path is never taken by a call site with `last_good`.
    return cast(Function | None, fallback_for(site.options, error, permit))


def _after_fast_result(
    site: CallSite, result: Any, fn: Function, path: BreakerPath, started: float, was_awaited: bool
) -> Any:
    """Count a call on the fast path whose result is not of a type that is known to be plain."""
    if type(result) is CoroutineType and not was_awaited:
        raise coroutine_error(site.ref.name, result)
    permit = CallPermit(path.state, path.admission, site.options, started)
    permit.returned(result, fn, was_awaited=was_awaited)
    permit.success()
    return result


def _fast_function(site: CallSite, fn: Function) -> Function:
    ref, refuses_plainly = site.ref, site.options.refuses_plainly

    def protected(*args: Any, **kwargs: Any) -> Any:
        path = ref.fast_path
        now = path.now
        started = now()
        if started >= path.until:
            if started < path.refuses_until and refuses_plainly and not current_run():
                raise path.rejection(started)
            if started >= path.plain_until or deadlines.around() or has_seat() or current_run():
                return Call(site, fn, args, kwargs).run()
        running = path.running
        try:
            try:
                running.append(started)
                result = fn(*args, **kwargs) if kwargs else fn(*args)  # `**` copies a dict.
            finally:
                running.remove(started)
        except BaseException as error:
            fallback = _after_fast_error(site, error, path, started)
            if fallback is None:
                raise
            with RunningFallback(path.state, error):
                return fallback(error, *args, **kwargs)
        # The rest is `is_plain` and `path.succeed`, whose calls would add a third to this case.
        try:
            needs_a_look = type(result) not in PLAIN_TYPES
        except TypeError:
            needs_a_look = False
        if needs_a_look:
            return _after_fast_result(site, result, fn, path, started, False)
        path.ended = ended = now()
        took = ended - started
        path.durations.append(took)
        if took > path.slow or len(path.durations) > path.limit:
            path.state.count_buffered(path)
        return result

    return protected


def _fast_coroutine(site: CallSite, fn: Function) -> Function:
    ref, refuses_plainly = site.ref, site.options.refuses_plainly

    async def protected(*args: Any, **kwargs: Any) -> Any:
        path = ref.fast_path
        now = path.now
        started = now()
        if started >= path.until:
            if started < path.refuses_until and refuses_plainly and not current_run():
                raise path.rejection(started)
            if started >= path.plain_until or deadlines.around() or has_seat() or current_run():
                return await Call(site, fn, args, kwargs).run_async()
        running = path.running
        try:
            try:
                running.append(started)
                result = await fn(*args, **kwargs)
            finally:
                running.remove(started)
        except BaseException as error:
            fallback = _after_fast_error(site, error, path, started)
            if fallback is None:
                raise
            with RunningFallback(path.state, error):
                return await awaited(fallback(error, *args, **kwargs))
        if not is_plain(result):
            return _after_fast_result(site, result, fn, path, started, True)
        ended = now()
        path.succeed(ended - started, ended)
        return result

    return protected
