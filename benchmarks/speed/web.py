"""Whole requests on loopback, to one gunicorn worker that does as little as it can."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import requests

from benchmarks.speed.peers import peers
from benchmarks.speed.turns import FLOOR, OURS, Rounds, race
from cb_core import Registry
from cb_core.outgoing.requests import DEFAULT_TIMEOUT
from cb_core.registry.base import BaseRegistry

ROUNDS, REQUESTS = 750, 10  # With fewer rounds, the noise is as large as the limit.


@contextmanager
def server(folder: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [f"-bfd://{listener.fileno()}", "--no-control-socket", "--log-level=warning"]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "benchmarks.speed.apps"],
            pass_fds=[listener.fileno()],
            env={**os.environ, "BENCHMARK_FOLDER": str(folder)},
        ) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.terminate()


def _repeat(request: Callable[[], int], count: int) -> None:
    for _ in range(count):
        if (status := request()) != 200:
            raise AssertionError(f"the server answered {status}")


def _race(requesters: dict[str, Callable[[], int]]) -> Rounds:
    batches = {name: partial(_repeat, request) for name, request in requesters.items()}
    return race(batches, ROUNDS, lambda _: REQUESTS)


def adapter(breakers: BaseRegistry, port: int) -> Rounds:
    """A peer has a decorator around the same `get`. Nobody looks for a proxy, which is slow."""

    def get(session: requests.Session) -> int:
        return session.get(f"http://127.0.0.1:{port}/", timeout=DEFAULT_TIMEOUT).status_code

    with requests.Session() as plain, requests.Session() as ours:
        plain.trust_env = ours.trust_env = False
        ours.mount("http://", breakers.adapter())
        wrapped = {name: peer.decorate(get) for name, peer in peers(Registry(), "get").items()}
        requesters: dict[str, Callable[[], int]] = {
            name: partial(fn, plain) for name, fn in wrapped.items()
        }
        return _race(requesters | {FLOOR: partial(get, plain), OURS: partial(get, ours)})


def framework(kind: str, port: int, names: Iterable[str]) -> Rounds:
    def get(name: str) -> int:
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", f"/page?{kind}={name.replace(' ', '+')}")
        with connection.getresponse() as response:
            response.read()
        connection.close()
        return response.status

    return _race({name: partial(get, name) for name in names})
