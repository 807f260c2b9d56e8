"""Give one client a breaker, at the point where the client has chosen how to send a request.

Nothing that the client was configured with is replaced, so its certificates, proxies, mounts and
pools all hold, and none of them leads around the breaker.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from cb_core.clients.protection import OPTIONS, Breakers, Name, Protection
from cb_core.errors import ConfigError
from cb_core.util import values

# Each library and class, and our folder whose `wrap` module has `WrappedMethod` for it.
_CLIENTS = {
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
    kind = import_module(f"{__package__}.{_folder_for(client)}.wrap").WrappedMethod
    if isinstance(vars(client).get(kind.name), kind):
        raise ConfigError("This client is already wrapped. Give all the options in one call.")
    if misplaced := sorted(_CLIENTS_OWN & options.keys()):
        raise ConfigError(f"Give {', '.join(misplaced)} to the client or its transport, not wrap.")
    given = values.known_keys(options, [*OPTIONS, *kind.defaults], "option")
    protection = Protection(breakers, name, group, {**kind.defaults, **given})
    method = kind(client, protection)
    protection.declare(breakers)
    vars(client)[kind.name] = method


def _folder_for(client: object) -> str:
    for (library, name), folder in _CLIENTS.items():
        if isinstance(client, getattr(sys.modules.get(library), name, ())):
            return folder
    given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
    raise ConfigError(
        "wrap takes a client of httpx or httpx2, or a session of requests or aiohttp, not "
        f"{given}. For an SDK, wrap the HTTP client that you give it, or name its host in OUTGOING."
    )
