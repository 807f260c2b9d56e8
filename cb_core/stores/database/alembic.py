"""Keep Alembic's autogenerate, and so Flask-Migrate's, from dropping the store's tables.

It drops every table that the application has no model for, and these may hold parked calls.
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any


def spare_our_tables() -> None:
    """Alembic's commands are loaded before the application that they load."""
    if "alembic" in sys.modules:
        _add_comparator()


@cache  # Once.
def _add_comparator() -> None:
    # Before version 1.18, comparators have no priority, and a later one runs later.
    priorities = getattr(import_module("alembic.util"), "DispatchPriority", None)
    order = {"priority": priorities.LAST} if priorities else {}
    comparators = import_module("alembic.autogenerate").comparators
    comparators.dispatch_for("schema", **order)(_leave_out_ours)


def _leave_out_ours(context: object, changes: Any, schemas: object) -> None:
    changes.ops = [
        change
        for change in changes.ops
        if not getattr(change, "table_name", "").startswith("cb_django_")
    ]
