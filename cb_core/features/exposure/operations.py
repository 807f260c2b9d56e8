"""Read who calls each breaker, and say what would make each caller safer."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from math import ceil

from cb_core.calls.options import Client
from cb_core.features.history.callers import Caller, Callers, Calling, add_callers
from cb_core.features.history.layout import CALLER_DAYS, DAY, Delta, read_page
from cb_core.features.history.operations import catch_up
from cb_core.operator.context import Duration, Names, Operator, read_patterns
from cb_core.util import values
from cb_core.util.text import one_line
from cb_core.worker.callers import (
    CLIENT,
    FAILED,
    HAS_FALLBACK,
    HAS_TIMEOUT,
    NO,
    REFUSED,
    TASK,
    UNSEEN,
    VIEW,
    YES,
    harm,
    worst,
)

_UNSEEN_HARM = harm(None)


@dataclass(frozen=True, slots=True)
class Exposure:
    """One view's, task's or command's calls to one breaker."""

    caller: str
    kind: str  # "view", "task" or "command".
    service: str
    name: str  # The breaker's.
    runs: int  # The caller's requests or executions that made such a call.
    calls: int
    time_share: float  # Of those runs' time, what they spent in these calls.
    has_timeout: bool | None  # None: there is no telling.
    has_fallback: bool
    # "fallback", "handled", a view's status such as "503", or "raised". None: it has not happened.
    when_failed: str | None
    when_refused: str | None
    advice: str  # Empty if there is nothing to mend.


def exposure(operator: Operator, name: Names = "*", *, period: Duration = "7d") -> list[Exposure]:
    """Return who called these breakers in the period, and how each is protected, worst first."""
    days = values.read("period", period, _days)
    patterns = read_patterns(name)
    catch_up(operator)
    rows = [
        _row(breaker, caller, calling)
        for breaker, callers in stored_callers(operator, patterns, days).items()
        for caller, calling in callers.items()
    ]
    return sorted(rows, key=_worst_first)


def stored_callers(operator: Operator, patterns: list[str], days: int) -> dict[str, Callers]:
    """Return each breaker's callers of today, and of so many days before."""
    today = CALLER_DAYS.number(operator.worker.store_time())
    partitions = [CALLER_DAYS.partition(day) for day in range(today - days, today + 1)]
    found: defaultdict[str, Callers] = defaultdict(dict)
    for page in sorted(operator.pages(partitions, patterns), reverse=True):  # The newest get room.
        add_callers(found[one_line(page.name)], read_page(page, Delta.read).callers.items())
    return found


def _days(given: object) -> int:
    days = ceil(values.duration(given) / DAY)
    if days > CALLER_DAYS.steps_kept:
        raise ValueError(f"callers are kept for {CALLER_DAYS.steps_kept} days")
    return days


def _worst_first(row: Exposure) -> tuple[object, ...]:
    """A call that can hang holds a worker, and so harms other pages too."""
    names = row.caller, row.name, row.service
    seen = [harm(each) for each in (row.when_failed, row.when_refused) if each]
    likely_harm = max(seen, default=0 if row.has_fallback else _UNSEEN_HARM)
    return row.has_timeout is not False, -likely_harm, row.kind != VIEW, -row.calls, names


def _row(name: str, caller: Caller, calling: Calling) -> Exposure:
    # A function may skip its client, as after a cache hit, so that alone says least.
    timeout = next((a for a in (NO, YES, UNSEEN) if a in calling.current(HAS_TIMEOUT)), None)
    has_fallback = calling.current(HAS_FALLBACK) == {YES}
    failed, refused = worst(calling.current(FAILED)), worst(calling.current(REFUSED))
    client = min(calling.current(CLIENT), default=Client.FUNCTION.value)
    if timeout in (NO, UNSEEN):
        advice = _for_a_hang(name, client, is_unseen=timeout == UNSEEN)
    elif max(harm(failed), harm(refused)) > _UNSEEN_HARM:
        advice = _for_an_error(client, caller.kind, has_fallback=has_fallback)
    elif not (failed or refused or has_fallback):
        command = f"breakers inject {shlex.quote(name)} --error 503 --duration 1m"
        advice = f"It has no fallback. To see what an outage does, rehearse one: {command}"
    else:
        advice = ""
    return Exposure(
        *(caller.name, caller.kind, caller.service, name, calling.runs, calling.calls),
        time_share=min(1.0, calling.seconds / calling.run_seconds) if calling.run_seconds else 0.0,
        has_timeout=None if timeout is None else timeout == YES,
        has_fallback=has_fallback,
        when_failed=failed,
        when_refused=refused,
        advice=advice,
    )


def _for_a_hang(name: str, client: str, *, is_unseen: bool) -> str:
    if is_unseen:
        return 'Give protect timeout="10s", or give its client a timeout and put it in OUTGOING.'
    if client == Client.DRIVER.value:
        return "Give the client a timeout: socket_timeout=2 for Redis, or timeout=10 for smtplib."
    if client == Client.HTTP.value and "*" not in name:
        return f"Give the request timeout=10, or run: breakers tune {shlex.quote(name)} timeout=10s"
    return "Give the client that makes the call timeout=10."


def _for_an_error(client: str, kind: str, *, has_fallback: bool) -> str:
    if kind == TASK:
        return (
            "Have the task retry, or make the call under protect with fallback={Exception: park()}."
        )
    if client != Client.FUNCTION.value:
        return f"If the {kind} can do without the answer, catch the client's error."
    if has_fallback:
        return (
            f"Have fallback={{Exception: ...}} answer errors too, with a result the {kind} can use."
        )
    return f"If the {kind} can do without the answer, give protect fallback={{Exception: ...}}."
