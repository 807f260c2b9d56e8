"""Find the framework's app inside a stack of WSGI or ASGI middleware.

There is no standard name for the app that a middleware wraps, so this follows every callable that
it holds: in an attribute, a closure, or a global that its function names. It runs once, at the
first request to a protected route, so that no route can close the pages with the switches.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

_MAX_OBJECTS = 2000


def apps_within(app: object) -> list[object]:
    """Return `app` and the callables that it may pass a request to, nearest first."""
    found: dict[int, object] = {}
    pending = deque([app])
    while pending and len(found) < _MAX_OBJECTS:
        current = pending.popleft()
        if id(current) not in found:
            found[id(current)] = current
            pending.extend(filter(_may_be_an_app, _held_by(current)))
    return list(found.values())


def _may_be_an_app(value: object) -> bool:
    # A lazy proxy is left alone: `isinstance` would evaluate it, and that may raise.
    is_proxy = any("__class__" in vars(kind) for kind in type(value).__mro__[:-1])
    return callable(value) and not is_proxy and not isinstance(value, type)


def _held_by(app: object) -> Iterator[object]:
    if isinstance(app, MethodType):
        yield app.__self__
    elif isinstance(app, partial):
        yield from (app.func, *app.args, *app.keywords.values())
    elif isinstance(app, FunctionType):
        yield from map(app.__globals__.get, app.__code__.co_names)
        yield from app.__defaults__ or ()
        for cell in app.__closure__ or ():
            with suppress(ValueError):  # The variable has no value.
                yield cell.cell_contents
    else:
        for value in list(getattr(app, "__dict__", {}).values()):
            yield from value[:] if type(value) is list else [value]  # A router has a list.
        yield from (getattr(app, name, None) for name in getattr(type(app), "__slots__", ()))
