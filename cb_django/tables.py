"""What the ORM's two stores share: their rows' keys, and the advice to migrate."""

import hashlib

from django.apps import apps
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from cb_core import StoreError


def hashed(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def lacks_table(connection: BaseDatabaseWrapper, model: str) -> bool:
    if connection.connection is None:
        return False
    table = apps.get_model("cb_django", model)._meta.db_table
    try:
        return table not in connection.introspection.table_names()
    except Error:
        return False


def unmigrated(alias: str) -> StoreError:
    flag = "" if alias == "default" else f" cb_django --database {alias}"
    return StoreError(f"its tables are missing; run `python manage.py migrate{flag}`")
