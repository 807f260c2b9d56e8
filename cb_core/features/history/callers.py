"""Who calls a breaker, as the history keeps it. Times are on the store's clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from cb_core.fleet import codec
from cb_core.fleet.codec import Fields, Form, Number
from cb_core.util.text import one_line
from cb_core.worker.callers import OTHERS

MOST_CALLERS = 200  # Of each breaker, in a day. The rest are pooled.
_DAY = 86400


class Caller(NamedTuple):
    service: str
    kind: str
    name: str


class Seen(NamedTuple):
    """When calls last gave one answer to one question."""

    at: float
    since: float  # When the code and settings that gave it came into force.


_Answers = dict[tuple[str, str], Seen]
_ANSWERS = Form(
    list[tuple[str, str, Number, Number]],
    lambda rows, _: {(question, one_line(answer)): Seen(*at) for question, answer, *at in rows},
    lambda answers, _: [(*key, *(round(t, 3) for t in seen)) for key, seen in answers.items()],
)


@dataclass(slots=True)
class Calling:
    """One caller's calls to one breaker, as in `Usage`, over many runs."""

    runs: int = 0
    calls: int = 0
    seconds: float = 0.0
    run_seconds: float = 0.0
    answers: Annotated[_Answers, _ANSWERS] = field(default_factory=dict)

    def add(self, other: "Calling") -> None:
        self.runs += other.runs
        self.calls += other.calls
        self.seconds += other.seconds
        self.run_seconds += other.run_seconds
        for key, seen in other.answers.items():
            self.answers[key] = Seen(*map(max, seen, self.answers.get(key, seen)))

    def current(self, question: str) -> set[str]:
        """Return its answers, less those from before a restart after which it was answered again.

        So a mended call shows at once. An old process may outlive a new one's start, so an answer
        also lapses after a day of other answers.
        """
        given = {key[1]: seen for key, seen in self.answers.items() if key[0] == question}
        lapsed = max((max(seen.since, seen.at - _DAY) for seen in given.values()), default=0)
        return {answer for answer, seen in given.items() if seen.at >= lapsed}


Callers = dict[Caller, Calling]


def add_callers(callers: Callers, more: Iterable[tuple[Caller, Calling]]) -> None:
    for caller, calling in more:
        has_room = caller in callers or len(callers) < MOST_CALLERS
        key = caller if has_room else caller._replace(name=OTHERS)
        callers.setdefault(key, Calling()).add(calling)


def _read(rows: list[Fields], _: float) -> Callers:
    return {codec.read(Caller, row): codec.read(Calling, row) for row in rows}


def _write(callers: Callers, _: float) -> list[Fields]:
    return [codec.write(caller) | codec.write(calling) for caller, calling in callers.items()]


CALLERS = Form(list[dict[str, Any]], _read, _write)
