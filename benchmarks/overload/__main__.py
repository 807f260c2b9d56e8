"""Print the share of the possible that is served, and exit with 1 if adaptive control's is low."""

import asyncio
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from os import environ
from typing import NamedTuple

MUST = 80
WORKERS, RATE, LATENCY = 16, 20.0, 0.1
BEFORE, DURING, AFTER = 25.0, 60.0, 60.0
PATIENCE = 5.0  # Of a visitor.


class Incident(NamedTuple):
    title: str
    slots: int  # Of the dependency, during it. It usually has four.
    latency: float
    timeout: float
    other_pages: int  # For each that calls it.

    @property
    def possible(self) -> float:
        """Calls a second."""
        return min(RATE, min(self.slots, WORKERS - 1) / self.latency)


INCIDENTS = [
    Incident("It loses most of its capacity", 1, 1.25 * LATENCY, 1.0, 0),
    Incident("It gets 40 times slower", 1000, 40 * LATENCY, 30.0, 2),
]


class Dependency:
    """It serves its queue in order, also for callers who have left."""

    def __init__(self, incident: Incident) -> None:
        self._incident, self._busy, self._freed = incident, 0, asyncio.Condition()
        self._turn, self._draw = asyncio.Lock(), random.Random(1)
        self.began = time.monotonic()

    @property
    def _is_on(self) -> bool:
        return 0 <= time.monotonic() - self.began - BEFORE < DURING

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        async with self._turn, self._freed:
            await self._freed.wait_for(
                lambda: self._busy < (self._incident.slots if self._is_on else 4)
            )
            self._busy += 1
        latency = self._incident.latency if self._is_on else LATENCY
        await asyncio.sleep(latency * self._draw.uniform(0.7, 1.3))
        async with self._freed:
            self._busy -= 1
            self._freed.notify()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()


async def visit(port: int, path: str, patience: float = PATIENCE) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(patience):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(f"GET {path} HTTP/1.1\r\nHost: site\r\n\r\n".encode())
                return b" 200 " in await reader.readline()
            finally:
                writer.close()
    return False


async def traffic(port: int, incident: Incident, began: float) -> float:
    draw, at, pages = random.Random(0), 0.0, 1 + incident.other_pages
    counted, possible = [], incident.possible * DURING
    async with asyncio.TaskGroup() as visits:
        while (at := at + draw.expovariate(RATE * pages)) < BEFORE + DURING + AFTER:
            await asyncio.sleep(began + at - time.monotonic())
            calls = draw.random() < 1 / pages
            patience = PATIENCE + incident.latency * calls
            task = visits.create_task(visit(port, "/calls" if calls else "/other", patience))
            if at >= BEFORE:
                counted.append(task)
                possible += not calls or at >= BEFORE + DURING
    return 100 * sum(task.result() for task in counted) / possible


async def score(incident: Incident, adaptive: bool) -> float:
    dependency = Dependency(incident)
    server = await asyncio.start_server(dependency.answer, "127.0.0.1", 0, backlog=1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        given = {
            "STORE": f"sqlite:///{folder}/breakers.db",
            "PORT": str(server.sockets[0].getsockname()[1]),
            "TIMEOUT": str(incident.timeout),
            "ADAPTIVE": str(adaptive),
        }
        options = f"-w{WORKERS} --preload --no-control-socket --graceful-timeout=1 -t120"
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            *options.split(),
            f"-bfd://{listener.fileno()}",
        ]
        with subprocess.Popen(
            [*command, f"{__package__}.site"],
            pass_fds=[listener.fileno()],
            env={**environ, **given},
            stderr=subprocess.DEVNULL,
        ) as site:
            try:
                port = listener.getsockname()[1]
                if not await visit(port, "/other", 60):
                    raise AssertionError("the site did not start")
                dependency.began = time.monotonic()
                return await traffic(port, incident, dependency.began)
            finally:
                site.terminate()
                server.close()


async def main() -> int:
    misses = 0
    for incident in INCIDENTS:
        plain, adaptive = await asyncio.gather(score(incident, False), score(incident, True))
        misses += adaptive < MUST
        print(
            f"{incident.title}: plain {plain:.0f}%, adaptive {adaptive:.0f}% (must reach {MUST}%)"
        )
    return bool(misses)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
