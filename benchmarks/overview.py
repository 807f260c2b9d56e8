"""Time the admin's overview of 1,000 breakers with 30 days of history, beside a stock admin list.

It exits with 1 if the overview takes over three times as long as a list of as many rows.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import django
from django.conf import settings
from django.core.management import call_command
from django.db.backends.utils import CursorWrapper
from django.test import Client
from django.urls import path

from cb_core import Registry
from cb_core.circuit.counts import Counts, histogram_of
from cb_core.features.history import layout
from cb_core.fleet import codec
from cb_core.stores.base import Page
from cb_django import breakers
from cb_django.store import OrmStore
from cb_django.store.connection import ALIAS
from tests.django import settings as base

NAMES = [f"service-{number:04}" for number in range(1000)]
WORKERS = 2  # Each calls every breaker, and meets a failure in one of twenty.
ROUNDS = 15
OURS, STOCK = "/admin/cb_django/circuitbreaker/", "/admin/auth/user/"

urlpatterns: list[Any] = []


def set_up(folder: Path) -> Client:
    kept = ("SECRET_KEY", "STATIC_URL", "TEMPLATES", "INSTALLED_APPS", "MIDDLEWARE")
    settings.configure(
        **{key: getattr(base, key) for key in kept},
        ALLOWED_HOSTS=["testserver"],
        CIRCUIT_BREAKERS={"DEFAULTS": {"window": "1h"}, "SYNC_INTERVAL": 60},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
        ROOT_URLCONF=__name__,
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.auth.models import User

    urlpatterns.append(path("admin/", admin.site.urls))
    admin.site.get_model_admin(User).list_max_show_all = len(NAMES)  # type: ignore[misc]
    call_command("migrate", verbosity=0)
    User.objects.bulk_create(User(username=name, email=f"{name}@example.com") for name in NAMES[1:])
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    return client


def fill_history() -> None:
    """Write the pages that 30 days of steady calls leave."""
    store, now, dice, totals = OrmStore(), time.time(), random.Random(1), layout.Totals()
    durations = [0.05 * dice.lognormvariate(0, 0.5) for _ in range(200)]
    totals.add(Counts(calls=200, failures=1, seconds=sum(durations)), histogram_of(durations))
    data = json.dumps(codec.write(totals))
    for tier in layout.TIERS:
        steps = min(tier.steps_kept, 30 * layout.DAY // tier.step)
        for number in range(tier.number(now) - steps, tier.number(now)):
            store.write_pages(
                [Page(tier.partition(number), n, data, tier.expires(number)) for n in NAMES]
            )
    minutes = [(int(now // 60) - ago, 199, 1) for ago in range(layout.SPARK_MINUTES)]
    spark = json.dumps({"minutes": minutes})
    store.write_pages([Page(layout.SPARKS, name, spark, now + layout.DAY) for name in NAMES])


def make_calls() -> None:
    for number in range(WORKERS):
        worker = Registry(OrmStore(), service=f"caller-{number}", defaults={"window": "1h"})
        for name in NAMES:
            for _ in range(20):
                worker.get(name).call(int)
        for name in NAMES[::20]:
            worker.get(name).acquire().failure("it did not answer")
        worker.close()


def milliseconds(client: Client, url: str, rows: int) -> float:
    started = time.perf_counter()
    page = client.get(url).content
    took = time.perf_counter() - started
    if page.count(b'name="_selected_action"') != rows:
        raise RuntimeError(f"{url} does not show {rows} rows")
    return took * 1000


def queries(client: Client, url: str) -> int:
    """Count the statements on the store's connection, which no query log of Django's sees."""
    wrapper: Any = CursorWrapper
    with patch.object(wrapper, "_execute", autospec=True, side_effect=wrapper._execute) as execute:
        client.get(url)
    return sum(call.args[0].db.alias == ALIAS for call in execute.call_args_list)


def main(folder: Path) -> int:
    client = set_up(folder)
    fill_history()
    make_calls()
    print(
        f"{len(NAMES):,} breakers, {WORKERS} workers, the ORM on SQLite; medians of {ROUNDS} rounds"
    )
    worst = 0.0
    for rows, query in [(100, ""), (1000, "?all=1")]:
        milliseconds(client, OURS + query, rows)
        rounds = [
            [milliseconds(client, url + query, rows) for url in (OURS, STOCK)]
            for _ in range(ROUNDS)
        ]
        ours, stock = map(statistics.median, zip(*rounds, strict=True))
        worst = max(worst, ours / stock)
        print(
            f"{rows:5} rows: overview {ours:4.0f} ms, {queries(client, OURS + query)} queries; "
            f"stock list {stock:4.0f} ms; ratio {ours / stock:.2f}"
        )
    breakers.close()
    return int(worst > 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
