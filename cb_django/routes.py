"""What protected routes need to know of a project's URLs."""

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
    URLResolver,
    get_resolver,
    get_script_prefix,
    resolve,
)
from django.utils import translation

from cb_core.http.routes import PathTest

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
