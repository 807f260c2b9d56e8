"""What the commands for parked calls and components print."""

from collections.abc import Sequence

from cb_core.cli.tables import Row, Tables, moment
from cb_core.control import recovery_wording as words
from cb_core.control import wording
from cb_core.control.components import ComponentStatus
from cb_core.parking.parked import Backlog, ParkedCall


class RecoveryTables(Tables):
    def backlog(self, backlog: Sequence[Backlog]) -> str:
        rows = [
            (b.name, str(b.waiting), str(b.flagged), str(b.dead), wording.length(b.age))
            for b in backlog
        ]
        return (
            self._table("NAME,WAITING,FLAGGED,DEAD,OLDEST", rows) if rows else "No call is parked."
        )

    def calls(self, calls: Sequence[ParkedCall]) -> str:
        rows = [
            (
                *(call.id, call.name, call.function, call.state, moment(call.parked_at)),
                str(call.attempts),
                call.problem or (call.errors[-1][1] if call.errors else "-"),
            )
            for call in calls
        ]
        head = "ID,NAME,FUNCTION,STATE,PARKED,FAILED REPLAYS,LAST ERROR"
        return self._table(head, rows) if rows else ""

    def call(self, call: ParkedCall, *, with_arguments: bool) -> str:
        facts = [
            ("breaker", call.name),
            ("function", call.function),
            *(("argument", text) for text in call._arguments() if with_arguments),
            ("state", f"{call.state}. {call.problem}" if call.problem else call.state),
            ("failed replays", str(call.attempts)),
            *((moment(at), text) for at, text in call.errors),
        ]
        return f"{call.id}\n{self._table('', facts)}"

    def components(self, statuses: Sequence[ComponentStatus]) -> str:
        rows: list[Row] = [
            (
                *(status.name, status.parent or "-", status.state, words.component(status)),
                str(sum(worker.restarts for worker in status.workers)),
                words.last_error(status) or "-",
            )
            for status in statuses
        ]
        head = "NAME,PARENT,STATE,WORKERS,RESTARTS,LAST ERROR"
        return self._table(head, rows) if rows else "No components."
