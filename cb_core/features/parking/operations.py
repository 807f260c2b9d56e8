"""See, replay, requeue and discard parked calls."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from math import inf
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.parking import Parking
from cb_core.features.parking.holds import Claim, claim
from cb_core.features.parking.queue import PAGE, ParkQueue
from cb_core.features.parking.records import (
    DEAD,
    FLAGGED,
    REPLAYABLE,
    STATES,
    WAITING,
    Backlog,
    Notes,
    ParkedCall,
    Replayed,
    revised,
)
from cb_core.operator import wording
from cb_core.operator.context import Duration, Names, Operator, matching, read_patterns
from cb_core.operator.journal import Audit
from cb_core.stores.base import Report
from cb_core.stores.parking import ParkStore, QueueStats, Row
from cb_core.util import grouped, values
from cb_core.util.logs import log
from cb_core.util.text import quoted

if TYPE_CHECKING:
    from cb_core.features.parking.replayer import ReplaySession


Ids = str | Iterable[str] | None

RATE = 100.0
_AUDITED_IDS = 10


def parked_calls(count: int) -> str:
    return f"{count:,} parked call{'' if count == 1 else 's'}"


def _describe(details: Mapping[str, Any]) -> list[str]:
    count, ids = details.get("calls"), details.get("ids")
    if not isinstance(count, int):
        return []
    return [parked_calls(count), *map(str, ids if isinstance(ids, list) else ())]


wording.ACTIONS |= {"replay": "Replayed", "requeue": "Requeued", "discard": "Discarded"}
wording.DETAILS.append(_describe)


def backlog(operator: Operator, name: Names | None = None) -> list[Backlog]:
    """Sum up the parked calls of each breaker that has any."""
    now, stats = operator.worker.store_time(), sorted(_stats(operator, name))
    return [Backlog.of(own, now) for own in grouped(stats, lambda stat: stat.name).values()]


def parked(
    operator: Operator,
    name: Names | None = None,
    *,
    ids: Ids = None,
    state: str | None = None,
    limit: int | None = None,
) -> list[ParkedCall]:
    """Return parked calls, dead ones too, in the order of delivery."""
    most = None if limit is None else values.read("limit", limit, values.count)
    rows = _chosen(operator, name, ids, _states(state), is_strict=False)
    return list(map(ParkedCall.read, islice(rows, most)))


def replay(
    operator: Operator,
    name: Names | None = None,
    *,
    ids: Ids = None,
    rate: float | str | None = RATE,
    limit: int | None = None,
    duration: Duration = None,
    actor: str = "",
    reason: str = "",
) -> Replayed:
    """Try each call that is waiting now once, at up to `rate` calls a second."""
    from cb_core.features.parking.replayer import ReplaySession  # Most processes never replay.

    session = ReplaySession()
    with closing(session.runner):
        return replay_pass(operator, session, name, ids, rate, limit, duration, actor, reason)


def requeue(
    operator: Operator,
    name: Names | None = None,
    *,
    ids: Ids = None,
    actor: str = "",
    reason: str = "",
) -> int:
    """Give dead and flagged calls a fresh start, and return how many."""
    queue = Parking.of(operator.worker).queue

    def requeue(claims: Sequence[Claim], store: ParkStore) -> int:
        return store.replace([_fresh(each, queue) for each in claims])

    return _act(operator, Audit.read("requeue", actor, reason), requeue, name, ids, (DEAD, FLAGGED))


def discard(
    operator: Operator,
    name: Names | None = None,
    *,
    ids: Ids = None,
    state: str | None = None,
    actor: str = "",
    reason: str = "",
) -> int:
    """Delete calls for good, and return how many. Give their `ids`, or a `state`.

    A call that a replayer is running cannot be stopped, so it is left and not counted.
    """
    if ids is None and state is None:
        raise ConfigError("Say which calls to discard: their ids, or a state such as dead.")

    def discard(claims: Sequence[Claim], store: ParkStore) -> int:
        return store.delete([each.row.id for each in claims])

    return _act(operator, Audit.read("discard", actor, reason), discard, name, ids, _states(state))


def backlog_if_any(operator: Operator) -> list[Backlog]:
    """Like `backlog`, but it never raises, and a program that parks nothing makes no query."""
    with suppress(StoreError):
        return backlog(operator) if operator.catalog.functions else []
    return []


def _stats(
    operator: Operator, name: Names | None, states: Sequence[str] = STATES
) -> list[QueueStats]:
    patterns, worker = read_patterns("*" if name is None else name), operator.worker
    worker.sync.wait()  # For the store's time.
    stats = Parking.of(worker).queue.stats()
    return [stat for stat in stats if stat.state in states and matching(patterns, [stat.name])]


def parking_breakers(operator: Operator, name: Names | None) -> list[str]:
    names = {function.breaker_name for function in operator.catalog.functions.values()}
    return matching(read_patterns("*" if name is None else name), names)


def _chosen(
    operator: Operator,
    name: Names | None,
    ids: Ids,
    states: Sequence[str],
    *,
    is_strict: bool = True,
) -> Iterator[Row]:
    """With `is_strict`, an id that does not fit is an error."""
    queue = Parking.of(operator.worker).queue
    if ids is None:
        return queue.walk(_stats(operator, name, states))
    patterns, rows = read_patterns("*" if name is None else name), []
    for id in _read_ids(ids):
        row = queue.ask(methodcaller("get", id))
        if row is None or not matching(patterns, [row.name]):
            problem = "is not parked" + ("" if row is None else " under that name")
        elif row.state not in states:
            problem = f"is {row.state}, not {' or '.join(states)}"
        else:
            rows.append(row)
            continue
        if is_strict:
            _unsuitable(operator, id, problem)
    return iter(sorted(rows, key=lambda row: row.place))


def _unsuitable(operator: Operator, id: str, problem: str) -> None:
    """On a page, the action goes on with the other calls that were ticked."""
    if not operator.is_on_a_page:
        raise ConfigError(f"The call {id} {problem}.")
    operator.skipped.append(f"{id[:8]} {problem}")  # As much of the id as the list shows.


def _act(
    operator: Operator,
    audit: Audit,
    change: Callable[[Sequence[Claim], ParkStore], int],
    name: Names | None,
    ids: Ids,
    states: Sequence[str],
) -> int:
    """Apply a change to the chosen calls.

    They are claimed first, as a replayer would, so that the count is true. Then the change is
    audited, so that none goes unrecorded, and only then made.
    """
    queue, rows = Parking.of(operator.worker).queue, _chosen(operator, name, ids, states)
    now = queue.ask(lambda store: store.now())
    if ids is not None:
        rows = iter([row for row in rows if _is_free(operator, row, now)])
    claims: list[Claim] = []
    try:
        while page := list(islice(rows, PAGE)):
            claims += claim(queue, page, states, now)
        details: dict[str, dict[str, Any]] = {}
        for key, own in grouped(claims, lambda each: each.row.name).items():
            details[key] = {"calls": len(own)}
            if ids is not None:
                details[key]["ids"] = [each.row.id for each in own[:_AUDITED_IDS]]
        _record(operator, audit, details, is_kept=True)
    except BaseException:
        with suppress(StoreError):
            for some in _pages(claims):
                queue.write(*(each.given_back() for each in some))
        raise
    return sum(queue.ask(partial(change, some)) for some in _pages(claims))


def _is_free(operator: Operator, row: Row, now: float) -> bool:
    if is_held := Notes.read(row.notes).is_held(now):
        _unsuitable(operator, row.id, "is being delivered")
    return not is_held


def _record(operator: Operator, audit: Audit, details: Mapping[str, Any], *, is_kept: bool) -> None:
    """Add an entry to each breaker's history. Unless `is_kept`, it is pruned in time."""
    worker, (action, actor, _) = operator.worker, audit

    def write() -> None:
        now = worker.store_time()
        entries = [audit.entry(worker, name, now, details=own) for name, own in details.items()]
        worker.store.publish([], [entry._replace(audit=is_kept) for entry in entries])

    if details:
        worker.sync.run(write, briefly=action == "replay")
    for name, own in details.items():
        log.info("Breaker %r: %s of %d parked call(s) by %s", name, action, own["calls"], actor)
        audit.emit(worker, name, own)


