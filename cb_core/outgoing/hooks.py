"""`OUTGOING`: its patterns, which give a request a breaker by its URL, and its hooks on clients.

A client is hooked when the program imports it, so none is loaded on our account.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import wrapt

from cb_core.calls.last_good.answers import READS
from cb_core.circuit.libraries import is_abort
from cb_core.errors import ConfigError
from cb_core.features.shedding.rules import shed_only_by_name
from cb_core.outgoing import CLIENTS, Function
from cb_core.outgoing.patterns import Pattern, Server, read_pattern, shown_safely
from cb_core.outgoing.protection import OPTIONS, Breakers, Protection, remember
from cb_core.outgoing.request import Request, expected_redirect, is_expected_redirect, sending
from cb_core.util import values
from cb_core.util.logs import Warnings
from cb_core.util.text import clean_name, matches, quoted, type_and_text

NO_MATCH: Any = object()
_MOST_SERVERS = 1000
# Each would run a driver's command again, on another thread, or not at all.
_ONLY_FOR_HTTP = (
    *("deadline", "default_timeout", "fallback", "is_failure", "own_connection"),
    *("retries", "retry_on", "timeout"),
)
# Taken as a name, each of these would put all of a pattern's hosts behind one enforcing breaker.
_OFF = ("off", "none", "null", "false", "no", "disabled")
_ON = ("on", "true", "yes", "enabled", "auto", "enforce")

# A wildcard leaves telemetry and credential lookups alone. Refusing them would hide an outage or
# widen it, and some lookups fail by design. These modules send them, to any host.
_SUPPORT_MODULES = (
    "opentelemetry.exporter.",
    "sentry_sdk.transport",
    "botocore.credentials",
    "aiobotocore.credentials",
    "google.auth.compute_engine.",
    "google.oauth2.",
    "azure.identity.",
)
_SUPPORT_DEPTH = 27  # The most frames that lie between one of those and our hook.
_METADATA_HOSTS = {
    *("169.254.169.254", "169.254.170.2", "169.254.170.23", "[fd00:ec2::254]", "[fd00:ec2::23]"),
    "metadata.google.internal",
}


class Rule(NamedTuple):
    pattern: Pattern
    protection: Protection | None


class Outgoing:
    def __init__(self, breakers: Breakers, given: object) -> None:
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"OUTGOING must be a dict of hosts and breakers, not {type(given).__name__}."
            )
        # Tells whether it is meant for this caller. A process may have several Flask apps.
        self.applies: Callable[[], bool] | None = None
        self._patterns: dict[Pattern, Protection | None] = {}
        # By origin, the rules that fit its host and port: with wildcards, and without.
        self._fits: dict[object, tuple[list[Rule], list[Rule]]] = {}
        self._servers: dict[Server, Any] = {}  # What `find_server` has found.
        for text, target in given.items():
            pattern = None
            try:
                pattern = read_pattern(text)
                self._add(pattern, _protection(breakers, target, pattern))
            except ConfigError as error:
                shown = quoted(str(pattern)) if pattern else shown_safely(text)
                raise ConfigError(f"{error} (in OUTGOING, for {shown})") from None

    @property
    def schemes(self) -> set[str]:
        """Those that it has patterns for. HTTP's is empty."""
        return {pattern.scheme for pattern in self._patterns}

    @property
    def server_breakers(self) -> set[str]:
        """Name, or match, the breakers of Redis, databases and mail servers."""
        return {
            str(protection.name or f"{protection.prefix}{pattern.scheme}://*")
            for pattern, protection in self._patterns.items()
            if pattern.scheme and protection
        }

    def declare(self, breakers: Breakers) -> None:
        for protection in filter(None, self._patterns.values()):
            protection.declare(breakers)

    def _add(self, pattern: Pattern, protection: Protection | None) -> None:
        for earlier, its_protection in self._patterns.items():
            shown = quoted(str(earlier))
            if earlier.covers(pattern):
                raise ConfigError(
                    f"It can never match, since {shown} comes before it. Put it first."
                )
            are_unnamed = all(each and not each.name for each in (protection, its_protection))
            if are_unnamed and earlier.is_namesake_of(pattern):
                raise ConfigError(
                    f"Its breaker would have the same name as that of {shown}. Give it a name."
                )
        self._patterns[pattern] = protection

    def find(self, request: Request) -> Any:
        """Return the first fit's protection, None if it is to have none, or `NO_MATCH`."""
        if (fits := self._fits.get(request.origin)) is None:
            remember(
                self._fits, request.origin, request.origin, fits := self._fitting(*request.address)
            )
        usual, named = _first_fit(fits[0], request), _first_fit(fits[1], request)
        return named if usual is named or _is_sent_by_support_module() else usual

    def find_server(self, server: Server) -> Any:
        if server not in self._servers:
            if len(self._servers) >= _MOST_SERVERS:
                self._servers.clear()
            fitting = (each for pattern, each in self._patterns.items() if pattern.fits(server))
            self._servers[server] = next(fitting, NO_MATCH)
        return self._servers.get(server, NO_MATCH)

    def _fitting(self, host: str, port: int) -> tuple[list[Rule], list[Rule]]:
        fitting = [
            Rule(pattern, protection if host else None)
            for pattern, protection in self._patterns.items()
            if not pattern.scheme and matches(pattern.address, f"{host}:{port}")
        ]
        named = [rule for rule in fitting if rule.protection is None or rule.pattern.is_one_host]
        return named if host in _METADATA_HOSTS else fitting, named


