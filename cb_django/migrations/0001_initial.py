from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Head",
            fields=[
                ("id", models.PositiveSmallIntegerField(primary_key=True, serialize=False)),
                ("epoch", models.CharField(max_length=32)),
                ("counter", models.BigIntegerField()),
                ("format", models.PositiveSmallIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="JournalEntry",
            fields=[
                ("position", models.BigAutoField(primary_key=True, serialize=False)),
                ("id", models.CharField(max_length=32, unique=True)),
                ("name_key", models.CharField(db_index=True, max_length=64)),
                ("name", models.CharField(max_length=200)),
                ("at", models.FloatField()),
                ("audit", models.BooleanField()),
                ("data", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Record",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=32)),
                ("name", models.CharField(max_length=200)),
                ("data", models.TextField(null=True)),
                ("version", models.BigIntegerField(db_index=True)),
                ("expires", models.FloatField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Report",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("name_key", models.CharField(db_index=True, max_length=64)),
                ("name", models.CharField(max_length=200)),
                ("worker", models.TextField()),
                ("data", models.TextField()),
                ("expires", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="CircuitBreaker",
            fields=[],
            options={
                "proxy": True,
                "indexes": [],
                "constraints": [],
            },
            bases=("cb_django.record",),
        ),
    ]