def replay_pass(
    operator: Operator,
    session: "ReplaySession",
    name: Names | None,
    ids: Ids,
    rate: object,
    limit: object,
    duration: Duration,
    actor: str,
    reason: str,
) -> Replayed:
    """Make one pass over the waiting calls."""
    from cb_core.features.parking.replayer import Replayer

    worker, audit = operator.worker, Audit.read("replay", actor, reason)
    is_manual = bool(actor) and not session.keep_watching
    per_second = values.read("rate", rate, _rate)
    most = inf if limit is None else values.read("limit", limit, values.count)
    until = worker.now() + (values.read("duration", duration, values.duration_or_off) or inf)
    if Parking.of(worker).queue.ask(lambda store: store.is_in_transaction()):
        raise ConfigError(
            "Replay cannot run inside a transaction on the parked calls' database: a rollback "
            "would bring back calls that were delivered. Call it outside atomic()."
        )
    stats = _stats(operator, name, REPLAYABLE)
    replayer = Replayer(
        worker=worker,
        functions=operator.catalog.functions,
        session=session,
        last_success=partial(_last_success, operator),
        has_callers=partial(_has_callers, operator),
        rate=per_second,
        back=max((stat.last_place for stat in stats), default=""),
        until=until,
        limit=most,
        is_by_id=ids is not None,
        is_in_request=operator.is_on_a_page,
    )
    rows: dict[str, Iterable[Row]]
    if ids is None:
        walk = partial(Parking.of(worker).queue.walk, is_wanted=replayer.is_wanted)
        rows = {key: walk(own) for key, own in grouped(stats, lambda stat: stat.name).items()}
    else:
        rows = dict(grouped(_chosen(operator, name, ids, REPLAYABLE), lambda row: row.name))
    if ids is not None or is_manual:  # A person may have fixed the cause.
        for key in rows:
            Parking.of(worker).queue.backoffs[key].forget_failures()

    try:
        with Parking.of(worker).replayers.running(
            parking_breakers(operator, name) if ids is None else []
        ):
            if stats:
                replayer.run(rows)
    finally:
        details = {key: {"calls": count} for key, count in replayer.tried.items() if count}
        try:
            _record(operator, audit, details, is_kept=is_manual)
        except StoreError as error:
            log.warning("Cannot add a replay to the history. %s", error)
    result = replayer.result
    if replayer.tried or result.dead:
        stats = _stats(operator, name, REPLAYABLE)
    result.left = sum(stat.size for stat in stats)
    return result


