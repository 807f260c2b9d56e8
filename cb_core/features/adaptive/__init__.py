"""Adaptive control: find how much a dependency can take, and refuse the rest."""

from contextlib import suppress
from typing import TYPE_CHECKING, cast

from cb_core.fleet.records import journal_entry
from cb_core.fleet.reports import WorkerReport
from cb_core.fleet.sync import Stage
from cb_core.stores.base import RecordRefusedError
from cb_core.util.process import PerProcess
from cb_core.worker.wiring import Feature, Worker

if TYPE_CHECKING:  # They are loaded with the first adaptive breaker.
    from cb_core.features.adaptive.keeper import LimitKeeper
    from cb_core.features.adaptive.limit import Limit
    from cb_core.features.adaptive.limiter import Limiter

LIMITED, UNLIMITED = "limited", "unlimited"  # The history's entries for a limit's start and end.


class Adaptive(Feature):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        worker.context.new_limiter = self._new_limiter
        self._keeper = PerProcess(self._new_keeper)
        # Of the breakers that decide alone: those limited as the history last heard, and its news.
        self._limited: PerProcess[set[str]] = PerProcess(set)
        self._news: PerProcess[dict[str, Limit]] = PerProcess(dict)

    def _new_limiter(self) -> "Limiter":
        from cb_core.features.adaptive.limiter import Limiter

        return Limiter(self.worker.view.clock, self.worker.sync)

    def _new_keeper(self) -> "LimitKeeper":
        from cb_core.features.adaptive.keeper import LimitKeeper

        return LimitKeeper(self.worker.writer)

    def on_report(self, report: WorkerReport) -> None:
        state = self.worker.states.get(report.name)
        limiter = cast("Limiter | None", state and state.limiter)
        if limiter and report.tally is None:
            self._news.get()[report.name] = limiter.limit
            return
        self._limited.get().discard(report.name)
        if limiter:
            self._keeper.get().note(report.name, limiter)

    def run(self, stage: Stage) -> None:
        keeper, limited, news = self._keeper.peek(), self._limited.get(), self._news.get()
        for name, limit in keeper.run() if keeper and stage < Stage.LEAVING else ():
            self._add_to_history(name, limit, fleet=True)
        for name, limit in list(news.items()):
            if bool(limit.cause) != (name in limited):
                self._add_to_history(name, limit)
                limited ^= {name}
            del news[name]

    def _add_to_history(self, name: str, limit: "Limit", **details: bool) -> None:
        worker = self.worker
        entry = journal_entry(
            name,
            worker.store_time(),
            action=LIMITED if limit.cause else UNLIMITED,
            reason=limit.reason,
            worker=worker.identity.worker,
            details={**details, "shadow": worker.writer.is_shadow(name)},
        )
        with suppress(RecordRefusedError):  # The publisher has warned of its name.
            worker.store.publish([], [entry])


FEATURE = Adaptive
