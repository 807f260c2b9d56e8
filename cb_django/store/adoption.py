"""Let `migrate` adopt the tables that a `postgresql://` or `mysql://` store has made."""

from contextlib import nullcontext

from django.db import DatabaseError, migrations, transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import ProjectState

from cb_core.stores.database import schema
from cb_core.stores.sql import Tables
from cb_core.stores.sql_connection import CLOCKS


class AdoptingMigration(migrations.Migration):
    """If something that it makes is there already, it makes only what is missing.

    It finds that out by trying, since a worker may be making the tables at this moment.
    """

    def apply(
        self,
        project_state: ProjectState,
        schema_editor: BaseDatabaseSchemaEditor,
        collect_sql: bool = False,
    ) -> ProjectState:
        connection = schema_editor.connection
        if collect_sql or connection.vendor not in ("postgresql", "mysql"):
            return super().apply(project_state, schema_editor, collect_sql)
        can_undo = schema_editor.atomic_migration
        try:
            with transaction.atomic(connection.alias) if can_undo else nullcontext():
                state = super().apply(project_state.clone(), schema_editor)
                while schema_editor.deferred_sql:  # The indexes, which would be made later.
                    schema_editor.execute(schema_editor.deferred_sql.pop(0), None)
                return state
        except DatabaseError as error:
            if not schema.already_exists(error):
                raise
        schema_editor.deferred_sql.clear()
        with connection.cursor() as cursor:
            tables = Tables(cursor, connection.vendor, CLOCKS[connection.vendor])
            schema.take_steps(tables, schema.missing_steps(tables))
        return self.mutate_state(project_state, preserve=False)
