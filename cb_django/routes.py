"""What protected routes need to know of a project's URLs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from django.conf import settings
from django.core.handlers.base import BaseHandler
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.urls import (
    Resolver404,
    ResolverMatch,
    URLPattern,
    URLResolver,
    get_resolver,
    get_script_prefix,
    resolve,
)
from django.urls.resolvers import RegexPattern
from django.utils import translation

from cb_core.incoming.routes import PathTest, Shape, Wildcard

_OPERATOR_APPS = frozenset({"admin", "breakerboard"})


def is_operator_page(path: str, match: ResolverMatch | None) -> bool:
    """Tell whether an operator needs this page to reach the switches."""
    static, login = _static_and_login_urls()
    if match and (not _OPERATOR_APPS.isdisjoint(match.app_names) or match.view_name == login):
        return True
    whole_path = get_script_prefix() + path[1:]
    if static and (path.startswith(static) or whole_path.startswith(static)):
        return True
    return str(login).partition("?")[0] in (path, whole_path)


@cache  # Reading a setting takes as long as all the rest.
def _static_and_login_urls() -> tuple[str | None, object]:
    return None if settings.STATIC_URL == "/" else settings.STATIC_URL, settings.LOGIN_URL


@receiver(setting_changed)
def _forget_urls(**kwargs: object) -> None:
    _static_and_login_urls.cache_clear()


def operator_paths(app: object) -> PathTest | None:
    """The same by path, for the WSGI middleware, if `app` is Django."""
    return _is_operator_path if isinstance(app, BaseHandler) else None


def _is_operator_path(path: str) -> bool:
    # Outside Django, no middleware has chosen a language.
    match = None
    language = translation.get_language_from_path(path) or settings.LANGUAGE_CODE
    with translation.override(language), suppress(Resolver404):
        match = resolve(path) if getattr(settings, "ROOT_URLCONF", None) else None
    return is_operator_page(path, match)


def view_names(resolver: URLResolver | None = None, prefix: str = "") -> Iterator[str]:
    """Give each view's name as `ResolverMatch.view_name` has it."""
    for entry in (resolver or get_resolver()).url_patterns:
        if isinstance(entry, URLResolver):
            namespace = f"{entry.namespace}:" if entry.namespace else ""
            yield from view_names(entry, prefix + namespace)
        else:
            yield prefix + (entry.name or entry.lookup_str)


# Describe the paths that a project's URLconf can match, to check the routes against them.

_PARAMETER = re.compile(r"<(?:([^>:]+):)?[^>]+>")  # Its group is the converter's name.
_SEGMENT_CONVERTERS = (None, "int", "slug", "str", "uuid")
# The start of a regular expression, as far as each character stands only for itself.
_FIXED_START = re.compile(r"\^((?:(?:[\w/-]|\\\W)(?![?*+{]))*)")


def url_shapes() -> Iterator[Shape]:
    """Give each URL in the default language first, since a pattern may be translated."""
    others = [code for code, _ in settings.LANGUAGES] if settings.USE_I18N else []
    seen: set[Shape] = set()
    for language in [settings.LANGUAGE_CODE, *others]:
        with translation.override(language):
            shapes = list(_shapes(get_resolver(), ("/",)))
        yield from (shape for shape in dict.fromkeys(shapes) if shape not in seen)
        seen.update(shapes)


def _shapes(resolver: URLResolver, start: Shape) -> Iterator[Shape]:
    for entry in resolver.url_patterns:
        shape = (*start, *_own_shape(entry))
        if isinstance(entry, URLResolver):
            yield from _shapes(entry, shape)
        else:
            yield shape


def _own_shape(entry: URLPattern | URLResolver) -> Shape:
    text = str(entry.pattern)
    if not isinstance(entry.pattern, RegexPattern):
        pieces = _PARAMETER.split(text)  # Fixed text and converters, in turn.
        return [_wildcard(piece) if n % 2 else piece for n, piece in enumerate(pieces)]
    start = _FIXED_START.match(text)
    if start is None or "|" in text:
        return [Wildcard.ANY]
    fixed, rest = re.sub(r"\\(.)", r"\1", start[1]), text[start.end() :]
    is_whole = rest == ("" if isinstance(entry, URLResolver) else "$")
    return [fixed] if is_whole else [fixed, Wildcard.ANY]


def _wildcard(converter: str | None) -> Wildcard:
    return Wildcard.SEGMENT if converter in _SEGMENT_CONVERTERS else Wildcard.ANY
