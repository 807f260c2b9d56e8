"""What each HTTP client pays for a breaker, on a loopback request, beside interlock-cb."""

import asyncio
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import aiohttp
import requests
import urllib3

from benchmarks.speed.turns import FLOOR, OURS, Batch, Rounds, chance
from cb_core.outgoing.requests import DEFAULT_TIMEOUT
from cb_core.registry.base import BaseRegistry
from tests.support.servers import free_port

SECONDS = 14.0  # For each client.
WARM_UP, REQUESTS = 3, 15  # In each turn.
HOOKED = "OUTGOING"  # `OURS` is a client that was given its breaker.
PEER, TWIN = "interlock-cb", "interlock-cb again"  # They are alike, so they differ only by noise.
ALL = (FLOOR, OURS, HOOKED, PEER, TWIN)


async def application(scope: Any, receive: Any, send: Any) -> None:
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
    )
    await send({"type": "http.response.body", "body": b"ok"})


@contextmanager
def keep_alive_server() -> Iterator[str]:
    port = free_port()
    options = [f"--port={port}", "--lifespan=off", "--log-level=info", "--no-access-log"]
    command = [sys.executable, "-m", "uvicorn", *options, f"{__name__}:application"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr or () if "running on" in line)
            yield f"http://127.0.0.1:{port}/"
        finally:
            process.terminate()


def _repeat(get: Callable[[], bytes], count: int) -> None:
    for _ in range(count):
        if get() != b"ok":
            raise AssertionError("the server gave a wrong answer")


async def _repeat_async(get: Callable[[], Awaitable[bytes]], count: int) -> None:
    for _ in range(count):
        if await get() != b"ok":
            raise AssertionError("the server gave a wrong answer")


def _on_a_loop(runner: asyncio.Runner, get: Callable[[], Awaitable[bytes]], count: int) -> None:
    runner.get_loop().run_until_complete(_repeat_async(get, count))


class Clients:
    """Each method makes one contender's client, with the contender's defaults."""

    def __init__(self, breakers: BaseRegistry, url: str, stack: ExitStack) -> None:
        self._breakers, self._url, self._stack = breakers, url, stack
        self._runner = stack.enter_context(asyncio.Runner())

    def requests(self, who: str) -> Batch:
        """All get the timeouts that our adapter would add. None looks for a proxy."""
        session = self._stack.enter_context(requests.Session())
        session.trust_env = False
        if who == OURS:
            session.mount("http://", self._breakers.adapter())
        elif who in (PEER, TWIN):
            session.mount("http://", _peer("requests").CircuitBreakerAdapter())
        return partial(_repeat, lambda: session.get(self._url, timeout=DEFAULT_TIMEOUT).content)

    def httpx(self, who: str, name: str) -> Batch:
        package = import_module(name)
        transport = package.HTTPTransport()
        if who in (PEER, TWIN):
            transport = _peer(name).CircuitBreakerTransport(transport)
        client = self._stack.enter_context(package.Client(transport=transport))
        if who == OURS:
            self._breakers.wrap(client)
        return partial(_repeat, lambda: client.get(self._url).content)

    def async_httpx(self, who: str, name: str) -> Batch:
        package = import_module(name)
        transport = package.AsyncHTTPTransport()
        if who in (PEER, TWIN):
            transport = _peer(name).AsyncCircuitBreakerTransport(transport)
        client = package.AsyncClient(transport=transport)
        self._stack.callback(lambda: self._runner.run(client.aclose()))
        if who == OURS:
            self._breakers.wrap(client)

        async def get() -> Any:
            return (await client.get(self._url)).content

        return partial(_on_a_loop, self._runner, get)

    def aiohttp(self, who: str) -> Batch:
        middlewares = [self._breakers.aiohttp_middleware()] if who == OURS else []
        if who in (PEER, TWIN):
            middlewares = [_peer("aiohttp").CircuitBreakerMiddleware()]
        session = aiohttp.ClientSession(middlewares=middlewares, loop=self._runner.get_loop())
        self._stack.callback(lambda: self._runner.run(session.close()))

        async def get() -> bytes:
            async with session.get(self._url) as response:
                return await response.read()

        return partial(_on_a_loop, self._runner, get)

    def urllib3(self, who: str) -> Batch:
        pools = self._stack.enter_context(urllib3.PoolManager())
        return partial(_repeat, lambda: pools.request("GET", self._url).data)

    def urllib(self, who: str) -> Batch:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return partial(_repeat, lambda: opener.open(self._url).read())


def _peer(client: str) -> Any:
    return import_module(f"interlock.integrations.{client}")


SCENES: dict[str, tuple[Callable[[Clients, str], Batch], tuple[str, ...]]] = {
    "requests": (Clients.requests, ALL),
    "httpx": (partial(Clients.httpx, name="httpx"), ALL),
    "httpx2": (partial(Clients.httpx, name="httpx2"), ALL),
    "httpx, async": (partial(Clients.async_httpx, name="httpx"), ALL),
    "httpx2, async": (partial(Clients.async_httpx, name="httpx2"), ALL),
    "aiohttp": (Clients.aiohttp, ALL),
    # OUTGOING alone reaches these two, and the peer has nothing for them.
    "urllib3": (Clients.urllib3, (FLOOR, HOOKED)),
    "urllib.request": (Clients.urllib, (FLOOR, HOOKED)),
}


def run(scene: str, breakers: BaseRegistry, url: str) -> Rounds:
    """Take turns until the time is up. The hooks are on only in their own turn."""
    make, contenders = SCENES[scene]
    times: Rounds = {who: [] for who in contenders}
    with ExitStack() as stack:
        clients = Clients(breakers, url, stack)
        batches = {who: make(clients, who) for who in contenders}
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            for who in chance.sample(contenders, len(contenders)):
                with breakers.instrument({"*": {}}) if who == HOOKED else nullcontext():
                    batches[who](WARM_UP)
                    began = time.perf_counter_ns()
                    batches[who](REQUESTS)
                    times[who].append((time.perf_counter_ns() - began) / REQUESTS)
    return times
