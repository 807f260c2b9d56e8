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
    from cb_core.features.adaptive.fleet import Keeper
    from cb_core.features.adaptive.limit import Limit
    from cb_core.features.adaptive.limiter import Limiter

LIMITED, UNLIMITED = "limited", "unlimited"  # The history's entries for a limit's start and end.


class Adaptive(Feature):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        worker.context.new_limiter = self._new_limiter
        self._keeper = PerProcess(self._new_keeper)
        # Of the breakers that decide alone: those limited as the history last heard.
        self._limited: PerProcess[set[str]] = PerProcess(set)

    def _new_limiter(self) -> "Limiter":
        from cb_core.features.adaptive.limiter import Limiter

        return Limiter(self.worker.view.clock, lambda: self.worker.sync.is_cut_off)

    def _new_keeper(self) -> "Keeper":
        from cb_core.features.adaptive.fleet import Keeper

        return Keeper(self.worker.writer)

    def on_report(self, report: WorkerReport) -> None:
        state, limited = self.worker.states.get(report.name), self._limited.get()
        limiter = cast("Limiter | None", state and state.limiter)
        if not limiter or report.tally is not None:
            limited.discard(report.name)
            if limiter:
                self._keeper.get().note(report.name, limiter.is_suspicious, limiter.limit.usual)
        elif (limit := limiter.limit).is_refusing != (report.name in limited):
            self._add_to_history(report.name, limit)
            limited ^= {report.name}

    def run(self, stage: Stage) -> None:
        if stage < Stage.LEAVING and (keeper := self._keeper.peek()):
            for name, limit in keeper.run():
                self._add_to_history(name, limit, fleet=True)

    def _add_to_history(self, name: str, limit: "Limit", **details: bool) -> None:
        worker = self.worker
        entry = journal_entry(
            name,
            worker.store_time(),
            action=LIMITED if limit.is_refusing else UNLIMITED,
            reason=limit.reason,
            worker=worker.identity.worker,
            details={**details, "shadow": worker.writer.is_shadow(name)},
        )
        with suppress(RecordRefusedError):  # The publisher has warned of its name.
            worker.store.publish([], [entry])


FEATURE = Adaptive
