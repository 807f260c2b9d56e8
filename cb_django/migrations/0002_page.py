from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("cb_django", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="Page",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("shelf", models.CharField(db_index=True, max_length=32)),
                ("name", models.TextField()),
                ("data", models.TextField()),
                ("expires", models.FloatField()),
            ],
            options={"default_permissions": ()},
        ),
    ]
