"""Refuse a fallback that can take no call of its function.

One that can take only some is allowed, since the program may make no others.
"""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from cb_core.errors import ConfigError

Function = Callable[..., Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY_CALL = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


def check_takes_a_call(fallback: Function, fn: Function) -> None:
    """Raise `ConfigError` unless `fallback` can take an error and then some call of `fn`."""
    takes, call = _signature(fallback), _signature(fn)
    most = len(takes.parameters) + len(call.parameters)
    if any(_share_a_call(takes, call, positional) for positional in range(most + 1)):
        return
    needed = ", ".join(filter(None, ["error", _shown(call)]))
    raise ConfigError(
        f"Invalid fallback={_name(fallback)}: it takes ({_shown(takes)}), so it cannot take a call "
        f"of {_name(fn)}. It must take the error and then the call's arguments: ({needed})."
    )


def _signature(fn: Function) -> Signature:
    """Where the parameters are not known for sure, return those that take any call."""
    if hasattr(_inside_partials(fn), "__wrapped__"):  # Its decorator may supply arguments.
        return _ANY_CALL
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError, NameError):  # The last is from an annotation, in Python 3.14.
        return _ANY_CALL


def _share_a_call(fallback: Signature, fn: Signature, positional: int) -> bool:
    """Try the call with this many positional arguments, and only the keywords that it needs."""
    args = [None] * positional
    kwargs = dict.fromkeys(_missing(fn, positional) + _missing(fallback, positional + 1))
    try:
        fn.bind(*args, **kwargs)
        fallback.bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


def _missing(signature: Signature, positional: int) -> list[str]:
    """Return the required parameters that this many positional arguments leave unfilled."""
    return [
        each.name
        for place, each in enumerate(signature.parameters.values())
        if each.default is each.empty and each.kind not in _VARIADIC
        if each.kind not in _POSITIONAL or place >= positional
    ]


def _shown(signature: Signature) -> str:
    """Write the parameters without their annotations, or their defaults, which may be secrets."""
    bare = [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
    ]
    return str(Signature(bare))[1:-1].replace("=Ellipsis", "=...")


def _name(fn: Function) -> str:
    fn = _inside_partials(fn)
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def _inside_partials(fn: Function) -> Function:
    while isinstance(fn, partial):
        fn = fn.func
    return fn