def _has_callers(operator: Operator, name: str) -> bool:
    with suppress(StoreError):
        status = operator.status(name)
        return bool(status and status.rejections)
    return False


def _last_success(operator: Operator, name: str) -> float:
    worker = operator.worker
    stored: Sequence[Report] = ()
    with suppress(StoreError):
        if not worker.sync.is_cut_off:
            stored = operator.fetch_reports([name])[0]
    reports = operator.parse_reports(stored, [name])[name]
    return max((report.last_success for report in reports), default=-inf) + worker.view.offset


def _pages(claims: Sequence[Claim]) -> Iterator[Sequence[Claim]]:
    return (claims[first : first + PAGE] for first in range(0, len(claims), PAGE))


def _fresh(claimed: Claim, queue: ParkQueue) -> Row:
    """It goes to the back of the queue, but has its old turn among the calls with its key."""
    row = claimed.row._replace(order_key=claimed.order_key)
    notes = Notes(claimed.notes.errors, requeued_at=queue.now())
    return revised(row, notes, WAITING, queue.place_at_back(row.id))


def _states(given: object) -> Sequence[str]:
    state = values.read("state", given or "all", partial(values.choice, among=[*STATES, "all"]))
    return STATES if state == "all" else [state]


def _rate(given: object) -> float | None:
    if values.is_off(given):
        return None
    amount = re.sub(r"\s*/\s*s$", "", given) if isinstance(given, str) else given
    rate = values.number(amount, "calls a second, such as 20 or 0.5, or off")
    if rate < 0.001:
        raise ValueError("it must be at least 0.001; off lifts the limit")
    return rate


def _read_ids(given: str | Iterable[str]) -> list[str]:
    texts = given.replace(",", " ").split() if isinstance(given, str) else given
    ids = [str(text).strip().lower().replace("-", "") for text in texts]
    for id in ids:
        if not re.fullmatch("[0-9a-f]{32}", id):
            raise ConfigError(f"Invalid id {quoted(id)}: expected 32 hexadecimal digits.")
    return list(dict.fromkeys(ids))
