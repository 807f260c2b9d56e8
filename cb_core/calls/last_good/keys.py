"""Turn a call into a cache key that no other call has.

Plain values give the same key in every process. Any other object gets a random token, which it
shares only with objects that equal it, in this process. A wrong miss is harmless; a wrong hit
would give one user another's data.
"""

import hashlib
import inspect
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, reduce
from types import FunctionType, MethodType
from typing import Any
from uuid import UUID, uuid4

_PLAIN = {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}


class Keys:
    def __init__(self, most: int) -> None:
        # It holds the objects, so that a new one cannot take over a dead one's address.
        self._token = lru_cache(most, typed=True)(_token)

    def of(self, *parts: object) -> str:
        """Return the key, or raise what hashing a part raises."""
        return hashlib.sha256(self._text(parts).encode()).hexdigest()

    def _text(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        # Item by item, since to Python (1,) equals (True,).
        if kind is tuple:
            texts = [repr(v) if type(v) in _PLAIN else self._text(v) for v in value]
            return f"({','.join(texts)})"
        if kind is FunctionType:
            return self._token(value)
        if kind is frozenset:
            return f"{{{','.join(sorted(map(self._text, value)))}}}"
        if kind is MethodType:
            return f"method{self._text((value.__self__, value.__func__))}"
        if hasattr(kind, "_get_current_object"):  # Flask's proxies are one object for all users.
            return self._text(value._get_current_object())
        hash(value)
        if hasattr(value.__class__, "_meta") and hasattr(value, "_state") and hasattr(value, "pk"):
            # Django calls rows equal even if they are from two tenants' databases.
            return f"row{self._text((value.__class__, value._state.db, value.pk))}"
        # By their fields too, one of which may be a row or a proxy.
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return f"record{self._text((kind, *value))}"
        if is_dataclass(kind) and kind.__hash__ is not object.__hash__:
            parts = [getattr(value, field.name) for field in fields(kind)]
            return f"record{self._text((kind, *parts))}"
        return self._token(value)


def _token(value: Any) -> str:
    """Name a function or class by its import path, if that leads to it and to no other."""
    with suppress(Exception):
        module, path = value.__module__, value.__qualname__
        found: Any = reduce(getattr, path.split("."), sys.modules[module])
        found = getattr(found, "__func__", found)
        if inspect.unwrap(found, stop=lambda wrapper: wrapper is value) is value:
            return f"<{module}:{path}>"
    return f"<{uuid4().hex}>"
