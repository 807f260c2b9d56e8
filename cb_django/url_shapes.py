"""Describe the paths that a project's URLconf can match, to check the routes against them."""

import re
from collections.abc import Iterator

from django.conf import settings
from django.urls import URLPattern, URLResolver, get_resolver
from django.urls.resolvers import RegexPattern
from django.utils import translation

from cb_core.http.url_shapes import Shape, Wildcard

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
