from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("cb_django", "0004_parkedcall_collation")]

    operations = [
        migrations.AlterModelOptions(
            name="circuitbreaker",
            options={"permissions": [("inject_faults", "Can inject faults into calls")]},
        )
    ]
