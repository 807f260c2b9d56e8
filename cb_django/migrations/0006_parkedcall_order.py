from django.db import migrations, models

from cb_django.store.adoption import AdoptingMigration


class Migration(AdoptingMigration):
    dependencies = [("cb_django", "0005_inject_faults")]

    operations = [
        migrations.AddField(
            model_name="parkedcall",
            name="order_key",
            field=models.CharField(db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="parkedcall",
            name="turn",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddIndex(
            model_name="parkedcall",
            index=models.Index(fields=["order_key", "turn"], name="cb_django_parked_line"),
        ),
    ]
