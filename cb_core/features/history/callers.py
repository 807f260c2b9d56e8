"""Who calls a breaker, as the history keeps it. Times are on the store's clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from cb_core.fleet import codec
from cb_core.fleet.codec import Fields, Form, Number
from cb_core.util.text import one_line
from cb_core.worker.callers import OTHERS

MOST_CALLERS = 200  # Of each breaker, in a day. The rest are pooled.


class Caller(NamedTuple):
    service: str
    kind: str
    name: str


_Answers = dict[tuple[str, str], float]  # When calls last gave each answer to each question.
_ANSWERS = Form(
    list[tuple[str, str, Number]],
    lambda rows, _: {(question, one_line(answer)): at for question, answer, at in rows},
    lambda answers, _: [(*key, round(at, 3)) for key, at in answers.items()],
)


@dataclass(slots=True)
class Calling:
    """One caller's calls to one breaker, as in `Usage`, over many runs."""

    runs: int = 0
    calls: int = 0
    seconds: float = 0.0
    run_seconds: float = 0.0
    slowest: float = 0.0
    last_call: float = 0.0
    answers: Annotated[_Answers, _ANSWERS] = field(default_factory=dict)

    def add(self, other: "Calling") -> None:
        self.runs += other.runs
        self.calls += other.calls
        self.seconds += other.seconds
        self.run_seconds += other.run_seconds
        self.slowest = max(self.slowest, other.slowest)
        self.last_call = max(self.last_call, other.last_call)
        for key, at in other.answers.items():
            self.answers[key] = max(at, self.answers.get(key, at))

    def answers_to(self, question: str, since: float) -> dict[str, float]:
        given = self.answers.items()
        return {answer: at for (asked, answer), at in given if asked == question and at >= since}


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
