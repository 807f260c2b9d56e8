"""What a pattern adds to one command on loopback, for each driver. It exits with 1 on a miss.

The floor has no hook on the driver at all. A command in a WSGI request also writes the scoreboard.
"""

import logging
import smtplib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path

import django
import pymysql
import redis
import sqlalchemy
from django.conf import settings
from django.db import connections

from cb_core import Registry
from cb_core.calls.runs import Run
from cb_core.guards import worker_share
from cb_core.incoming import workers
from cb_core.worker.callers import VIEW
from tests.e2e.hosts import mail_server
from tests.support import servers

MOST, ROUNDS, BATCH_SECONDS = 0.1, 60, 0.02
EVERY_SERVER: dict[str, object] = {f"{s}://*": {} for s in ("redis", "postgresql", "mysql", "smtp")}
Command = Callable[[], object]


def commands(stack: ExitStack, folder: Path) -> dict[str, Command]:
    enter = stack.enter_context
    cache = enter(redis.Redis.from_url(enter(servers.redis_server()).url))
    postgresql, mariadb = enter(servers.postgresql()), enter(servers.mariadb())
    mail_port = enter(mail_server(folder)).port
    settings.configure(
        INSTALLED_APPS=["cb_django"],
        DATABASES={"default": postgresql.database, "mariadb": mariadb.database},
    )
    pymysql.install_as_MySQLdb()
    django.setup()

    def in_django(alias: str) -> Command:
        def command() -> None:
            with connections[alias].cursor() as cursor:
                cursor.execute("SELECT 1")
                cursor.fetchall()

        return command

    def in_sqlalchemy(url: str) -> Command:
        engine, statement = sqlalchemy.create_engine(url), sqlalchemy.text("SELECT 1")

        def command() -> None:
            with engine.connect() as connection:
                connection.scalar(statement)

        return command

    def send_mail() -> None:
        with smtplib.SMTP("127.0.0.1", mail_port, "localhost") as client:
            client.sendmail("a@example.invalid", "b@example.invalid", "Subject: Hello\n\nHello")

    return {
        "redis-py": lambda: cache.get("key"),
        "SQLAlchemy, PostgreSQL": in_sqlalchemy(
            f"postgresql+psycopg://test@127.0.0.1:{postgresql.port}/postgres"
        ),
        "SQLAlchemy, MariaDB": in_sqlalchemy(f"mysql+pymysql://root@127.0.0.1:{mariadb.port}/shop"),
        "Django, PostgreSQL": in_django("default"),
        "Django, MariaDB": in_django("mariadb"),
        "smtplib": send_mail,
    }


def seconds_each(command: Command) -> float:
    for _ in range(5):
        command()
    count, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < BATCH_SECONDS:
        command()
        count += 1
    return took / count


def race(breakers: Registry, command: Command) -> tuple[float, float]:
    """Return the floor's seconds, and the share that the pattern adds."""
    rounds = []
    for number in range(ROUNDS):
        times = {}
        for is_hooked in (True, False) if number % 2 else (False, True):
            for connection in connections.all(initialized_only=True):
                connection.execute_wrappers.clear()  # Ours stays after its pattern has gone.
            with breakers.instrument(EVERY_SERVER) if is_hooked else nullcontext():
                times[is_hooked] = seconds_each(command)
        rounds.append((times[False], times[True] / times[False] - 1))
    floors, shares = zip(*rounds, strict=True)
    return statistics.median(floors), statistics.median(shares)


def main(folder: Path) -> bool:
    logging.disable(logging.WARNING)
    misses = 0
    with ExitStack() as stack:
        found, breakers = commands(stack, folder), Registry(f"sqlite:///{folder}/breakers.db")
        stack.callback(breakers.close)
        for place in ("outside a request", "in a WSGI request"):
            for name, command in found.items():
                floor, added = race(breakers, command)
                misses += added > MOST
                verdict = "met" if added <= MOST else "MISSED"
                print(f"{name}, {place}: {floor * 1e6:.0f} µs, and {added:.1%} more: {verdict}")
            workers.begin_request({})
            Run(VIEW, lambda: "page")
        if not worker_share.any_seat or not all(s.calls for s in breakers.control.statuses()):
            raise AssertionError("no command was counted")
    return bool(misses)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
