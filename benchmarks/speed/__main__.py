"""Run every scene, or those named, with Django's ORM store attached and the history on.

Our times include the folding of the buffer and whatever the sync thread does meanwhile. It exits
with 1 if a figure misses what it must reach.
"""

import logging
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import django
from django.conf import settings
from django.core.management import call_command

from benchmarks.speed import calls, clients, imports, memory, web, workers
from benchmarks.speed.peers import peers
from benchmarks.speed.turns import FLOOR, OURS, RECORDED, UNRECORDED, Rounds, noise, ratio
from cb_core import Registry
from cb_django import breakers

FASTEST = "circuitbreaker"
FLAT = 1.1  # Times the memory, and
SLACK = 20_000  # bytes besides: a few more minutes or buckets of history.


class Figure(NamedTuple):
    what: str
    value: float
    must: float | None
    aim: float | None
    form: str = "{:.2f}"

    def __str__(self) -> str:
        verdicts = [
            f"{word} {self.form.format(limit)}: {'met' if self.value <= limit else 'MISSED'}"
            for word, limit in (("must reach", self.must), ("aim", self.aim))
            if limit is not None
        ]
        return f"  {self.what}: {self.form.format(self.value)}   {'; '.join(verdicts)}"


def show(scene: str, times: Rounds) -> None:
    medians = sorted((statistics.median(each), name) for name, each in times.items())
    print(f"\n{scene}, ns: " + ", ".join(f"{name} {took:,.0f}" for took, name in medians))


def against(peer: str, times: Rounds, must: float, aim: float) -> Figure:
    return Figure(f"of {peer}'s time", ratio(times, OURS, peer), must, aim)


def call_figures() -> Iterator[Figure]:
    for scene, peer, must, aim in [
        (calls.decorator, FASTEST, 0.75, 0.5),
        (calls.threads, FASTEST, 0.75, 0.5),
        (calls.refused, FASTEST, 1.0, 0.7),
        (calls.failing, FASTEST, 2.5, 1.5),
        (calls.coroutine, FASTEST, 1.0, 0.75),
        (calls.block, "purgatory", 3.0, 1.5),  # The fastest whose block refuses when it is open.
    ]:
        show(scene.__name__, times := calls.run(breakers, scene))
        yield against(peer, times, must, aim)
    show("quiet", times := calls.quiet(breakers))
    yield against(FASTEST, times, 2.0, 1.0)


def import_figures() -> Iterator[Figure]:
    show("import", times := imports.run())
    yield against(FASTEST, times, 2.0, 1.3)


def worker_figures(folder: Path) -> Iterator[Figure]:
    print("\nworkers")
    share = workers.cpu_share(Path(tempfile.mkdtemp(dir=folder)))
    yield Figure("of a core, for 100 breakers called once a second", share, 0.03, 0.01, "{:.1%}")
    slowest = workers.slowest_call() * 1e3
    yield Figure("the slowest call, with 1,000 breakers in memory", slowest, 20, None, "{:.0f} ms")


def web_figures(folder: Path) -> Iterator[Figure]:
    with web.server(folder) as port:
        show("adapter", times := web.adapter(breakers, port))
        yield Figure("added", ratio(times, OURS, FLOOR) - 1, None, None, "{:.1%}")
        for scene in ("django", "flask"):
            show(scene, times := web.framework(scene, port, peers(Registry(), "view")))
            yield Figure("added", ratio(times, OURS, FLOOR) - 1, 0.05, 0.02, "{:.1%}")
            show(scene, times := web.framework(scene, port, (RECORDED, UNRECORDED)))
            added = ratio(times, RECORDED, UNRECORDED) - 1
            yield Figure("added by the exposure, with no calls", added, 0.01, None, "{:.1%}")
    status = breakers.control.status("django page")
    if not (status and status.calls):
        raise AssertionError("the middleware counted no request")


def client_figures() -> Iterator[Figure]:
    """Ours may take longer than the peer only by the run's noise."""
    with clients.keep_alive_server() as url:
        for scene in clients.SCENES:
            times = clients.run(scene, breakers, url)
            show(f"{scene}, {len(times[FLOOR])} rounds", times)
            for who in (OURS, clients.HOOKED, clients.PEER):
                if who in times:
                    yield Figure(f"{who} adds", ratio(times, who, FLOOR) - 1, None, None, "{:.1%}")
            if clients.PEER in times:
                limit = noise(times, clients.TWIN, clients.PEER)
                for who in (OURS, clients.HOOKED):
                    over = ratio(times, who, clients.PEER) - 1
                    yield Figure(f"{who} against {clients.PEER}", over, limit, None, "{:+.1%}")
    if not any(status.calls for status in breakers.control.statuses()):
        raise AssertionError("no request was counted")


def memory_figures(folder: Path) -> Iterator[Figure]:
    print("\nmemory")
    yield Figure("for an idle breaker", memory.per_idle_breaker(folder) / 1000, 10, 4, "{:.1f} KB")
    for what, measure in (("calls", memory.after_calls), ("hosts", memory.after_hosts)):
        first, then = measure(folder)
        what = f"after ten times the {what}, from {first / 1000:.0f} KB"
        yield Figure(what, then / 1000, (FLAT * first + SLACK) / 1000, None, "{:.0f} KB")


def main(folder: Path, wanted: list[str]) -> int:
    logging.disable(logging.WARNING)
    settings.configure(
        INSTALLED_APPS=["cb_django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
    )
    django.setup()
    call_command("migrate", verbosity=0)
    names = [name for name in peers(Registry(), "any") if name not in (FLOOR, OURS)]
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(", ".join(f"{name} {version(name)}" for name in names))

    parts = {
        "calls": call_figures(),
        "import": import_figures(),
        "workers": worker_figures(folder),
        "web": web_figures(folder),
        "clients": client_figures(),
        "memory": memory_figures(folder),
    }
    misses = 0
    for part in wanted or [name for name in parts if name != "clients"]:  # See `make clients`.
        for figure in parts[part]:
            print(figure, flush=True)
            misses += figure.must is not None and figure.value > figure.must
        breakers.close()
    print(f"\n{misses} figure(s) miss what they must reach.")
    return bool(misses)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary), sys.argv[1:]))
