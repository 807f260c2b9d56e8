"""One run: a dependency, a site on gunicorn's default settings, and its visitors."""

import asyncio
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from math import inf
from os import environ
from typing import Any, NamedTuple

PATIENCE = 3.0  # Of a visitor.
_VISIT = re.compile(rb"visit(?:: |/)(\d+)", re.IGNORECASE)


class Shape(NamedTuple):
    title: str
    workers: int
    options: str
    application: str = "wsgi"


class Reply(NamedTuple):
    seconds: float  # Each takes up to 30% more or less.
    status: int = 200


@dataclass
class Visit:
    path: str
    at: float  # Seconds since the traffic began.
    took: float = inf
    status: int = 0  # 0 if the visitor left first.
    body: str = ""
    has_reached_the_dependency: bool = False

    @property
    def is_served(self) -> bool:
        return self.status == 200

    @property
    def is_refused(self) -> bool:
        return self.status == 503 and not self.has_reached_the_dependency


class Run:
    def __init__(self, shape: Shape, rate: float) -> None:
        self.shape, self.rate = shape, rate
        self.port, self.began = 0, time.monotonic()
        self.visits: dict[int, Visit] = {}
        self.reply: Callable[[str], Reply] = lambda endpoint: Reply(0.05)
        self._numbers, self._draw = count(), random.Random(0)

    @property
    def now(self) -> float:
        return time.monotonic() - self.began

    def between(self, start: float, end: float, prefix: str) -> list[Visit]:
        return [
            v for v in self.visits.values() if start <= v.at < end and v.path.startswith(prefix)
        ]

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Be the dependency. A call that hangs does so until its caller gives up."""
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = await reader.readuntil(b"\r\n\r\n")
            if found := _VISIT.search(head):
                self.visits[int(found[1])].has_reached_the_dependency = True
            seconds, status = self.reply(head.split()[1].decode().strip("/"))
            if seconds < inf:
                await asyncio.sleep(seconds * self._draw.uniform(0.7, 1.3))
                headers = "Content-Length: 0\r\nConnection: close"
                writer.write(f"HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n".encode())
            await reader.read()
        writer.close()

    async def visit(self, path: str, patience: float = PATIENCE) -> Visit:
        number, visit = next(self._numbers), Visit(path, self.now)
        self.visits[number] = visit
        with suppress(OSError, ValueError, IndexError):
            async with asyncio.timeout(patience):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                try:
                    headers = f"Host: site\r\nVisit: {number}\r\nConnection: close"
                    writer.write(f"GET {path} HTTP/1.0\r\n{headers}\r\n\r\n".encode())
                    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
                finally:
                    writer.close()
                visit.status, visit.body, visit.took = (
                    int(head.split()[1]),
                    body,
                    self.now - visit.at,
                )
        return visit

    async def traffic(self, seconds: float, *streams: tuple[Callable[[], str], float]) -> None:
        """Send visitors at random moments. A stream is what gives a path, and a rate."""
        async with asyncio.TaskGroup() as visitors:

            async def send(path: Callable[[], str], rate: float, draw: random.Random) -> None:
                at = 0.0
                while (at := at + draw.expovariate(rate)) < seconds:
                    await asyncio.sleep(at - self.now)
                    visitors.create_task(self.visit(path()))

            for seed, stream in enumerate(streams):
                visitors.create_task(send(*stream, random.Random(seed)))

    @asynccontextmanager
    async def site(
        self, contender: str, settings: Mapping[str, Any], *, uses_sdks: bool
    ) -> AsyncIterator[None]:
        dependency = await asyncio.start_server(self.answer, "127.0.0.1", 0, backlog=1000)
        with (
            tempfile.TemporaryDirectory() as folder,
            socket.create_server(("127.0.0.1", 0), backlog=2048) as listener,
        ):
            given = {
                "CONTENDER": contender,
                "UPSTREAM": f"http://127.0.0.1:{dependency.sockets[0].getsockname()[1]}",
                "FOLDER": folder,
                "TMPDIR": folder,
                "SETTINGS": json.dumps(settings),
                "USES_SDKS": str(uses_sdks),
            }
            options = f"{self.shape.options} --preload --no-control-socket --graceful-timeout=1"
            application = f"{__package__}.site:{self.shape.application}"
            server = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "gunicorn", *options.split()),
                *(f"-bfd://{listener.fileno()}", application),
                pass_fds=[listener.fileno()],
                env={**environ, **given},
                stderr=None if environ.get("SHOW_LOGS") else subprocess.DEVNULL,
            )
            try:
                self.port = listener.getsockname()[1]
                if not (await self.visit("/other", 120)).status:
                    raise AssertionError("the site did not start. SHOW_LOGS=1 says why")
                self.visits.clear()
                yield
            finally:
                server.terminate()
                await server.wait()
                dependency.close()
