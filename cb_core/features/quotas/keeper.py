"""Give a process's calls their turns, and fetch permits from the store for them.

Only the sync thread visits the store. It changes a ledger by compare-and-set, so the stores need to
know nothing of quotas. A caller waits for a visit only if its stock has run out.
"""

import time
from bisect import insort
from contextlib import suppress
from functools import partial
from math import inf

from cb_core.calls.permit import CallPermit
from cb_core.circuit import libraries
from cb_core.circuit.machine import Refusal
from cb_core.circuit.rates import AUTO, rate_of
from cb_core.errors import StoreError
from cb_core.features.quotas import headers
from cb_core.features.quotas.ledger import Grant, Ledger, Visit
from cb_core.features.quotas.pace import MEASURED, Pace, Signal
from cb_core.features.quotas.stock import Stock
from cb_core.fleet import codec
from cb_core.fleet.bugs import BugTrap
from cb_core.stores.base import (
    QUOTAS,
    Page,
    StoreBusyError,
    describe_store_error,
    retry_while_busy,
)
from cb_core.util.event_loops import Waits
from cb_core.util.process import Latch
from cb_core.worker.ambient import Priority
from cb_core.worker.wiring import Worker

_LEVELS: dict[str, int] = {Priority.LOW: 0, Priority.NORMAL: 1, Priority.CRITICAL: 2}
# In seconds:
_PATIENCE = 2.0  # For which a caller waits for the store, before its process goes by its share.
_TELL_EVERY = 1.0  # At least, a holder tells the fleet of calls that got no permit.
_IDLE = 120.0  # A stock that has had no call for this long is dropped.
_KEPT_LONGER = 7200.0  # A ledger outlives its period by this much. That covers the longest pause.
_LEAST_PAUSE = 0.005  # Between a waiting caller's visits.


def read_ledger(page: Page | None) -> Ledger:
    """A damaged one reads as new, and the next visit replaces it."""
    with suppress(ValueError):
        return codec.read(Ledger, codec.load(page and page.data))
    return Ledger()


