"""Sort parked calls by the bytes of their place, and let them hold any breaker's name.

A place is hexadecimal, and a Danish collation puts "aa" after "z". Each kind of database has its
own name for a binary collation, so the model cannot declare it. SQLite's is binary already.
"""

from typing import Any

from django.db import migrations

STATEMENTS = {
    "postgresql": 'ALTER TABLE cb_django_parkedcall ALTER place TYPE varchar(32) COLLATE "C"',
    "mysql": "ALTER TABLE cb_django_parkedcall "
    "MODIFY place varchar(32) CHARACTER SET ascii COLLATE ascii_bin NOT NULL, "
    "MODIFY name varchar(200) CHARACTER SET utf8mb4 NOT NULL",
}


def set_collation(apps: Any, editor: Any) -> None:
    if statement := STATEMENTS.get(editor.connection.vendor):
        editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("cb_django", "0003_parkedcall")]

    operations = [
        migrations.RunPython(
            set_collation,
            migrations.RunPython.noop,
            atomic=False,
            hints={"model_name": "parkedcall"},
        )
    ]
