"""Read the options that say which exceptions count: types, their dotted paths, or a predicate."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cb_core.circuit.outcomes import Matcher
from cb_core.util import values
from cb_core.util.text import quoted, type_and_text


def read_matcher(option: str, given: object) -> Matcher | None:
    # The value is bound here, because `read` would fold the case of a dotted path.
    return None if given is None else values.read(option, given, lambda _: _match(given))


def _match(given: object) -> Matcher:
    if isinstance(given, str):
        given = given.split(",")
    several = isinstance(given, Iterable) and not isinstance(given, type)
    items = [_imported(item) for item in (given if several else [given])]  # type: ignore[attr-defined]
    if all(_is_exception_type(item) for item in items):
        return tuple(items)
    if len(items) == 1 and items[0] is not None and not isinstance(items[0], type):
        return read_predicate(items[0])  # type: ignore[return-value]
    raise ValueError("expected exception types, their dotted paths, or one function")


def _imported(item: object) -> Any:
    if not isinstance(item, str):
        return item
    import pkgutil  # It is slow to import, and few programs give paths.

    path = item.strip()
    try:
        return pkgutil.resolve_name(path if "." in path else f"builtins.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {quoted(path)} ({type_and_text(error)})") from None


def _is_exception_type(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, BaseException)


def read_predicate(given: object) -> Callable[[Any], object] | None:
    if given is None or (callable(given) and not inspect.iscoroutinefunction(given)):
        return given
    raise ValueError("expected a plain function that returns true or false")


def by_exception_type(given: object) -> dict[type[BaseException], Any] | None:
    """Read a dict whose keys are exception types or tuples of them."""
    if not isinstance(given, Mapping):
        return None
    by_type = {
        kind: value
        for kinds, value in given.items()
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    }
    return by_type if all(map(_is_exception_type, by_type)) else None
