"""Warn of set-ups that protect nothing. An app's views are all known by its first request."""

import re
from collections.abc import Iterator

from flask import Flask

from cb_core import Registry
from cb_core.calls import decorator
from cb_core.incoming.routes import Routes, Shape, Wildcard
from cb_core.util.logs import log

_VARIABLE = re.compile(r"<(?:(\w+)(?:\(.*?\))?:)?\w+>")  # Its group is the converter's name.


def warn_of_mistakes(app: Flask, registry: Registry, routes: Routes) -> None:
    for pattern in routes.unknown(app.view_functions):
        log.warning("The route %r fits no endpoint, so it protects nothing.", pattern)
    for pattern in routes.unknown_paths(_url_shapes(app)):
        log.warning(
            "The route %r fits no URL, so it protects nothing. "
            "Check its spelling, its letter case and its last slash.",
            pattern,
        )
    for endpoint, breaker in decorator.registered_unprotected(app.view_functions):
        log.warning(
            "Breaker %r does not protect the view %r, which Flask was given without it. "
            "Put @breakers.protect below @app.route.",
            breaker,
            endpoint,
        )


def _url_shapes(app: Flask) -> Iterator[Shape]:
    for rule in app.url_map.iter_rules():
        text = re.sub("/+", "/", rule.rule) if rule.merge_slashes else rule.rule
        loose = text.removesuffix("/")
        for form in [text] if rule.strict_slashes else [loose, f"{loose}/"]:
            pieces = _VARIABLE.split(form)  # Fixed text and converters, in turn.
            yield [_wildcard(app, piece) if n % 2 else piece for n, piece in enumerate(pieces)]


def _wildcard(app: Flask, converter: str | None) -> Wildcard:
    kind = app.url_map.converters.get(converter or "default")
    return Wildcard.SEGMENT if kind and kind.part_isolating else Wildcard.ANY
