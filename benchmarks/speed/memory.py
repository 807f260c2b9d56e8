"""What breakers hold, by `tracemalloc`, with a SQLite store attached."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import requests
from requests.adapters import BaseAdapter

from benchmarks.speed.calls import work
from cb_core import Registry

BREAKERS, CALLS, CAP = 1000, 500_000, 100


class Answering(BaseAdapter):
    def send(
        self, request: requests.PreparedRequest, *_: object, **__: object
    ) -> requests.Response:
        response = requests.Response()
        response.status_code, response._content = 200, b""
        return response

    def close(self) -> None:
        pass


@contextmanager
def _traced(path: Path) -> Iterator[tuple[Registry, Callable[[], int]]]:
    """Give a registry, and the bytes held once it has told the store everything."""

    def held() -> int:
        breakers.close()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with closing(Registry(f"sqlite:///{path}", max_breakers=CAP, max_store_wait=5)) as breakers:
        breakers.get("first").call(time.time)
        breakers.close()
        tracemalloc.start()
        try:
            yield breakers, held
        finally:
            tracemalloc.stop()


def per_idle_breaker(folder: Path) -> float:
    """Each has a decorated function, and has made a call."""
    with _traced(folder / "idle.db") as (breakers, held):
        before = held()
        functions = [breakers.protect(f"breaker {n}")(work) for n in range(BREAKERS)]
        for function in functions:
            function(0)
        return (held() - before) / BREAKERS


def after_calls(folder: Path) -> tuple[int, int]:
    with _traced(folder / "calls.db") as (breakers, held):
        # A window of one second is full after the first part, as a long one would be in time.
        function = breakers.protect("busy", window=1)(work)

        def call(count: int) -> int:
            for _ in range(count):
                function(0)
            return held()

        return call(CALLS), call(9 * CALLS)


def after_hosts(folder: Path) -> tuple[int, int]:
    with _traced(folder / "hosts.db") as (breakers, held):
        adapter = breakers.adapter(inner=Answering())

        def visit(hosts: range) -> int:
            for number in hosts:
                adapter.send(requests.Request("GET", f"http://host{number:06}.test/").prepare())
            return held()

        return visit(range(10 * CAP)), visit(range(10 * CAP, 100 * CAP))
