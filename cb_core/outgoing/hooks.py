"""Put breakers into HTTP clients: into all of them for `OUTGOING`, or into one for `wrap`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, Self

import wrapt

from cb_core.circuit.libraries import is_abort
from cb_core.errors import ConfigError
from cb_core.outgoing import Function
from cb_core.outgoing.patterns import NO_MATCH, Outgoing
from cb_core.outgoing.protection import OPTIONS, Breakers, Name, Protection
from cb_core.outgoing.request import Request, sending
from cb_core.util import values
from cb_core.util.logs import Warnings
from cb_core.util.text import type_and_text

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
        protection = worker = None
        try:
            if in_force and not (is_lowest and sending.get()):
                request = translate(send, sender, *args, **kwargs)
                protection = _protection_for(request)
                if protection and not protection.breakers._origins:
                    worker = protection.breakers._worker()  # It raises if the settings are wrong.
        except Exception as error:
            protection = None
            note_fault(error)
        if protection is None:
            return send(*args, **kwargs)
        return (protection.send_async if request.is_async else protection.send)(request, worker)

    return wrapper


def _protection_for(request: Request) -> Protection | None:
    if (outer := sending.get()) and (outer is True or outer.address[0] == request.address[0]):
        return None
    for outgoing in in_force[:]:
        if outgoing.applies is None or outgoing.applies():
            found = outgoing.known.get(request.origin) or outgoing.find(request)
            if found is not NO_MATCH:
                return found
    return None


def note_fault(error: Exception) -> None:
    if is_abort(error):
        raise error
    # Only the type: the text may have the URL in it.
    kind = type(error).__name__
    warnings.once(kind, f"A request goes unprotected, since OUTGOING's hook raised {kind}.")


# Put the hooks on the HTTP clients for as long as some `OUTGOING` is in force.
# A client is hooked when the program imports it, so none is loaded on our account.

# Each library, and our module that has a function `hooks` for it.
_CLIENTS = {
    "requests": "requests",
    "urllib3": "urllib3",
    "botocore.endpoint": "urllib3",
    "urllib.request": "urllib",
    "httpx": "httpx",
    "httpx2": "httpx",
    "aiohttp": "aiohttp",
}
_installed: dict[tuple[type, str], Any] = {}


class Instrumented:
    """It is in force from the moment that it is made. As a context manager, its exit ends that."""

    def __init__(self, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        in_force.insert(0, outgoing)
        _watch_imports()
        for name in _CLIENTS.keys() & sys.modules.keys():
            _install(import_module(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outgoing in in_force:
            in_force.remove(self._outgoing)
        # One that another library has since wrapped must stay, and now passes everything on.
        for (owner, method), ours in [] if in_force else list(_installed.items()):
            if vars(owner).get(method) is ours:
                setattr(owner, method, _installed.pop((owner, method)).__wrapped__)


@cache  # Once.
def _watch_imports() -> None:
    for name in _CLIENTS.keys() - sys.modules.keys():
        wrapt.register_post_import_hook(_install, name)


def _install(library: ModuleType) -> None:
    if not in_force:
        return
    try:
        translator = import_module(f"{__package__}.{_CLIENTS[library.__name__]}")
        wanted: list[Hook] = translator.hooks(library)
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
    if current is not ours and not any(each is ours for each in _layers(current)):
        _installed[owner, method] = wrapt.FunctionWrapper(current, wrapper)
        setattr(owner, method, _installed[owner, method])


def _layers(function: object) -> Iterator[object]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


# Give one client a breaker, at the point where the client has chosen how to send a request.
# Nothing that the client was configured with is replaced, so its certificates, proxies, mounts and
# pools all hold, and none of them leads around the breaker.

# Each library and class, and our module that has `WrappedMethod` for it.
_WRAPPED = {
    ("httpx", "Client"): "httpx",
    ("httpx", "AsyncClient"): "httpx",
    ("httpx2", "Client"): "httpx",
    ("httpx2", "AsyncClient"): "httpx",
    ("requests", "Session"): "requests",
    ("aiohttp", "ClientSession"): "aiohttp",
}
_CLIENTS_OWN = {
    *("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy", "mounts", "transport"),
    *("uds", "local_address", "socket_options", "inner"),
}


def wrap(
    breakers: Breakers, client: Any, name: Name, group: str | None, options: Mapping[str, Any]
) -> None:
    kind = import_module(f"{__package__}.{_module_for(client)}").WrappedMethod
    if isinstance(vars(client).get(kind.name), kind):
        raise ConfigError("This client is already wrapped. Give all the options in one call.")
    if misplaced := sorted(_CLIENTS_OWN & options.keys()):
        raise ConfigError(f"Give {', '.join(misplaced)} to the client or its transport, not wrap.")
    given = values.known_keys(options, [*OPTIONS, *kind.defaults], "option")
    protection = Protection(breakers, name, group, {**kind.defaults, **given})
    method = kind(client, protection)
    protection.declare(breakers)
    vars(client)[kind.name] = method


def _module_for(client: object) -> str:
    for (library, name), module in _WRAPPED.items():
        if isinstance(client, getattr(sys.modules.get(library), name, ())):
            return module
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise ConfigError(
        "wrap takes a client of httpx or httpx2, or a session of requests or aiohttp, not "
        f"{given}. For an SDK, wrap the HTTP client that you give it, or name its host in OUTGOING."
    )
