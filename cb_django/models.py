"""The ORM store's tables. Change them through `breakers.control`, never directly.

Rows are keyed by a hash of their names: MySQL's usual collations would take "pay" and "páy" for
one name. Times are seconds since 1970 on the database's clock.

`cb_core.stores.database.schema` makes the same tables without Django, so change both together.
"""

from typing import Any

from django.db import models
from django.db.models.signals import pre_save
from django.dispatch import receiver

from cb_core.features.parking.records import DEAD, Notes
from cb_core.fleet.records import BREAKER


class _WithoutPermissions(models.Model):
    class Meta:
        abstract = True
        default_permissions = ()


class Head(_WithoutPermissions):
    """The store's revision, in one row. A writer locks it, so revisions follow commit order."""

    id = models.PositiveSmallIntegerField(primary_key=True)
    epoch = models.CharField(max_length=32)  # The revision's marks.
    counter = models.BigIntegerField()
    format = models.PositiveSmallIntegerField()


class Record(_WithoutPermissions):
    key = models.CharField(primary_key=True, max_length=64)
    kind = models.CharField(max_length=32)
    name = models.CharField(max_length=200)
    data = models.TextField(null=True)  # JSON; null is a tombstone.
    version = models.BigIntegerField(db_index=True)
    expires = models.FloatField(null=True)

    def __str__(self) -> str:
        return self.name


class BreakerManager(models.Manager["CircuitBreaker"]):
    def get_queryset(self) -> "models.QuerySet[CircuitBreaker]":
        return super().get_queryset().filter(kind=BREAKER, data__isnull=False)


class CircuitBreaker(Record):
    """A breaker that code has declared or an operator has named. It carries the permissions."""

    objects = BreakerManager()

    class Meta:
        proxy = True
        permissions = [("inject_faults", "Can inject faults into calls")]


class Report(_WithoutPermissions):
    key = models.CharField(primary_key=True, max_length=64)
    name_key = models.CharField(max_length=64, db_index=True)
    name = models.CharField(max_length=200)
    worker = models.TextField()
    data = models.TextField()
    expires = models.FloatField()


class JournalEntry(_WithoutPermissions):
    position = models.BigAutoField(primary_key=True)
    id = models.CharField(max_length=32, unique=True)
    name_key = models.CharField(max_length=64, db_index=True)
    name = models.CharField(max_length=200)
    at = models.FloatField()
    audit = models.BooleanField()
    data = models.TextField()


class Page(_WithoutPermissions):
    """A part of the history, such as one breaker's counts for one hour."""

    key = models.CharField(primary_key=True, max_length=64)
    shelf = models.CharField(max_length=32, db_index=True)  # Its partition.
    name = models.TextField()
    data = models.TextField()
    expires = models.FloatField()


class ParkedCall(models.Model):
    key = models.CharField(primary_key=True, max_length=32)
    name_key = models.CharField(max_length=64)
    name = models.CharField(max_length=200)
    state = models.CharField(max_length=16)
    place = models.CharField(max_length=32)  # Migration 0004 gives it a binary collation.
    parked_at = models.FloatField()
    version = models.BigIntegerField()
    notes = models.TextField()
    payload = models.TextField()
    order_key = models.CharField(max_length=32, default="", db_default="")
    turn = models.BigIntegerField(default=0, db_default=0)

    class Meta:
        default_permissions = ()
        permissions = [("view_parked_arguments", "Can view the arguments of parked calls")]
        indexes = [
            models.Index(fields=["name_key", "state", "place"], name="cb_django_parked_order"),
            models.Index(fields=["order_key", "turn"], name="cb_django_parked_line"),
        ]


@receiver(pre_save, sender=ParkedCall)
def _hold_a_loaded_call(instance: ParkedCall, raw: bool, **kwargs: Any) -> None:
    """The database that a dump came from will deliver its calls, and a copy must not do so too."""
    if raw and instance.state != DEAD:
        problem = "It was copied here by loaddata. Requeue it if it is to be delivered from here."
        old = Notes.read(instance.notes)
        instance.state, instance.order_key = DEAD, ""
        instance.notes = Notes(old.errors, old.attempts, problem=problem).write()