class Keeper:
    """One process's stocks, for all of a worker's breakers."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._now, self._locked = worker, worker.now, worker.locked
        self.stocks: dict[tuple[str, int], Stock] = {}
        # The pages that this process wrote last, where nobody else seems to write them.
        self._own_pages: dict[str, Page] = {}
        self._last_written: dict[str, str | None] = {}
        # Waiting callers whose own transactions lock the store, so that no write can succeed.
        self._callers_with_the_lock = 0
        self._trap = BugTrap("rate_limit")

    def _stock(self, permit: CallPermit) -> Stock:
        """A replay goes last, so that a backlog does not get live calls refused."""
        name, limit = permit.state.name, permit.state.policy.rate_limit or AUTO
        level = _LEVELS[Priority.LOW if permit.replay else permit.priority]
        stock = self.stocks.get((name, level))
        if stock is None or stock.limit != limit:
            if stock and stock.has_news and not stock.visiting:
                self.stocks[f"{name}\n{stock.holder}", level] = stock  # Until it has settled.
            holder = f"{self._worker.identity.worker}/{level}/{limit}"
            rate = None if limit == AUTO else rate_of(limit)
            stock = self.stocks[name, level] = Stock(name, holder, level, limit, rate)
        return stock

    # For calls.

    def take_at_once(self, permit: CallPermit) -> bool:
        now = permit.started
        with self._locked():
            stock = self._stock(permit)
            if stock.waiting or stock.take(now, now) is None:
                return False
            stock.calls += 1
        if now >= stock.refill_at:
            self._visit_soon(stock)
        return True

    async def take(
        self, waits: Waits, permit: CallPermit, max_wait: float, left: float
    ) -> Refusal | float:
        """Return the seconds until the call's turn, or why it has none within `max_wait`.

        Its deadline is `left` seconds away.
        """
        has_the_lock = self._worker.store.is_locked_by_caller()
        with self._locked():
            stock, now = self._stock(permit), self._now()
            stock.calls += 1
            latest = now + min(stock.longest_wait(max_wait), left)
            insort(stock.waiting, latest)
            self._callers_with_the_lock += has_the_lock
        try:
            turn = await self._wait_for_turn(waits, permit, stock, latest)
            answer = self._refusal(stock, latest) if turn is None else turn - self._now()
        finally:
            with self._locked():
                stock.waiting.remove(latest)
                self._callers_with_the_lock -= has_the_lock
        if self._now() >= stock.refill_at:
            self._visit_soon(stock)
        return answer

    async def _wait_for_turn(
        self, waits: Waits, permit: CallPermit, stock: Stock, latest: float
    ) -> float | None:
        gives_up_at = time.monotonic() + _PATIENCE + latest - self._now()
        while (turn := self._take(stock, latest, is_alone=stock.is_alone)) is None:
            with self._locked():
                now, next_turn = self._now(), stock.next_turn(latest)
                if stock.turn_in_line(now, latest, self._worker.view.offset) > max(latest, now):
                    return None
            if now >= stock.ask_at and not stock.is_alone:
                seconds = min(_PATIENCE, gives_up_at - time.monotonic())
                visit = self._visit_soon(stock)
                if not waits.are_possible or seconds <= 0:
                    return self._take(stock, latest, is_alone=True)
                if not (visit.done() or await waits.until(visit, seconds)):
                    stock.go_alone(self._now())
                elif self._next_turn(stock, latest) > max(latest, self._now()):
                    return self._take(stock, latest, is_alone=stock.is_alone)
            elif (due := max(stock.ask_at, next_turn - stock.brief_wait)) >= latest:
                return None
            elif permit.may_wait and waits.are_possible:
                await waits.sleep(self._worker.clock, max(due - now, _LEAST_PAUSE))
            else:
                return now
        return turn

    def _take(self, stock: Stock, latest: float, *, is_alone: bool) -> float | None:
        with self._locked():
            now = self._now()
            if (turn := stock.take(now, latest)) is None and is_alone:
                return stock.take_alone(now, self._worker.view.offset)
            return turn

    def _next_turn(self, stock: Stock, latest: float) -> float:
        with self._locked():
            return stock.next_turn(latest)

    def _refusal(self, stock: Stock, latest: float) -> Refusal:
        now, offset = self._now(), self._worker.view.offset
        reason = f"its rate_limit of {stock.limit} is used up"
        if stock.rate is None:
            reason = "the dependency asked for a pause"
            if per_second := stock.ledger.pace.per_second(now + offset):
                reason = f"the dependency takes about {per_second:.3g} calls a second"
        with self._locked():
            turn = max(stock.next_turn(latest), stock.turn_in_line(now, latest, offset))
        return Refusal(reason, max(turn - now, _LEAST_PAUSE), "rate")

    def note_reply(self, permit: CallPermit, outcome: object, *, is_429: bool) -> None:
        """For `auto`: take in a response, or an error that may carry one."""
        stated = headers.read(libraries.headers_of(outcome))
        if not is_429 and stated.wait is None:
            return
        now, wait = self._now(), libraries.retry_after(outcome) or stated.wait or 0
        with self._locked():
            stock = self._stock(permit)
            stock.note_signal(Signal(permit.started, now + wait, int(is_429), stated.per_second))
        self._visit_soon(stock)

    def _visit_soon(self, stock: Stock) -> Latch:
        with self._locked():
            if visiting := stock.visiting:
                return visiting
            visiting = stock.visiting = Latch()
        if not self._worker.sync.submit(partial(self._visit, stock)):
            stock.go_alone(self._now())
            self._end_visit(stock)
        return visiting

    # On the sync thread.

    def settle(self, *, leaving: bool) -> None:
        """Bring the store what no call is going to."""
        now = self._now()
        with self._locked():
            stocks = list(self.stocks.items())
        for key, stock in stocks:
            with self._locked():
                is_due = not stock.visiting and (stock.has_news if leaving else stock.is_due(now))
                if is_due:
                    stock.visiting = Latch()
                elif now - stock.visited_at > _IDLE and not (stock.has_news or stock.waiting):
                    del self.stocks[key]
                    self._own_pages.pop(stock.name, None)
                    self._last_written.pop(stock.name, None)
            if is_due:
                self._visit(stock, wants_more=False)

    def _visit(self, stock: Stock, *, wants_more: bool = True) -> None:
        began = time.monotonic()
        try:
            retry_while_busy(partial(self._try_to_trade, stock, wants_more), _PATIENCE / 2)
            stock.note_visit(time.monotonic() - began)
        except Exception as error:
            stock.go_alone(self._now())
            if not (self._trap.log_if_bug(error) or self._worker.sync.is_cut_off):
                self._worker.context.warnings.once(
                    Keeper,
                    f"Cannot keep the quota of breaker {stock.name!r} in {self._worker.store}: "
                    f"{describe_store_error(error)}. Meanwhile each worker keeps to its share.",
                )
        finally:
            self._end_visit(stock)

    def _end_visit(self, stock: Stock) -> None:
        with self._locked():
            visiting, stock.visiting = stock.visiting, None
        if visiting:
            visiting.set()

    def _try_to_trade(self, stock: Stock, wants_more: bool) -> None:
        try:
            self._trade(stock, wants_more)
        except StoreBusyError:
            if not self._callers_with_the_lock:
                raise
            stock.go_alone(self._now())

    def _trade(self, stock: Stock, wants_more: bool) -> None:
        worker, name = self._worker, stock.name
        if worker.store.blocking and worker.view.pulled_at == -inf:
            raise StoreError("it has not told its time yet")
        guess = self._own_pages.pop(name, None) if stock.has_news else None
        page = guess or next(iter(worker.store.pages([QUOTAS], [name])), Page(QUOTAS, name, None))
        ledger, offset, now = read_ledger(page), worker.view.offset, self._now()
        with self._locked():
            visit = stock.prepare(now, offset, wants_more=wants_more)
            reset = worker.view.settings_of(name).reset
        if reset > "" and reset != ledger.pace.reset:
            ledger.pace = Pace(reset=reset)
        before = ledger.pace, visit.holder in ledger.leases
        grant = ledger.trade(visit, stock.rate, now + offset)
        if must_write := bool(guess) or _is_worth_writing(stock, visit, grant, ledger, *before):
            try:
                self._write(page, ledger, stock.rate.period if stock.rate else MEASURED)
            except StoreBusyError:
                if self._callers_with_the_lock:  # Any other worker keeps to its last share.
                    with self._locked():
                        stock.note_read(read_ledger(page), now, offset)
                raise
        with self._locked():
            stock.receive(visit, grant, ledger, offset, was_stored=must_write)

    def _write(self, old: Page, ledger: Ledger, period: float) -> None:
        data = codec.dump(codec.write(ledger))
        new = old._replace(data=data, expires=ledger.at + period + _KEPT_LONGER)
        was_ours = self._last_written.pop(old.name, "") == old.data
        if not self._worker.store.write_pages([new], expected=old):
            raise StoreBusyError("other workers keep changing it")
        self._last_written[old.name] = data
        if was_ours:
            self._own_pages[old.name] = new


def _is_worth_writing(
    stock: Stock, visit: Visit, grant: Grant, ledger: Ledger, pace: Pace, had_a_lease: bool
) -> bool:
    if stock.rate is None and ledger.pace.is_lifted(ledger.at):
        return False  # So `auto` only reads until the first 429.
    has_waited = stock.visited_at - stock.stored_at > _TELL_EVERY or stock.stored_at == -inf
    has_moved = pace[:3] != ledger.pace[:3] or had_a_lease
    has_brought = visit.used or visit.returned or visit.signal or (visit.calls and has_waited)
    return bool(grant.permits or has_moved or has_brought)
