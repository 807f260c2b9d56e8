"""The commands, the page and the checks of parked calls."""

import signal
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from functools import partial
from math import inf
from typing import Any

from cb_core.errors import ConfigError, StoreError
from cb_core.features.history.layout import read_page
from cb_core.features.parking import Location, Parking, arguments, digest, operations
from cb_core.features.parking.operations import backlog_if_any, parked_calls
from cb_core.features.parking.records import DEAD, FLAGGED, STATES, Backlog, ParkedCall, Replayed
from cb_core.features.parking.replayer import ReplaySession
from cb_core.fleet.codec import utc
from cb_core.operator import wording
from cb_core.operator.context import Operator
from cb_core.operator.exports import as_json
from cb_core.operator.invocation import AddCommand, Finding, Invocation, Row, Write
from cb_core.operator.request import DashboardRequest, Redirect, Reply, Tab, render
from cb_core.stores.base import PARKING
from cb_core.util import grouped, values
from cb_core.util.text import clean_name

EVERY_SECONDS = 5.0  # Between the lines that show how far a long replay has come.
POLL_SECONDS = 1.0
PASS_SECONDS = 10.0  # Then a watcher looks again at the breakers that refused it.

MOST_CALLS = 100  # On the page.
MOST_DISCARDED = 500  # At once, since the confirmation lists each.
_MOST_SKIPPED = 10  # That a message names.
REPLAY_SECONDS = 3.0  # A replay from the page runs in the request.
ACTIONS = {
    "replay": "Replay: deliver now",
    "requeue": "Requeue: give a fresh start",
    "discard": "Discard: delete for good",
}


def summary(each: Backlog) -> str:
    counts = wording.counted({"waiting": each.waiting, "flagged": each.flagged, "dead": each.dead})
    age = (
        ""
        if each.age is None
        else f"; the oldest was parked {wording.span(each.age, whole=True)} ago"
    )
    return ", ".join(counts) + age


def _replayed(result: Replayed) -> str:
    counts = {"failed": result.failed, "now dead": result.dead, "flagged": result.flagged}
    parts = wording.counted(counts)
    refusals = [
        f" Breaker {name!r} lets none through: {why}." for name, why in result.refused.items()
    ]
    summary_text = ", ".join([f"Delivered {parked_calls(result.delivered)}", *parts])
    return f"{summary_text}; {result.left:,} left.{''.join(refusals)}"


def _still_flagged(call: ParkedCall) -> str:
    """Say why a replay passed over a call."""
    return f"The call {call.id[:8]} is flagged. {call.problem}"


def _moved(action: str, count: int) -> str:
    return f"{wording.ACTIONS[action]} {parked_calls(count)}."


def add_commands(add: AddCommand) -> None:
    def about_calls(name: str, text: str, run: Callable[[Invocation], None]) -> ArgumentParser:
        sub = add(name, text, run, "*", changes=name != "parked")
        sub.add_argument(
            "--id", action="append", dest="ids", help="only this call; may be repeated"
        )
        return sub

    states = "waiting, flagged, dead or all"
    sub = about_calls("parked", "Show the backlog, and parked calls in their order.", _parked)
    sub.add_argument("--state", help=states)
    sub.add_argument("--limit", default="50", help="how many calls (default 50)")
    sub.add_argument("--arguments", action="store_true", help="show their arguments too")
    sub.add_argument("--backlog", action="store_true", help="only the totals")
    sub = about_calls("replay", "Deliver parked calls.", _replay)
    sub.add_argument("--watch", action="store_true", help="keep doing so, until Ctrl-C or SIGTERM")
    sub.add_argument("--rate", default="100", help="calls a second, or off (default 100)")
    sub.add_argument("--limit", help="stop after this many calls")
    sub.add_argument("--duration", help="stop after this long, such as 50s")
    about_calls("requeue", "Give dead and flagged calls a fresh start.", _move)
    sub = about_calls("discard", "Delete parked calls for good.", _move)
    sub.add_argument("--state", help=states)


def _chosen(cli: Invocation) -> dict[str, Any]:
    """Return the `name` and `ids` that select parked calls."""
    names, ids = cli.args.names, cli.args.ids
    if names:
        stored = [each.name for each in operations.backlog(cli.operator)]
        cli.require_matches([*operations.parking_breakers(cli.operator, None), *stored])
    return {"name": names or None, "ids": ids and ",".join(ids)}


