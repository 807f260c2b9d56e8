"""Redis, databases and mail servers in `OUTGOING`: a core, and a module for each driver.

A driver's module turns each use of a server into a `Command`. A command only ever fails fast, with
the driver's own connection error. It has no timeout, retry or fallback.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from cb_core.calls.admission import CallSite, admit_plainly, apply_fault, hold_worker, pass_guards
from cb_core.calls.options import Errors
from cb_core.calls.permit import CallPermit
from cb_core.fleet.settings import Fault
from cb_core.guards.long_queries import Query
from cb_core.outgoing import Function
from cb_core.outgoing.hooks import note_fault, protection_of_server
from cb_core.outgoing.operators import is_for_an_operator
from cb_core.outgoing.patterns import Server
from cb_core.outgoing.protection import Protection
from cb_core.util.event_loops import AWAITING, BLOCKING, Waits, finish
from cb_core.util.unwatched import is_unwatched
from cb_core.worker import deadlines
from cb_core.worker.ambient import current_replay

T = TypeVar("T")


class Driver(NamedTuple):
    errors: Errors
    is_outage: Callable[[Exception], bool]
    connection_error: Callable[[str], Exception]  # For a rehearsal.
    # The program keeps its state there. So operators need it to sign in, and a replayed call's use
    # of it does not show whether that call was delivered.
    holds_state: bool = True


class Command:
    """One use of a server. A driver's subclass overrides what differs."""

    query: Query | None = None
    # It only prepares for work, as connecting does. Its success is counted only as a probe, or a
    # server that takes connections and fails all work would look half healthy.
    is_preparation = False

    def __init__(self, driver: Driver, server: Server) -> None:
        self.driver, self.server = driver, server

    def may_be_refused(self) -> bool:
        """Asked only when its breaker is not plainly healthy, so it may take a little time."""
        return True

    def has_timeout(self) -> bool | None:
        """Tell whether the driver would ever stop waiting. A database's may be on its server."""
        return None

    def raised(self, permit: CallPermit, error: BaseException) -> None:
        permit.raised(error)

    def returned(self, permit: CallPermit, result: Any) -> None:
        if self.is_preparation and not permit.admission.probe:
            if permit.claim:
                permit.claim.leave()  # It may have come from a pool, so it is no answer either.
            if permit.sighting:
                permit.sighting.note_preparation()
            permit.ignore()
        else:
            permit.success()

    def wait_for(self, steps: Any) -> CallPermit | None:
        """Run the steps of its admission, in a blocking method."""
        permit: CallPermit | None = finish(steps(BLOCKING))
        return permit


def safely(read: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
    """Read a driver's objects. One that is not as expected goes unprotected, and fails nothing."""
    try:
        return read(*args, **kwargs)
    except Exception as error:
        note_fault(error)
        return None


def run(command: Command, send: Function, args: Any, kwargs: Any) -> Any:
    """Call a driver's blocking method under its server's breaker, if a pattern gives it one."""
    protection, permit = _admit_fast(command)
    if protection and not permit:
        permit = command.wait_for(lambda waits: _admit(waits, command, protection))
    if not permit:
        return send(*args, **kwargs)
    _note_timeout(command, permit)
    token = is_unwatched.set(True)  # What the driver does within it is part of it.
    try:
        result = send(*args, **kwargs)
    except BaseException as error:
        command.raised(permit, error)
        raise
    finally:
        is_unwatched.reset(token)
    command.returned(permit, result)
    return result


async def run_async(command: Command, send: Function, args: Any, kwargs: Any) -> Any:
    protection, permit = _admit_fast(command)
    if protection and not permit:
        permit = await _admit(AWAITING, command, protection)
    if not permit:
        return await send(*args, **kwargs)
    _note_timeout(command, permit)
    is_unwatched.set(True)
    try:
        result = await send(*args, **kwargs)
    except BaseException as error:
        command.raised(permit, error)
        raise
    finally:
        is_unwatched.set(False)  # Not a token's reset: it may be closed in another context.
    command.returned(permit, result)
    return result


def _note_timeout(command: Command, permit: CallPermit) -> None:
    if permit.sighting:
        permit.sighting.note_timeout(safely(command.has_timeout))


def _admit_fast(command: Command) -> tuple[Protection | None, CallPermit | None]:
    try:
        protection = None if is_unwatched.get() else protection_of_server(command.server)
        if not protection or current_replay.get():
            return protection, None
        path, driver = protection.fast_path_to(command.server), command.driver
        options = protection.options_for(driver.errors, driver.is_outage)
        permit = admit_plainly(path, options) if path else None
        if permit and command.query:
            permit.query = command.query
            if permit.claim:
                permit.claim.note_statement(command.query.statement)
        return protection, permit
    except Exception as error:
        note_fault(error)
        return None, None


async def _admit(waits: Waits, command: Command, protection: Protection) -> CallPermit | None:
    """Return a permit or raise the rejection. None means that it has no breaker."""
    driver, server, replay = command.driver, command.server, current_replay.get()
    current_replay.set(None if driver.holds_state else replay)
    try:
        with deadlines.only(()):  # A call that has run late may still have to record what it did.
            options = protection.options_for(driver.errors, driver.is_outage)
            site = await protection.site_of_server(waits, server, options)
            return await _pass(waits, command, site) if site else None
    finally:
        current_replay.set(replay)


async def _pass(waits: Waits, command: Command, site: CallSite) -> CallPermit:
    may_be_refused, driver = command.may_be_refused(), command.driver
    is_spared = not may_be_refused or (driver.holds_state and is_for_an_operator())
    permit = site.observe() if is_spared else await site.pass_circuit(waits)
    permit.query = command.query
    if not may_be_refused:
        return hold_worker(permit)
    if is_spared and permit.sighting:
        permit.sighting.note_spared()
    # An operator's page that hangs holds a worker like any other.
    await pass_guards(waits, permit, is_spared=is_spared)
    await apply_fault(waits, permit, make_error=partial(_injected_error, driver))
    return permit


def _injected_error(driver: Driver, fault: Fault) -> Exception | None:
    return driver.connection_error("injected by a rehearsal") if fault.error else None
