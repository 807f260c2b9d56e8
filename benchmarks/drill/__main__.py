"""Print the drill's table. It exits with 1 if Breakerboard misses a target."""

import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from math import inf
from typing import NamedTuple

from benchmarks.drill import contenders, faults
from benchmarks.drill.contenders import Contender
from benchmarks.stores import Running, running


class Column(NamedTuple):
    title: str
    measure: Callable[[Contender, Running], float]
    show: Callable[[float], str]
    least: float
    most: float


def _seconds(value: float) -> str:
    return f"over {faults.HANGS_AFTER:g} s" if value == inf else f"{value:.3f} s"


COLUMNS = [
    Column("dead: calls", faults.dead_dependency, str, 0, 12),
    Column("probes", faults.end_of_cool_down, str, 1, 1),
    Column("sick: refused", faults.sick_worker, "{:.0%}".format, 0, 0),
    Column("frozen: running", partial(faults.frozen_store, warm=faults.WORKERS), _seconds, 0, 0.25),
    Column("frozen: new", faults.frozen_store, _seconds, 0, 2),
]
ROWS: list[tuple[str, Contender, str]] = [
    (f"circuitbreaker {version('circuitbreaker')}, per process", contenders.per_process, "redis"),
    (f"pybreaker {version('pybreaker')}, Redis", contenders.pybreaker_on_redis, "redis"),
    (f"interlock-cb {version('interlock-cb')}, Redis", contenders.interlock_on_redis, "redis"),
    ("breakerboard, SQLite file", contenders.ours, "sqlite"),
    ("breakerboard, ORM on SQLite", contenders.ours, "django-sqlite"),
    ("breakerboard, ORM on PostgreSQL", contenders.ours, "postgresql"),
    ("breakerboard, ORM on MariaDB", contenders.ours, "mariadb"),
    ("breakerboard, postgresql://", contenders.ours, "url-postgresql"),
    ("breakerboard, through PgBouncer", contenders.ours, "url-pgbouncer"),
    ("breakerboard, mysql:// on MariaDB", contenders.ours, "url-mariadb"),
    ("breakerboard, Redis", contenders.ours, "redis"),
]


def _print_row(label: str, cells: list[str]) -> None:
    print(f"{label:36}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def main() -> int:
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {faults.WORKERS} workers")
    _print_row("", [column.title for column in COLUMNS])
    missed = []
    for label, contender, kind in ROWS:
        cells = []
        for column in COLUMNS:
            with running(kind) as store:
                value = column.measure(contender, store)
            cells.append(column.show(value))
            if contender is contenders.ours and not column.least <= value <= column.most:
                missed.append(f"{label} ({column.title})")
        _print_row(label, cells)
    _print_row("breakerboard's limit", [column.show(column.most) for column in COLUMNS])
    if missed:
        print(f"Missed: {'; '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
