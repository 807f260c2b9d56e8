"""`rate_limit`: one quota for the calls of all workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from cb_core.circuit.rates import AUTO, rate_of
from cb_core.fleet.reports import Reports
from cb_core.fleet.sync import Stage
from cb_core.stores.base import QUOTAS, Page
from cb_core.util.process import PerProcess
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:  # It is loaded with the first breaker that has a rate_limit.
    from cb_core.features.quotas.keeper import Keeper
    from cb_core.worker.status import Status


class Quotas(Feature):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._keeper = PerProcess(self._new_keeper)
        self._pages: dict[str, Page] = {}  # As an operator last read them.
        worker.context.quotas = self._keeper.get

    def _new_keeper(self) -> "Keeper":
        from cb_core.features.quotas.keeper import Keeper

        return Keeper(self.worker)

    def run(self, stage: Stage) -> None:
        if keeper := self._keeper.peek():
            keeper.settle(leaving=stage >= Stage.LEAVING)

    def read_for_statuses(self, names: Sequence[str] | None) -> None:
        with suppress(Exception):  # The rest of a status, and the switches, do without it.
            found = {page.name: page for page in self.worker.store.pages([QUOTAS], names)}
            self._pages = found if names is None else self._pages | found

    def describe(self, status: "Status", reports: Reports) -> "Status":
        if not (limit := status.policy.rate_limit):
            return status
        from cb_core.features.quotas.keeper import read_ledger

        keeper, now = self._keeper.peek(), self.worker.store_time()
        stocks = list(keeper.stocks.values()) if keeper else []
        known = [stock.ledger for stock in stocks if stock.name == status.name]
        ledger = max([read_ledger(self._pages.get(status.name)), *known], key=lambda each: each.at)
        rate, pace = None if limit == AUTO else rate_of(limit), ledger.pace
        return replace(
            status,
            quota_used=ledger.share_used(rate, now) if ledger.at else None,
            quota_per_second=rate.calls / rate.period if rate else pace.per_second(now),
            quota_paused_for=None if rate or pace.paused_until <= now else pace.paused_until - now,
        )


FEATURE = Quotas
