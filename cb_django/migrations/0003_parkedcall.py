from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("cb_django", "0002_page")]

    operations = [
        migrations.CreateModel(
            name="ParkedCall",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("name_key", models.CharField(max_length=64)),
                ("name", models.CharField(max_length=200)),
                ("state", models.CharField(max_length=16)),
                ("place", models.CharField(max_length=32)),
                ("parked_at", models.FloatField()),
                ("version", models.BigIntegerField()),
                ("notes", models.TextField()),
                ("payload", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "permissions": [
                    ("view_parked_arguments", "Can view the arguments of parked calls")
                ],
                "indexes": [
                    models.Index(
                        fields=["name_key", "state", "place"], name="cb_django_parked_order"
                    )
                ],
            },
        ),
    ]
