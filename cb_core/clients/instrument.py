"""Put the hooks on the HTTP clients for as long as some `OUTGOING` is in force.

A client is hooked when the program imports it, so none is loaded on our account.
"""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Self

import wrapt

from cb_core.clients import hooks
from cb_core.clients.hooks import Hook
from cb_core.clients.outgoing import Outgoing
from cb_core.util.text import type_and_text

# Each library, and our folder whose `hook` module has a function `hooks` for it.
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
        hooks.in_force.insert(0, outgoing)
        _watch_imports()
        for name in _CLIENTS.keys() & sys.modules.keys():
            _install(import_module(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outgoing in hooks.in_force:
            hooks.in_force.remove(self._outgoing)
        # One that another library has since wrapped must stay, and now passes everything on.
        for (owner, method), ours in [] if hooks.in_force else list(_installed.items()):
            if vars(owner).get(method) is ours:
                setattr(owner, method, _installed.pop((owner, method)).__wrapped__)


@cache  # Once.
def _watch_imports() -> None:
    for name in _CLIENTS.keys() - sys.modules.keys():
        wrapt.register_post_import_hook(_install, name)


def _install(library: ModuleType) -> None:
    if not hooks.in_force:
        return
    try:
        translator = import_module(f"{__package__}.{_CLIENTS[library.__name__]}.hook")
        wanted: list[Hook] = translator.hooks(library)
        for hook in wanted:
            _ = vars(hook.owner)[hook.method]  # If one is missing, none is installed.
    except Exception as error:
        version = getattr(library, "__version__", "")
        hooks.warnings.once(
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
