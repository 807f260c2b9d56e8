"""Keep Alembic's autogenerate, and so Flask-Migrate's, from dropping the store's tables.

It drops every table that the application has no model for, and these may hold parked calls.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt


@cache  # Once.
def spare_our_tables() -> None:
    wrapt.register_post_import_hook(_add_comparator, "alembic.autogenerate")


def _add_comparator(autogenerate: ModuleType) -> None:
    # Before version 1.18, comparators have no priority, and a later one runs later.
    priorities = getattr(import_module("alembic.util"), "DispatchPriority", None)
    order = {"priority": priorities.LAST} if priorities else {}
    autogenerate.comparators.dispatch_for("schema", **order)(_leave_out_ours)


def _leave_out_ours(context: object, changes: Any, schemas: object) -> None:
    changes.ops = [
        change
        for change in changes.ops
        if not getattr(change, "table_name", "").startswith("cb_django_")
    ]
