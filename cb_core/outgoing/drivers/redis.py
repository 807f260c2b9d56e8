"""redis-py and valkey-py, blocking and async. A command or a pipeline is one call."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from cb_core.circuit.libraries import lineage
from cb_core.errors import RejectedError
from cb_core.outgoing import Function
from cb_core.outgoing.drivers import Command, Driver, job_queues, run, run_async, safely
from cb_core.outgoing.errors import error_types
from cb_core.outgoing.hooks import Hook
from cb_core.outgoing.patterns import Server, server_at

# These wait by design, so they are left alone. So are those by which a cluster's client finds its
# nodes, since its other commands pass none of our hooks.
_LEFT_ALONE = {
    *("BLMOVE", "BLMOVEM", "BLMPOP", "BLPOP", "BRPOP", "BRPOPLPUSH"),
    *("BZMPOP", "BZPOPMAX", "BZPOPMIN", "WAIT", "WAITAOF"),
    *("CLUSTER SLOTS", "CLUSTER SHARDS", "COMMAND"),
}
_MAY_BLOCK = {"XREAD", "XREADGROUP"}
_ENDINGS = {"DISCARD", "EXEC", "QUIT", "RESET", "UNWATCH"}
# Each is a `ConnectionError`, but is about one client's password or its own pool.
_NOT_THE_SERVERS = (
    "AuthenticationError",
    "AuthorizationError",
    "ExternalAuthProviderError",
    "MaxConnectionsError",
)
_POOL_IS_FULL = ("No connection available", "Too many connections")


@cache
def _driver(package: str) -> Driver:
    library = import_module(package)

    def is_outage(error: Exception) -> bool:
        is_ours = any(f"{package}.exceptions.{name}" in lineage(error) for name in _NOT_THE_SERVERS)
        is_lost = isinstance(error, library.ConnectionError | library.TimeoutError)
        return is_lost and not (is_ours or str(error).startswith(_POOL_IS_FULL))

    bases = library.ConnectionError, library.TimeoutError
    return Driver(error_types(globals(), package.capitalize(), *bases), is_outage, bases[0])


def __getattr__(name: str) -> Any:
    """Make an error's class for a process that has been sent one in a pickle."""
    if name.startswith(("Redis", "Valkey")):
        _driver("redis" if name.startswith("Redis") else "valkey")
    if name in globals():
        return globals()[name]
    raise AttributeError(name)


class _Command(Command):
    def __init__(self, driver: Driver, client: Any, *, finishes_work: bool = False) -> None:
        self.driver = job_queues.driver_for_sending(driver)
        self._pool = client.connection_pool
        self.server = _server(self._pool)
        self._finishes_work = finishes_work

    def has_timeout(self) -> bool:
        default = _default_timeout(self._pool.connection_class)
        return self._pool.connection_kwargs.get("socket_timeout", default) is not None

    def may_be_refused(self) -> bool:
        callers = job_queues.callers()
        is_for_a_held_lock = any(
            module in ("redis.lock", "valkey.lock", "redis.asyncio.lock", "valkey.asyncio.lock")
            and function in ("do_release", "do_extend", "do_reacquire")
            for module, function in callers
        )
        return not (self._finishes_work or is_for_a_held_lock or job_queues.is_bookkeeping(callers))


def _server(pool: Any) -> Server:
    if service := getattr(pool, "service_name", None):  # Sentinel's, whose address may change.
        return server_at("redis", service if pool.is_master else f"{service}-replicas", None)
    given = pool.connection_kwargs
    if path := given.get("path"):
        return server_at("redis", path, None)
    return server_at("redis", given.get("host"), given.get("port") or 6379)


@cache
def _default_timeout(connection_class: Any) -> object:
    """It differs between releases, and is named by one of the class's bases."""
    signatures = (inspect.signature(kind.__init__) for kind in connection_class.__mro__)
    parameters = (each.parameters.get("socket_timeout") for each in signatures)
    return next((each.default for each in parameters if each), None)


def _name(words: Sequence[Any]) -> str:
    name = words[0] if words else ""
    return (name.decode(errors="replace") if isinstance(name, bytes) else str(name)).upper()


def _is_left_alone(words: Sequence[Any]) -> bool:
    if (name := _name(words)) in _MAY_BLOCK:
        return any(_name([word]) == "BLOCK" for word in words)
    return name in _LEFT_ALONE


# Each of these takes the driver, the method's object and its arguments. None leaves it alone.


def _command(driver: Driver, client: Any, words: Sequence[Any]) -> Command | None:
    if _is_left_alone(words):
        return None
    is_in_transaction = getattr(client, "watching", False)  # A pipeline, after WATCH.
    return _Command(driver, client, finishes_work=is_in_transaction or _name(words) in _ENDINGS)


def _pipeline(driver: Driver, pipeline: Any, _: object) -> Command | None:
    if not pipeline.command_stack or any(
        _is_left_alone(each[0]) for each in pipeline.command_stack
    ):
        return None
    return _Command(driver, pipeline, finishes_work=pipeline.watching)


def _subscription(driver: Driver, pubsub: Any, words: Sequence[Any]) -> Command | None:
    """Only its connecting waits for the server. Its messages come when they come."""
    is_connected = pubsub.connection and getattr(pubsub.connection, "is_connected", True)
    if is_connected or "UNSUBSCRIBE" in _name(words):
        return None
    command = _Command(driver, pubsub)
    command.is_preparation = True
    return command


def _blocking(translate: Function, send: Function, owner: Any, args: Any, kwargs: Any) -> Any:
    if (command := safely(translate, owner, args)) is None:
        return send(*args, **kwargs)
    try:
        return run(command, send, args, kwargs)
    except RejectedError:
        _forget_commands(owner)
        raise


async def _async(translate: Function, send: Function, owner: Any, args: Any, kwargs: Any) -> Any:
    if (command := safely(translate, owner, args)) is None:
        return await send(*args, **kwargs)
    try:
        return await run_async(command, send, args, kwargs)
    except RejectedError:
        _forget_commands(owner)
        raise


def _forget_commands(owner: Any) -> None:
    """A pipeline that fails is emptied. Otherwise its next use would send refused commands."""
    if getattr(owner, "command_stack", None):
        owner.command_stack, owner.scripts, owner.explicit_transaction = [], set(), False


def hooks(library: ModuleType) -> list[Hook]:
    package = library.__name__
    return [
        Hook(getattr(module, owner), method, partial(wrapper, partial(translate, _driver(package))))
        for module, wrapper in (
            (import_module(f"{package}.client"), _blocking),
            (import_module(f"{package}.asyncio.client"), _async),
        )
        for owner, method, translate in (
            (package.capitalize(), "execute_command", _command),
            ("Pipeline", "immediate_execute_command", _command),
            ("Pipeline", "execute", _pipeline),
            ("PubSub", "execute_command", _subscription),
        )
    ]
