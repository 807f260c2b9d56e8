"""A function whose calls can be parked, and one call of it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, cast
from uuid import uuid4

from cb_core.calls.admission import CallSite
from cb_core.calls.call import Call
from cb_core.calls.options import Answer, Kind, kind_of
from cb_core.calls.permit import CallPermit
from cb_core.circuit.libraries import find_rejection, is_abort
from cb_core.circuit.outcomes import describe
from cb_core.errors import (
    CallTimeoutError,
    ComponentUnavailableError,
    ConfigError,
    ParkError,
    RejectedError,
    StoreError,
)
from cb_core.features.parking import (
    Default,
    Park,
    Parked,
    Parking,
    arguments,
    current_id,
    current_key,
)
from cb_core.features.parking.holds import MaxAgeOf, call_ahead, hold_while_running, order_key
from cb_core.features.parking.queue import ParkQueue
from cb_core.features.parking.records import Payload, program_of
from cb_core.stores.parking import UnknownResultError
from cb_core.util import event_loops
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.text import scrub

Function = Callable[..., Any]

_NAME_THEM = 'Give each its own park(name="...")'


class MustWaitError(Exception):
    """An earlier call with the same key is parked. It is the cause of a `ParkError` at most."""


class Parkable:
    def __init__(self, site: CallSite, fn: Function, max_age_of: MaxAgeOf) -> None:
        self.site = site
        self.max_age_of = max_age_of  # For the breaker's other functions' calls too.
        self.breaker_name = site.ref.name
        self.fn = fn
        self.park = park = cast(Park, site.options.park)
        self.is_async = kind_of(fn) is Kind.COROUTINE
        self.is_replaced = False  # A replay would run a function that is bound to other objects.
        self.name = park.name or _stored_name(fn)
        self.names_breaker = site.ref.name == _breaker_name_of(fn)  # As under a bare `protect`.
        # A replay has every guard but the fallbacks.
        options = replace(site.options, fallback=None, last_good=None, park=None)
        self.for_replay = CallSite(site.ref, options)
        signature = inspect.signature(fn)
        self._positional = lru_cache(32)(partial(_positional, signature))
        self._first = next(iter(signature.parameters.values()), None)
        if callable(park.order_by) and not hasattr(fn, "__wrapped__"):
            _check_order_by(park.order_by, signature, self.name)
        if self._first and self._first.name in ("self", "cls"):
            raise ConfigError(
                f"park cannot apply to the method {self.name}, since its object cannot be stored. "
                "Protect a function that takes the object's id."
            )

    def wrapper(self) -> Function:
        def protected(*args: Any, **kwargs: Any) -> Any:
            with _ParkableCall(self, args, kwargs) as call:
                return call.run()

        async def protected_async(*args: Any, **kwargs: Any) -> Any:
            with _ParkableCall(self, args, kwargs) as call:
                return await call.run_async()

        return protected_async if self.is_async else protected

    def positional(self, args: Any, kwargs: Mapping[str, Any]) -> list[str]:
        """Return the parameters that take `args`, or raise `TypeError` if the call does not fit."""
        return self._positional(len(args), *kwargs)

    def key(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the call's key in a list, which is empty if it need not wait for other calls."""
        order_by, first = self.park.order_by, self._first
        if order_by is not Default.FIRST_ARGUMENT:
            key = order_by(*args, **kwargs) if order_by else None
            return [] if key is None else [key]
        if args:
            return [args[0]]
        if first and (first.name in kwargs or first.default is not first.empty):
            return [kwargs.get(first.name, first.default)]
        return [*kwargs.values()][:1]

    def take_over(self, old: "Parkable") -> None:
        """Succeed a function of the same name, as in an app factory, or raise `ConfigError`."""
        (plain, objects), (old_plain, old_objects) = _identity(self.fn), _identity(old.fn)
        if plain != old_plain:
            raise ConfigError(
                f"Breaker {self.breaker_name!r} parks two functions as {self.name}, and a replay "
                f"could not tell them apart. {_NAME_THEM}."
            )
        old.is_replaced = objects != old_objects