def _parked(cli: Invocation) -> None:
    args, chosen = cli.args, _chosen(cli)
    backlog = operations.backlog(cli.operator, chosen["name"])
    if args.backlog:
        cli.show(backlog, partial(_backlog_table, cli))
        return
    calls = operations.parked(cli.operator, **chosen, state=args.state, limit=args.limit)
    if args.json:
        cli.out(as_json([_as_dict(call, args.arguments) for call in calls]))
    elif args.ids or args.arguments:
        cli.out("\n\n".join(_call_text(cli, call) for call in calls) or "No such call is parked.")
    else:
        head = "ID,NAME,FUNCTION,STATE,PARKED,FAILED REPLAYS,LAST ERROR"
        tables = [_backlog_table(cli, backlog), cli.table(head, map(_call_row, calls))]
        cli.out("\n\n".join(filter(None, tables)))
    if len(calls) == values.read("limit", args.limit, values.count):
        cli.err(f"These are the first {len(calls)}. --limit shows more.")


def _backlog_table(cli: Invocation, backlog: Sequence[Backlog]) -> str:
    rows = [
        (b.name, str(b.waiting), str(b.flagged), str(b.dead), wording.span(b.age)) for b in backlog
    ]
    return cli.table("NAME,WAITING,FLAGGED,DEAD,OLDEST", rows, empty="No call is parked.")


def _call_row(call: ParkedCall) -> Row:
    at = wording.timestamp(call.parked_at)
    error = call.problem or (call.errors[-1][1] if call.errors else "-")
    return call.id, call.name, call.function, call.state, at, str(call.attempts), error


def _call_text(cli: Invocation, call: ParkedCall) -> str:
    facts = [
        ("breaker", call.name),
        ("function", call.function),
        *(("argument", text) for text in call._arguments() if cli.args.arguments),
        ("state", f"{call.state}. {call.problem}" if call.problem else call.state),
        ("failed replays", str(call.attempts)),
        *((wording.timestamp(at), text) for at, text in call.errors),
    ]
    return f"{call.id}\n{cli.table('', facts)}"


def _as_dict(call: ParkedCall, with_arguments: bool) -> dict[str, Any]:
    shown = {field.name: getattr(call, field.name) for field in fields(call) if field.repr}
    if with_arguments:
        shown.update(args=arguments.encode(list(call.args)), kwargs=arguments.encode(call.kwargs))
    return shown


class SessionWithProgress(ReplaySession):
    """A replayer sets `next_start` as it begins each call, so that is where they are counted."""

    def __init__(self, total: int, now: Callable[[], float], write: Write) -> None:
        self._total, self._now, self._write = total, now, write
        self._tried = 0
        self._began = self._shown = now()
        super().__init__()

    @property
    def next_start(self) -> float:
        return self._next_start

    @next_start.setter
    def next_start(self, moment: float) -> None:
        self._next_start = moment
        if moment > -inf:
            self._show()
            self._tried += 1

    def _show(self) -> None:
        now, tried = self._now(), self._tried
        if tried and now - self._shown >= EVERY_SECONDS:
            self._shown, total = now, max(self._total, tried + 1)  # A call may be tried again.
            left = wording.span((now - self._began) / tried * (total - tried), whole=True)
            self._write(f"Tried {tried:,} of {parked_calls(total)}; about {left} to go.")


def _replay(cli: Invocation) -> None:
    given = {key: getattr(cli.args, key) for key in ("rate", "limit", "duration")}
    given |= _chosen(cli) | cli.signed
    if not Parking.of(cli.operator.worker).queue.store.durable:
        cli.warn("calls that other processes parked in memory cannot be seen from here.")
    if cli.args.watch:
        _watch(cli, given)
        return
    session = SessionWithProgress(_to_replay(cli, given), cli.operator.worker.now, cli.err)
    with closing(session.runner):
        cli.show(operations.replay_pass(cli.operator, session, **given), _replayed)
    if flagged := operations.parked(
        cli.operator, given["name"], ids=given["ids"], state=FLAGGED, limit=1
    ):
        cli.warn(_still_flagged(flagged[0]))


def _to_replay(cli: Invocation, given: dict[str, Any]) -> int:
    if given["ids"]:
        total = len(given["ids"].replace(",", " ").split())
    else:
        total = sum(each.waiting for each in operations.backlog(cli.operator, given["name"]))
    return min(total, values.read("limit", given["limit"] or total or 1, values.count))


