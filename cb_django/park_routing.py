"""Choose the one database that both callers and replayers use for parked calls."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import cached_property

from django.apps import apps
from django.conf import settings
from django.db import router

from cb_core.errors import StoreError
from cb_core.text import describe

_ADVICE = (
    "Set CIRCUIT_BREAKERS['DATABASE'] to one alias, and pass the tenant in the call's arguments"
)


class ParkDatabase:
    """A router may answer by the request's tenant, and a replayer serves no request."""

    def __init__(self, alias: str) -> None:
        """Take the alias of the breakers' store, which was named or was the routers' answer."""
        self._first = alias
        self._is_routed = bool(router.routers) and not _is_named() and alias == _routed()

    @cached_property
    def alias(self) -> str:
        if not self._is_routed:
            return self._first
        with ThreadPoolExecutor(1) as outside_any_request:
            answer = outside_any_request.submit(Context().run, _routed)
        if error := answer.exception():
            raise StoreError(
                f"outside a request, as in a replayer, the database routers raise "
                f"{describe(error)}. {_ADVICE}"
            )
        return answer.result()

    def __str__(self) -> str:
        return f"the database {vars(self).get('alias', self._first)!r}"

    def check_caller(self) -> None:
        """Refuse a call that would miss its caller's transaction and be replayed for no tenant."""
        if self._is_routed and (routed := _routed()) != self.alias:
            raise StoreError(
                f"the database routers choose {routed!r} for this caller, where no replayer would "
                f"look. {_ADVICE}"
            )


def _routed() -> str:
    return router.db_for_write(apps.get_model("cb_django.CircuitBreaker"))


def _is_named() -> bool:
    given = getattr(settings, "CIRCUIT_BREAKERS", None) or {}
    return any(str(key).strip().lower() == "database" and given[key] is not None for key in given)