class _ParkableCall(Call):
    def __init__(
        self, function: Parkable, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        super().__init__(function.site, function.fn, args, kwargs)
        self._function = function
        self._id = uuid4().hex
        self._encoded: list[Any] | str  # The arguments, or why they cannot be stored.
        self._key: list[Any] = []  # Encoded.
        most = function.park.max_bytes
        try:  # Before the call, which may change them and then fail.
            self._encoded = [arguments.encode(list(args), most), arguments.encode(kwargs, most)]
        except (ValueError, RuntimeError) as error:
            self._encoded = f"In its arguments, {error}"
        try:
            self._key = arguments.encode(function.key(args, kwargs), most)
        except Exception as error:
            if is_abort(error):
                raise
            if not isinstance(self._encoded, str):
                self._encoded = f"Its order_by gave no key that can be stored: {describe(error)}"
        if function.is_replaced:
            self._encoded = f"A later function has its name, and would get the call. {_NAME_THEM}"
        if isinstance(why := self._encoded, str):
            function.site.state().context.warnings.once(
                (function.name, Park),
                f"In an outage, a call of {function.name} could not be parked. {why}.",
            )

    def __enter__(self) -> "_ParkableCall":
        self._token = current_id.set(self._id)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # The collector closes a dropped coroutine in another context.
            current_id.reset(self._token)

    # Order. It is checked once the breaker has admitted the call, since a refused one is parked.

    def run_attempt(self, permit: CallPermit) -> Any:
        finish(self._check_order(BLOCKING, permit))
        return super().run_attempt(permit)

    async def run_attempt_async(self, permit: CallPermit) -> Any:
        await self._check_order(AWAITING, permit)
        return await super().run_attempt_async(permit)

    async def _check_order(self, waits: Waits, permit: CallPermit) -> None:
        """Raise `MustWaitError` if an earlier call with the same key is parked."""
        if not self._key or self.retries:
            return
        worker, name = self.site.ref.find_worker(), self._function.breaker_name
        queue = Parking.of(worker).queue
        known = queue.has_backlog(name, (worker.view.changes, permit.state.fast_path.admission))
        if known is False:
            return
        if known or await queue.watch.get().refresh(waits, name):
            check = partial(self._check_line, queue, permit)
            is_on_a_thread = waits.can_await and queue.origin.blocking
            await (queue.store.run_in_thread(check) if is_on_a_thread else BLOCKING.work(check))
        permit.started = worker.now()  # The check is no part of the call's duration.

    def _check_line(self, queue: ParkQueue, permit: CallPermit) -> None:
        function, key = self._function, self._order_key()
        warn_once = permit.state.context.warnings.once
        if key == current_key.get():  # It is a part of the call that is being replayed.
            return
        try:
            with queue.watch.get().unless_down():
                ahead = call_ahead(queue, key, function.max_age_of)
        except StoreError as error:
            why = f"Calls of {function.name} may overtake parked ones. {error}"
            warn_once((function.name, StoreError), why)
            return
        if ahead:
            warn_once(
                (function.name, MustWaitError),
                f"A call of {function.name} is parked behind an earlier one with the same key. "
                "Both wait for `breakers replay`. If order does not matter, use "
                "park(order_by=None).",
            )
            raise MustWaitError(f"It waits for the earlier call {ahead.id}, which has its key.")

    def _order_key(self) -> str:
        return order_key(self._function.breaker_name, self._key) if self._key else ""

    def may_repeat(self, outcome: object) -> bool:
        return super().may_repeat(outcome) and not isinstance(outcome, MustWaitError)

    # Parking.

    def choose_fallback(self, error: BaseException) -> Answer | None:
        if isinstance(error, MustWaitError):
            answer: Answer | None = self._function.park
        else:
            answer = self._for_inner_rejection(error) or super().choose_fallback(error)
        if answer is None and self.permit is None and isinstance(error, CallTimeoutError):
            answer = self._function.park  # An outer call's deadline kept it from starting.
        if not isinstance(answer, Park):
            return answer
        parking, is_async = Parking.of(self.site.ref.find_worker()), self._function.is_async
        on_trio = is_async and event_loops.running() == "trio"
        store = partial(self._store, parking, self._why_parked(error), on_trio)
        return lambda *_, **__: parking.queue.store.run_in_thread(store) if is_async else store()

    def _why_parked(self, error: BaseException) -> str:
        if isinstance(error, MustWaitError):
            return str(error)
        if not isinstance(error, RejectedError):
            return describe(error, with_text=self.site.state().context.error_text)
        last = f" Last error: {error.last_error}" if error.last_error else ""
        return scrub(f"{type(error).__name__}: {error.reason or 'it was refused'}.{last}")

    def _for_inner_rejection(self, error: BaseException) -> Park | None:
        """The function has begun by then, so plain `park` answers only a component's."""
        inner, options = find_rejection(error), self.options
        if inner is None:
            return None
        if isinstance(inner, ComponentUnavailableError) or isinstance(options.fallback, Mapping):
            answer = options.fallback_for(inner, rejected=True)
            return answer if isinstance(answer, Park) else None
        return None

    def _store(self, parking: Parking, error: str, on_trio: bool) -> Parked:
        queue, function, key = parking.queue, self._function, self._order_key()
        try:
            call = self._payload(key, on_trio, program_of(parking.worker.config.service))
            queue.add(self._id, function.breaker_name, call, key, error, function.park.max_backlog)
        except UnknownResultError as cause:
            unknown = ParkError(
                f"Cannot tell whether a call of {function.name} was parked. {cause} It may have "
                f"been stored with the id {self._id}, and would then be delivered."
            )
            unknown.id = self._id
            raise unknown from None
        except (ValueError, StoreError) as cause:
            raise ParkError(f"Cannot park a call of {function.name}. {cause}") from None
        parking.note_parked(function.breaker_name)
        if job := self.abandoned_job():
            hold_while_running(job, queue, self._id, function.park.lease)
        return Parked(self._id, function.breaker_name)

    def _payload(self, key: str, on_trio: bool, program: str) -> str:
        function = self._function
        if isinstance(self._encoded, str):
            raise ValueError(f"{self._encoded}.")
        try:
            positional = function.positional(self.args, self.kwargs)
        except TypeError as error:
            if not hasattr(function.fn, "__wrapped__"):  # A decorator may supply some arguments.
                raise ValueError(f"The arguments do not fit it: {error}.") from None
            positional = None
        args, kwargs = self._encoded
        call = Payload(function.name, args, kwargs, positional, function.names_breaker, on_trio)
        if (size := len(call.write())) > function.park.max_bytes:
            raise ValueError(
                f"It takes {size:,} bytes, and max_bytes is {function.park.max_bytes:,}."
            )
        around = arguments.encode(arguments.record_surroundings())
        return call._replace(order_key=key, surroundings=around, ages=True, program=program).write()


def _positional(signature: inspect.Signature, count: int, /, *keywords: str) -> list[str]:
    signature.bind(*range(count), **dict.fromkeys(keywords))
    return list(signature.bind_partial(*range(count)).arguments)


def _check_order_by(order_by: Function, signature: inspect.Signature, name: str) -> None:
    parameters = signature.parameters.values()
    args = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kwargs = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        with suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(order_by).bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"order_by must take the same arguments as {name}: {error}.") from None


def _stored_name(fn: Any) -> str:
    if getattr(fn, "__name__", "<lambda>") == "<lambda>":
        raise ConfigError('A function without a name needs one to be parked: park(name="...").')
    module = fn.__module__
    if module == "__main__":  # A replayer imports the script under its own name.
        main = sys.modules[module]
        module = getattr(main.__spec__, "name", Path(getattr(main, "__file__", module)).stem)
    return f"{module}.{fn.__qualname__}"


def _breaker_name_of(fn: Any) -> str:
    return f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', '')}".casefold()


def _identity(fn: Any) -> tuple[list[object], list[int]]:
    """Return its name with the plain values that it is bound to, and the other objects' ids."""
    fn = inspect.unwrap(fn)
    if not isinstance(fn, FunctionType):
        return [fn], []
    bound = [fn.__module__, fn.__qualname__, *(fn.__defaults__ or ())]
    bound += (fn.__kwdefaults__ or {}).values()
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            bound.append(cell.cell_contents)
    plain = (str, bytes, int, float)
    objects = [id(value) for value in bound if not isinstance(value, plain)]
    return [value for value in bound if isinstance(value, plain)], objects
