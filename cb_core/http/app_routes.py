"""The routes of the WSGI and ASGI middlewares, which know an app only by its paths."""

from functools import cached_property

from cb_core.calls.site import CallSite
from cb_core.errors import ConfigError
from cb_core.http.app_stack import apps_within
from cb_core.http.routes import Breakers, PathTest, Routes, operator_page_finders


class AppRoutes:
    def __init__(
        self, protocol: str, app: object, breakers: Breakers | None, given: object
    ) -> None:
        if not callable(app):
            raise ConfigError(
                f"The first argument is the {protocol} app, not {type(app).__name__}."
            )
        if not hasattr(breakers, "protect") and (breakers is not None or given):
            raise ConfigError("Routes need breakers: BreakerMiddleware(app, breakers, routes).")
        self._app = app
        self._routes = Routes(breakers, given) if breakers and given else None
        for route in self._routes.all if self._routes else ():
            if not route.is_path:
                raise ConfigError(
                    f"Invalid route {route.pattern!r}: this middleware knows no view's name. "
                    "A path starts with /."
                )

    def find(self, path: str) -> CallSite | None:
        site = self._routes.find(path) if self._routes else None
        return None if site and any(test(path) for test in self._operator_pages) else site

    @cached_property  # At the first request, when the app has all its pages.
    def _operator_pages(self) -> list[PathTest]:
        """Tests for the paths that no route may close. Only the wrapped app's pages count."""
        found = (find(app) for app in apps_within(self._app) for find in [*operator_page_finders])
        return list(filter(None, found))
