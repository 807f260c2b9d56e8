"""Read who calls each breaker, and say what would make each caller safer."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from cb_core.calls.options import Client
from cb_core.features.history.callers import Caller, Callers, Calling, add_callers
from cb_core.features.history.layout import CALLER_DAYS, DAY, Delta, read_page
from cb_core.features.history.operations import catch_up
from cb_core.fleet.codec import utc
from cb_core.operator.context import Duration, Names, Operator, read_patterns
from cb_core.util import values
from cb_core.util.text import one_line
from cb_core.worker.callers import (
    CLIENT,
    FAILED,
    HAS_FALLBACK,
    HAS_TIMEOUT,
    INSIDE,
    IS_SPARED,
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
_LEAST_TIMEOUT = 10  # That is advised, in seconds.
_ROOM = 3  # It is also at least this many times the slowest success.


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
    last_call: datetime
    last_problem: datetime | None  # When the missing timeout or the outcome to mend was last seen.


class _Breaker(NamedTuple):
    name: str
    has_tuned_timeout: bool  # An operator's, which binds its HTTP requests.
    safe_timeout: int  # Seconds that leave room for every call that has succeeded.


def exposure(operator: Operator, name: Names = "*", *, period: Duration = "7d") -> list[Exposure]:
    """Return who called these breakers in the period, and how each is protected, worst first."""
    seconds = values.read("period", period, _period)
    patterns, worker, rows = read_patterns(name), operator.worker, []
    catch_up(operator)
    since = worker.store_time() - seconds
    for key, callers in stored_callers(operator, patterns, since).items():
        with worker.locked():
            is_tuned = bool(worker.table.settings(key).tuning.get("timeout"))
        slowest = max((calling.slowest for calling in callers.values()), default=0)
        breaker = _Breaker(key, is_tuned, max(_LEAST_TIMEOUT, round(_ROOM * slowest)))
        rows += [
            _row(breaker, caller, calling, since)
            for caller, calling in callers.items()
            if calling.last_call >= since
        ]
    return sorted(rows, key=_worst_first)


def stored_callers(operator: Operator, patterns: list[str], since: float) -> dict[str, Callers]:
    """Return each breaker's callers in the whole days from that time on the store's clock."""
    first, today = map(CALLER_DAYS.number, (since, operator.worker.store_time()))
    partitions = [CALLER_DAYS.partition(day) for day in range(first, today + 1)]
    found: defaultdict[str, Callers] = defaultdict(dict)
    for page in sorted(operator.pages(partitions, patterns), reverse=True):  # The newest get room.
        add_callers(found[one_line(page.name)], read_page(page, Delta.read).callers.items())
    return found


def _period(given: object) -> float:
    seconds = values.duration(given)
    if seconds > CALLER_DAYS.steps_kept * DAY:
        raise ValueError(f"callers are kept for {CALLER_DAYS.steps_kept} days")
    return seconds


def _worst_first(row: Exposure) -> tuple[object, ...]:
    """A call that can hang holds a worker, and so harms other pages too."""
    names = row.caller, row.name, row.service
    seen = [harm(each) for each in (row.when_failed, row.when_refused) if each]
    likely_harm = max(seen, default=0 if row.has_fallback else _UNSEEN_HARM)
    return row.has_timeout is not False, -likely_harm, row.kind != VIEW, -row.calls, names


def _row(breaker: _Breaker, caller: Caller, calling: Calling, since: float) -> Exposure:
    """The worst answer stands. A later, better one may only be from another path in the caller."""
    questions = CLIENT, HAS_TIMEOUT, HAS_FALLBACK, FAILED, REFUSED
    clients, timeouts, fallbacks, failed, refused = (
        calling.answers_to(q, since) for q in questions
    )
    client = min(clients, default=Client.FUNCTION.value)
    # A function may skip its client, as after a cache hit, so INSIDE explains UNSEEN.
    timeout = next((answer for answer in (NO, INSIDE, UNSEEN, YES) if answer in timeouts), None)
    if timeout == INSIDE or (breaker.has_tuned_timeout and clients.keys() == {Client.HTTP.value}):
        timeout = YES
    has_fallback = bool(fallbacks) and NO not in fallbacks
    outcomes = (*failed.items(), *refused.items())
    harmed_at = [at for outcome, at in outcomes if harm(outcome) > _UNSEEN_HARM]
    advice, last_problem = "", None
    if timeout and timeout != YES:
        advice = _for_a_hang(breaker, client, is_unseen=timeout == UNSEEN)
        last_problem = utc(timeouts[timeout])
    elif harmed_at:
        advice = _for_an_error(client, caller.kind, has_fallback=has_fallback)
        last_problem = utc(max(harmed_at))
    elif not failed and fallbacks.keys() != {YES}:
        advice = _for_the_untried(breaker, is_spared=bool(calling.answers_to(IS_SPARED, since)))
    return Exposure(
        *(caller.name, caller.kind, caller.service, breaker.name, calling.runs, calling.calls),
        time_share=min(1.0, calling.seconds / calling.run_seconds) if calling.run_seconds else 0.0,
        has_timeout=None if timeout is None else timeout == YES,
        has_fallback=has_fallback,
        when_failed=worst(failed),
        when_refused=worst(refused),
        advice=advice,
        last_call=utc(calling.last_call),
        last_problem=last_problem,
    )


def _for_a_hang(breaker: _Breaker, client: str, *, is_unseen: bool) -> str:
    name, _, seconds = breaker
    if is_unseen:
        return f'Give protect timeout="{seconds}s", or its client a timeout and a breaker.'
    if client == Client.DRIVER.value:
        return (
            f"Give the client a timeout of {seconds}: socket_timeout in Redis, timeout in smtplib, "
            "or EMAIL_TIMEOUT in Django."
        )
    if client == Client.HTTP.value and "*" not in name:
        command = f"breakers tune {shlex.quote(name)} timeout={seconds}s"
        return f"Give the request timeout={seconds}, or run: {command}"
    return f"Give the client that makes the call timeout={seconds}."


def _for_the_untried(breaker: _Breaker, *, is_spared: bool) -> str:
    if is_spared:
        return "Operators need it, so rehearsals spare it. A real outage still reaches it."
    command = f"breakers inject {shlex.quote(breaker.name)} --error TimeoutError --duration 1m"
    return f"No fallback answers its failures. To see what one does, rehearse in staging: {command}"


def _for_an_error(client: str, kind: str, *, has_fallback: bool) -> str:
    if kind == TASK:
        return (
            "If the call is safe to repeat, have the task retry, or give protect a park fallback."
        )
    if client != Client.FUNCTION.value:
        return f"If the {kind} can do without the answer, catch the client's error."
    if has_fallback:
        return (
            f"Have fallback={{Exception: ...}} answer errors too, with a result the {kind} can use."
        )
    return f"If the {kind} can do without the answer, give protect fallback={{Exception: ...}}."
