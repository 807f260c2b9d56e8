"""What protected routes need to know of a project's URLs."""

from collections.abc import Iterator
from contextlib import suppress

from django.conf import settings
from django.urls import (
    Resolver404,
    ResolverMatch,
    URLResolver,
    get_resolver,
    get_script_prefix,
    resolve,
)
from django.utils import translation


def is_operators(path: str, match: ResolverMatch | None) -> bool:
    """Tell whether an operator needs this page to reach the switches."""
    if match and (
        {"admin", "breakerboard"} & {*match.app_names} or match.view_name == settings.LOGIN_URL
    ):
        return True
    whole = (path, get_script_prefix() + path[1:])
    static = settings.STATIC_URL
    if static and static != "/" and any(form.startswith(static) for form in whole):
        return True
    login = str(settings.LOGIN_URL).partition("?")[0]
    return login in whole


def is_operators_path(path: str) -> bool:
    """The same, from outside Django, where no middleware has chosen a language."""
    match = None
    language = translation.get_language_from_path(path) or settings.LANGUAGE_CODE
    with translation.override(language), suppress(Resolver404):
        match = resolve(path) if getattr(settings, "ROOT_URLCONF", None) else None
    return is_operators(path, match)


def view_names(resolver: URLResolver | None = None, prefix: str = "") -> Iterator[str]:
    """Give each view's name as `ResolverMatch.view_name` has it."""
    for entry in (resolver or get_resolver()).url_patterns:
        if isinstance(entry, URLResolver):
            yield from view_names(
                entry, prefix + (f"{entry.namespace}:" if entry.namespace else "")
            )
        else:
            yield prefix + (entry.name or entry.lookup_str)
