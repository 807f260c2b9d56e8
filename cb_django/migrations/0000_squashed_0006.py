"""The first six migrations as one, for a database that has none of them but may have the tables.

Its number keeps `migrate cb_django 0001` from being ambiguous.
"""

from importlib import import_module

from cb_django.store.adoption import AdoptingMigration

NAMES = [
    "0001_initial",
    "0002_page",
    "0003_parkedcall",
    "0004_parkedcall_collation",
    "0005_inject_faults",
    "0006_parkedcall_order",
]


class Migration(AdoptingMigration):
    initial = True

    replaces = [("cb_django", name) for name in NAMES]

    operations = [
        operation
        for name in NAMES
        for operation in import_module(f"cb_django.migrations.{name}").Migration.operations
    ]
