"""Protect a generator, sync or async. It is one call, and has a fallback until its first item."""

import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Mapping
from functools import partial
from typing import Any, cast

from cb_core.calls.admission import CallSite, KeyedSites, apply_fault, pass_guards
from cb_core.calls.call import Call, RunningFallback, awaited, fallback_for
from cb_core.calls.options import CallOptions, Kind, kind_of
from cb_core.calls.permit import CallPermit, Stream
from cb_core.calls.timeout import AsyncTimeout
from cb_core.errors import ConfigError
from cb_core.fleet.sync import flushing
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish

Function = Callable[..., Any]


def check_options(options: CallOptions, kind: Kind) -> None:
    options.check_fits("a generator", can_time_out=kind is Kind.ASYNC_GENERATOR)
    if options.is_failure:
        raise ConfigError(
            "is_failure judges a result, and a generator has none. Raise an exception instead."
        )


class GeneratorCall(Call):
    """`breaker.call` of a generator function. It is admitted at once, as any other `call` is."""

    def run_attempt(self, permit: CallPermit) -> Any:
        kind = kind_of(self.fn)
        try:
            check_options(self.options, kind)
        except ConfigError:  # The handle may serve other calls too, so this one gets a warning.
            return super().run_attempt(permit)
        wrap = wrap_sync if kind is Kind.GENERATOR else wrap_async
        return wrap(self.site, self.fn, None, permit)(*self.args, **self.kwargs)

    async def run_attempt_async(self, permit: CallPermit) -> Any:
        return self.run_attempt(permit)


def wrap_sync(
    plain: CallSite, fn: Function, keyed: KeyedSites | None, admitted: CallPermit | None = None
) -> Function:
    def protected(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        site, stream = finish(keyed.choose(BLOCKING, args, kwargs)) if keyed else plain, None
        items = _made(fn, args, kwargs, admitted)
        try:
            stream = Stream(finish(_permit(BLOCKING, site, admitted)))
            finish(apply_fault(BLOCKING, stream.permit))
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
            fallback = _fallback(site, error, stream)
            if fallback is None:
                raise
            with RunningFallback(site.state(), error):
                return (yield from fallback(error, *args, **kwargs))

    return protected


def wrap_async(
    plain: CallSite, fn: Function, keyed: KeyedSites | None, admitted: CallPermit | None = None
) -> Function:
    async def protected(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        site, stream = await keyed.choose(AWAITING, args, kwargs) if keyed else plain, None
        items = _made(fn, args, kwargs, admitted)
        try:
            stream = Stream(await _permit(AWAITING, site, admitted))
            await apply_fault(AWAITING, stream.permit, stream.permit.time_limit())
            resume, value = partial(_start_untracked, items), None
            while True:
                async with flushing:
                    with stream:
                        async with AsyncTimeout(stream.permit):
                            item = await resume(value)
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as thrown:
                    resume, value = items.athrow, thrown
        except StopAsyncIteration:
            return
        except BaseException as error:
            fallback = _fallback(site, error, stream)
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


def _made(
    fn: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], admitted: CallPermit | None
) -> Any:
    """Make the generator. Its body does not run yet, so only wrong arguments raise here."""
    try:
        return fn(*args, **kwargs)
    except TypeError:
        if admitted:
            admitted.ignore()
        raise


async def _permit(waits: Waits, site: CallSite, admitted: CallPermit | None) -> CallPermit:
    if admitted is None:
        return await pass_guards(
            waits, await site.pass_circuit(waits, can_time_out=waits.can_await)
        )
    # The time until the consumer asks for the first item is no part of the call.
    admitted.started = admitted.state.context.now()
    return admitted


def _fallback(site: CallSite, error: BaseException, stream: Stream | None) -> Function | None:
    if stream and stream.has_begun:
        return None  # A fallback's items would be spliced onto the real ones.
    # A generator's call site cannot have `last_good`.
    return cast(
        Function | None, fallback_for(site.options, error, stream.permit if stream else None)
    )


def _start_untracked(items: AsyncGenerator[Any, Any], value: None) -> Any:
    """Start a generator that only its wrapper closes. A loop that shuts down would close both."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return items.asend(value)
    finally:
        sys.set_asyncgen_hooks(*hooks)
