"""Make a timeout's thread look like the caller's, except for its connections."""

from contextlib import suppress
from contextvars import copy_context

from asgiref.sync import _restore_context
from django.core.cache import caches
from django.db import connections

from cb_core.guards import pool


def install() -> None:
    pool.preparations.append(_take_over)
    # No request ends on that thread to close them.
    pool.cleanups += [connections.close_all, caches.close_all]


def _take_over() -> None:
    # The language, the time zone and the URLconf are in the context, but asgiref hides them from
    # another thread until it has moved them there.
    _restore_context(copy_context())
    # An abandoned call runs beside its caller, and a cache's client may not be thread-safe.
    for alias in caches:
        with suppress(AttributeError):
            del caches[alias]