def _first_fit(rules: Sequence[Rule], request: Request) -> Any:
    for pattern, protection in rules:
        if not pattern.path or matches(pattern.path, unquote(request.path)):
            return protection
    return NO_MATCH


def _is_sent_by_support_module() -> bool:
    frame: FrameType | None = sys._getframe()
    for _ in range(_SUPPORT_DEPTH):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(_SUPPORT_MODULES):
            return True
        frame = frame.f_back
    return False


def _protection(breakers: Breakers, target: object, pattern: Pattern) -> Protection | None:
    word = str(target).strip().casefold() if isinstance(target, str | bool | None) else None
    if word in _OFF:
        return None
    if word in _ON:
        raise ConfigError(
            f"{quoted(target)} is not a breaker's name. For a breaker for each host, give {{}}."
        )
    if word == "shadow":
        target = {"shadow": True}
    if not isinstance(target, Mapping):
        target = {"breaker": clean_name(target)}
    options = values.known_keys(target, [*OPTIONS, "breaker", "group", "default_timeout"], "option")
    name, group = options.pop("breaker", None), options.pop("group", None)
    if callable(name):
        raise ConfigError("Invalid breaker: expected a name. Leave it out for one for each host.")
    if pattern.scheme and (unfit := sorted(options.keys() & _ONLY_FOR_HTTP)):
        raise ConfigError(
            f"This pattern only fails fast, so it takes no {unfit[0]}. Use the driver's own "
            "timeouts, or protect the function that calls it."
        )
    protection = Protection(
        breakers,
        name,
        group,
        options,
        is_pattern=True,
        is_one_host=pattern.is_one_host,
        suffix=pattern.suffix,
        can_time_out=not pattern.scheme,
    )
    protection.options.check_fallbacks_are_sync()
    return protection


# What a hooked method of a client does: find the request's breaker, or step aside.

in_force: list[Outgoing] = []  # The newest first.
warnings = Warnings()


class Hook(NamedTuple):
    owner: type
    method: str
    wrapper: Function  # As wrapt calls it: with the method, its object, `args` and `kwargs`.


def protecting(translate: Callable[..., Request], *, is_lowest: bool = False) -> Function:
    """Make a wrapper. `translate` takes the method, its object and the method's arguments.

    With `is_lowest`, other clients send through this one, and may have changed the host meanwhile.
    """

    def wrapper(send: Function, sender: object, args: Any, kwargs: Any) -> Any:
        request = protection = None
        try:
            if in_force and not (is_lowest and sending.get()):
                request = _unless_nested(translate(send, sender, *args, **kwargs))
                protection = _protection_for(request) if request else None
        except Exception as error:
            request = None
            note_fault(error)
        if request is None:
            return send(*args, **kwargs)
        if protection is None:
            return _send_unprotected(request, partial(send, *args, **kwargs))
        return protection.send_async(request) if request.is_async else protection.send(request)

    return wrapper