def _watch(cli: Invocation, given: dict[str, Any]) -> None:
    if given["ids"] or given["limit"]:
        raise ConfigError("--watch takes no --id and no --limit.")
    seconds = values.read("duration", given["duration"], values.duration_or_off)
    until, last_line, write = time.monotonic() + (seconds or inf), "", cli.err
    given["duration"] = PASS_SECONDS

    def end(*_: object) -> None:
        nonlocal until
        until = -inf  # The running call is finished first.

    def goes_on() -> bool:
        return time.monotonic() < until

    session = ReplaySession(goes_on)
    with ExitStack() as stack, closing(session.runner), suppress(KeyboardInterrupt):
        with suppress(ValueError):  # Only the main thread may handle signals.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, end))
        while goes_on():
            began, is_busy = time.monotonic(), False
            try:
                result = operations.replay_pass(cli.operator, session, **given)
                is_busy = bool(result.delivered or result.failed)
                line = as_json(result, indent=None) if cli.args.json else _replayed(result)
                is_news, write = bool(result.flagged or result.refused) or write is cli.err, cli.out
            except StoreError as error:
                line, write, is_news = f"{error} Trying again.", cli.err, True
            if is_busy or (is_news and line != last_line):
                write(last_line := line)
                sys.stdout.flush()
            # A long backlog of calls that cannot be made must not keep the store busy.
            took = time.monotonic() - began
            poll = min(POLL_SECONDS, shortest_pause(cli.operator, since=took))
            rest = 0 if is_busy else min(max(poll, 5 * took), 30)
            wake = time.monotonic() + rest
            while goes_on() and time.monotonic() < wake:
                time.sleep(0.1)


def shortest_pause(operator: Operator, since: float) -> float:
    """Return the time left of the shortest replay pause of the last `since` seconds."""
    backoffs = list(Parking.of(operator.worker).queue.backoffs.values())
    left = [each.paused_until - operator.worker.now() for each in backoffs]
    return min((max(seconds, 0) for seconds in left if seconds > -since), default=inf)


def _move(cli: Invocation) -> None:
    action, given = cli.args.command, _chosen(cli)
    if not (cli.args.names or cli.args.ids):
        raise ConfigError("Name a breaker, give '*' for all of them, or give --id.")
    if action == "discard":
        given["state"] = cli.args.state
    count = getattr(operations, action)(cli.operator, **given, **cli.signed)
    cli.confirm(_moved(action, count), action=action, calls=count)


def _park_store(operator: Operator) -> Iterator[Finding]:
    if not operator.catalog.functions:
        return
    worker = operator.worker
    queue, store = Parking.of(worker).queue, Parking.of(worker).queue.origin
    if refusal := queue.ask(lambda _: store.parking_refusal()):
        yield Finding("backlog", "", f"No call can be parked in {store}: {refusal}.")
    for risk in queue.ask(lambda _: store.parking_risks()):
        yield Finding("backlog", "", risk)
    if left := _left_in_the_breakers_store(operator):
        yield Finding(
            "backlog",
            "",
            f"{parked_calls(left)} {'was' if left == 1 else 'were'} left in "
            f"{worker.store}, where this program's replayers do not look. Replay once with "
            f"park_store set to {worker.store.url_for_messages}.",
        )


def _left_in_the_breakers_store(operator: Operator) -> int:
    """Count this program's calls from before it had a `park_store`."""
    store, queue = operator.worker.store, Parking.of(operator.worker).queue
    if store.address in (None, queue.origin.address):
        return 0
    names = operations.parking_breakers(operator, None)
    return operator.worker.sync.run(lambda: sum(map(store.parking().count, names)))


def _backlog(operator: Operator) -> Iterator[Finding]:
    try:
        backlog = operations.backlog(operator)
    except StoreError:
        if operator.catalog.functions:
            raise
        return
    unreplayed = _unreplayed(operator, backlog)
    for each in backlog:
        if stuck := each.dead + each.flagged:
            why = f"{parked_calls(stuck)} cannot be delivered: dead or flagged."
            yield Finding("backlog", each.name, f"{why} See why with `parked`.")
        if each.name in unreplayed:
            why = f"It has parked calls ({summary(each)})"
            warning = Parking.of(operator.worker).replayers.warning
            yield Finding("backlog", each.name, f"{why}, and {warning}")


def _unreplayed(operator: Operator, backlog: Sequence[Backlog]) -> list[str]:
    """Return the breakers whose calls are waiting while no replayer runs."""
    names, worker = [each.name for each in backlog if each.waiting], operator.worker
    if not names:
        return []
    return worker.sync.run(lambda: Parking.of(worker).replayers.missing(names), briefly=True)


def waiting(operator: Operator) -> tuple[list[Backlog], list[str], str]:
    """For the overview: the backlog, the breakers that no replayer serves, and what to do then."""
    backlog, unreplayed = backlog_if_any(operator), []
    with suppress(StoreError):
        unreplayed = _unreplayed(operator, backlog)
    return backlog, unreplayed, Parking.of(operator.worker).replayers.warning


