"""Tell what calling a function, method, partial or callable object will give."""

import inspect
import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from types import FunctionType, MethodType
from typing import Any

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Kind(Enum):
    FUNCTION = auto()
    COROUTINE = auto()
    GENERATOR = auto()
    ASYNC_GENERATOR = auto()


def kind_of(fn: Any) -> Kind:
    while isinstance(fn, partial | staticmethod | classmethod) and not _is_async(fn):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    tests: dict[Kind, Callable[[Any], bool]] = {
        Kind.COROUTINE: _is_async,
        Kind.ASYNC_GENERATOR: inspect.isasyncgenfunction,
        Kind.GENERATOR: inspect.isgeneratorfunction,
    }
    found = (kind for kind, test in tests.items() if test(fn) or test(type(fn).__call__))
    return next(found, Kind.FUNCTION)


def yields(fn: Any) -> bool:
    """Tell whether it is a generator function, sync or async. It is quick for the usual kinds."""
    if type(fn) in (FunctionType, MethodType) and (code := getattr(fn, "__code__", None)):
        return bool(code.co_flags & _YIELDS)
    return not inspect.isbuiltin(fn) and kind_of(fn) in (Kind.GENERATOR, Kind.ASYNC_GENERATOR)


def _is_async(fn: Any) -> bool:
    # Before Python 3.12, only asyncio knows the mark on Django's async views and sync_to_async.
    module = inspect if sys.version_info >= (3, 12) else sys.modules.get("asyncio", inspect)
    return bool(getattr(module, "iscoroutinefunction", inspect.iscoroutinefunction)(fn))
