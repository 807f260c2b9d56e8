"""Choose the one database that every worker and replayer uses, whatever request it is serving."""

import threading
from contextvars import Context
from functools import cached_property

from django.apps import apps
from django.db import router

from cb_core.errors import StoreError
from cb_core.util.text import type_and_text

_ADVICE = (
    "Set CIRCUIT_BREAKERS['DATABASE'] to one alias, and pass the tenant in the call's arguments"
)


class Database:
    """The named alias, or else the routers' choice. A router may answer by the request's tenant."""

    def __init__(self, named: str | None) -> None:
        self._named = named

    @cached_property
    def alias(self) -> str:
        if self._named or not router.routers:
            return self._named or _routed()
        answers: list[str | Exception] = []

        def ask() -> None:
            try:
                answers.append(Context().run(_routed))
            except Exception as error:
                answers.append(error)

        outside_any_request = threading.Thread(target=ask)
        outside_any_request.start()
        outside_any_request.join()
        if isinstance(answers[0], Exception):
            raise StoreError(
                f"outside a request, as in a replayer, the database routers raise "
                f"{type_and_text(answers[0])}. {_ADVICE}"
            )
        return answers[0]

    def __str__(self) -> str:
        return f"the database {self._named or vars(self).get('alias', 'default')!r}"

    def check_caller(self) -> None:
        """Refuse a call that would miss its caller's transaction and be replayed for no tenant."""
        if not self._named and router.routers and (routed := _routed()) != self.alias:
            raise StoreError(
                f"the database routers choose {routed!r} for this caller, where no replayer would "
                f"look. {_ADVICE}"
            )


def _routed() -> str:
    return router.db_for_write(apps.get_model("cb_django.CircuitBreaker"))