def _unless_nested(request: Request) -> Request | None:
    """Return None if a breaker has admitted it in a client that lies above this one."""
    outer = sending.get()
    is_nested = outer and (outer is True or outer.address[0] == request.address[0])
    return None if is_nested else request


def _send_unprotected(request: Request, send: Callable[[], Any]) -> Any:
    """A write may be redirected to where a pattern applies, whose refusal must not deny it."""
    with suppress(ValueError):  # A malformed URL is for the client to refuse.
        request.follows_a_write = bool(expected_redirect()) and is_expected_redirect(request.url)
    if request.method in READS and not request.follows_a_write:
        return send()

    def noted(response: Any) -> Any:
        try:
            request.note_redirect(response)
        except Exception as error:
            note_fault(error)
        return response

    async def noted_later(response: Awaitable[Any]) -> Any:
        return noted(await response)

    return noted_later(send()) if request.is_async else noted(send())


def _protection_for(request: Request) -> Protection | None:
    return _first_in_force(Outgoing.find, request)


def protection_of_server(server: Server) -> Protection | None:
    return _first_in_force(Outgoing.find_server, server)


def _first_in_force(find: Callable[[Outgoing, Any], Any], target: object) -> Protection | None:
    for outgoing in in_force[:]:
        if outgoing.applies is None or outgoing.applies():
            found: Protection | None = find(outgoing, target)
            if found is not NO_MATCH:
                if found and not found.breakers._origins:
                    found.breakers._worker()  # Wrong settings raise here, and fail no request.
                return found
    return None


def note_fault(error: Exception) -> None:
    if is_abort(error):
        raise error
    # Only the type: the text may have the URL in it.
    kind = type(error).__name__
    warnings.once(kind, f"A request goes unprotected, since OUTGOING's hook raised {kind}.")


# Put the hooks on the clients for as long as some `OUTGOING` is in force.

_installed: dict[tuple[type, str], Any] = {}


class Instrumented:
    """It is in force from the moment that it is made. As a context manager, its exit ends that."""

    def __init__(self, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        in_force.insert(0, outgoing)
        _spare_servers()
        for name in [*CLIENTS]:
            if name in sys.modules:
                hook_library(import_module(name))
            else:
                _watch_import(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outgoing in in_force:
            in_force.remove(self._outgoing)
            _spare_servers()
        # One that another library has since wrapped must stay, and now passes everything on.
        for (owner, method), ours in [] if in_force else list(_installed.items()):
            if vars(owner).get(method) is ours:
                setattr(owner, method, _installed.pop((owner, method)).__wrapped__)


def _spare_servers() -> None:
    shed_only_by_name["OUTGOING"] = {name for each in in_force for name in each.server_breakers}


@cache  # Once for each.
def _watch_import(name: str) -> None:
    wrapt.register_post_import_hook(hook_library, name)


def hook_library(library: ModuleType) -> None:
    """Put on the hooks that our module for the library asks for.

    If that module's own import is what loads the library, it has no `hooks` yet. So a module that
    imports its library calls this again, as its last line.
    """
    client = CLIENTS[library.__name__]
    if all(outgoing.schemes.isdisjoint(client.schemes) for outgoing in in_force):
        return
    try:
        translator = import_module(client.module)
        wanted: list[Hook] = translator.hooks(library) if hasattr(translator, "hooks") else []
        for hook in wanted:
            _ = vars(hook.owner)[hook.method]  # If one is missing, none is installed.
    except Exception as error:
        version = getattr(library, "__version__", "")
        warnings.once(
            library.__name__,
            f"OUTGOING cannot hook {library.__name__} {version} ({type_and_text(error)}), so it is "
            "left alone. Upgrade it, or Breakerboard.",
        )
        return
    for hook in wanted:
        install(hook)


def install(hook: Hook) -> None:
    """Put a hook on, unless it is on already."""
    owner, method, wrapper = hook
    current, ours = vars(owner)[method], _installed.get((owner, method))
    if current is not ours and inspect.unwrap(current, stop=lambda each: each is ours) is not ours:
        _installed[owner, method] = wrapt.FunctionWrapper(current, wrapper)
        setattr(owner, method, _installed[owner, method])