def _page(request: DashboardRequest) -> Reply:
    if request.is_post and (reply := _submit(request)):
        return reply
    operator, here = request.operator, ("Parked calls", request.url("parked"))
    parking, now = Parking.of(operator.worker), utc(operator.worker.store_time())
    may_read = request.may_see_arguments()  # And errors, which often quote them.
    try:
        if request.param("call"):
            call = next(iter(operations.parked(operator, ids=request.param("call"))), None)
            shown = call._arguments() if call and may_read else None
            return render("parked_call", "A parked call", here, call=call, arguments=shown, now=now)
        name = clean_name(request.param("name")) if request.param("name") else None
        calls = operations.parked(operator, name, state=request.param("state"), limit=MOST_CALLS)
    except ConfigError as error:
        request.flash("error", str(error))
        return Redirect(here[1])
    return render(
        "parked",
        "Parked calls",
        backlog=operations.backlog(operator),
        calls=calls,
        may_read=may_read,
        now=now,
        place=parking.locations.own.store,
        elsewhere=parked_elsewhere(operator),
        most=MOST_CALLS,
        states=STATES,
        actions=ACTIONS,
        selected=set(request.form.getlist("_selected_action")),
        is_durable=parking.queue.store.durable,
        entries=request.recent(ACTIONS),
    )


def parked_elsewhere(operator: Operator) -> list[Location] | None:
    """Return where other services have lately parked calls that this one cannot read."""
    own, now = Parking.of(operator.worker).locations.own, operator.worker.store_time()
    try:
        pages = [page for page in operator.pages([PARKING]) if page.expires > now]
    except StoreError:
        return None
    found = {read_page(page, Location.read) for page in pages}
    visible = ("", own.key, digest(ascii(operator.worker.config.park_store.former_identity)))
    return sorted({each._replace(key="") for each in found if each.key not in visible})


def _submit(request: DashboardRequest) -> Reply | None:
    # A row's button names its own breaker; the bar above the calls takes the ticked ones.
    action, _, name = request.posted("row").partition(":")
    action, ids = action or request.posted("action"), request.form.getlist("_selected_action")
    if action == "discard":
        request.require("delete")
    if action == "discard" and request.posted("listed"):
        is_done = request.attempt(_discard, request)
    elif action == "discard" and (name or ids):
        try:
            return _confirmation(request, name, ids)
        except ConfigError as error:
            request.flash("error", f"{error} Nothing was changed.")
            return None
    else:
        is_done = request.attempt(_carry_out, request, action, name, ids)
    if skipped := request.operator.skipped:
        more = f"; and {len(skipped[_MOST_SKIPPED:])} more" if skipped[_MOST_SKIPPED:] else ""
        request.flash("warning", f"Left alone: {'; '.join(skipped[:_MOST_SKIPPED])}{more}.")
    return Redirect(request.url("parked") + request.here().rstrip("?")) if is_done else None


def _confirmation(request: DashboardRequest, name: str, ids: list[str]) -> Reply:
    operator = request.operator
    if name:
        calls = operations.parked(operator, clean_name(name), state=DEAD, limit=MOST_DISCARDED)
        more = sum(each.dead for each in operations.backlog(operator, clean_name(name))) - len(
            calls
        )
    else:
        calls, more = operations.parked(operator, ids=ids), 0
    return render(
        "discard",
        "Discard parked calls",
        ("Parked calls", request.url("parked")),
        calls=calls,
        more=max(0, more),
        gone=0 if name else len(set(ids)) - len(calls),
        # In one field, since Django limits their number.
        listed=" ".join(f"{call.state}:{call.id}" for call in calls),
    )


def _discard(request: DashboardRequest) -> None:
    """Delete the calls that the confirmation listed, if they are still in the state it showed."""
    listed = [item.partition(":") for item in request.posted("listed").split()]
    count = sum(
        operations.discard(
            request.operator, ids=[id for _, _, id in items], state=state, **request.signed
        )
        for state, items in grouped(listed, lambda item: item[0]).items()
    )
    request.flash("success" if count else "warning", _moved("discard", count))


def _carry_out(request: DashboardRequest, action: str, name: str, ids: list[str]) -> None:
    if action not in ACTIONS:
        raise ConfigError("Choose what to do.")
    if not (name or ids):
        raise ConfigError("Tick some calls.")
    chosen: dict[str, Any] = {"name": clean_name(name)} if name else {"ids": ids}
    given = request.signed | chosen
    if action == "replay":
        result = operations.replay(request.operator, **given, duration=REPLAY_SECONDS)
        flagged = operations.parked(request.operator, **chosen, state=FLAGGED, limit=1)
        is_clean = result.delivered and not (
            result.failed or result.dead or result.refused or flagged
        )
        text = " ".join([_replayed(result), *map(_still_flagged, flagged)])
        request.flash("success" if is_clean else "warning", text)
    else:
        count = operations.requeue(request.operator, **given)
        request.flash("success" if count else "warning", _moved(action, count))


TABS = {"parked": Tab("Parked calls", _page)}
CHECKS = [_park_store, _backlog]
