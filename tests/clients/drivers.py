"""Every HTTP client behind one blocking interface, so that one suite can try them all."""

import asyncio
import urllib.error
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import aiohttp
import httpx
import httpx2
import requests
import urllib3


def answer(status, headers, body):
    return SimpleNamespace(status=status, headers=headers, body=body)


class Requests:
    unreachable, timed_out = requests.ConnectionError, requests.Timeout

    def __init__(self, breakers=None, **options):
        self.client = requests.Session()
        self.client.trust_env = False
        if breakers:
            self.client.mount("http://", breakers.adapter(**options))

    def send(self, url, method="GET", data=None, headers=None, timeout=30):
        r = self.client.request(method, url, data=data, headers=headers, timeout=timeout)
        return answer(r.status_code, r.headers, r.content)

    @contextmanager
    def stream(self, url, timeout=30):
        with self.client.get(url, stream=True, timeout=timeout) as response:
            chunks = response.iter_content(1)
            yield lambda: next(chunks, b"")

    def close(self):
        self.client.close()


class WrappedRequests(Requests):
    def __init__(self, breakers, **options):
        super().__init__()
        breakers.wrap(self.client, **options)


class Httpx:
    package = httpx

    def __init__(self, breakers=None, **options):
        self.unreachable, self.timed_out = self.package.ConnectError, self.package.TimeoutException
        # Loading the system's certificates would take most of each test's time.
        quick = {"verify": False, "trust_env": False}
        self.client = self.kind()(follow_redirects=True, **quick)
        if breakers:
            breakers.wrap(self.client, **options)

    def kind(self):
        return self.package.Client

    def send(self, url, method="GET", data=None, headers=None, timeout=30):
        r = self.run(
            self.client.request(method, url, content=data, headers=headers, timeout=timeout)
        )
        assert r.elapsed.total_seconds() > 0
        return answer(r.status_code, r.headers, r.content)

    def run(self, result):
        return result

    @contextmanager
    def stream(self, url, timeout=30):
        with self.client.stream("GET", url, timeout=timeout) as response:
            chunks = response.iter_bytes(1)
            yield lambda: next(chunks, b"")

    def close(self):
        self.client.close()


class OnALoop:
    _runner = None

    def run(self, work):
        async def wait():
            return await work

        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(wait())

    @contextmanager
    def entered(self, manager):
        value = self.run(manager.__aenter__())
        try:
            yield value
        finally:
            self.run(manager.__aexit__(None, None, None))


class AsyncHttpx(OnALoop, Httpx):
    def kind(self):
        return self.package.AsyncClient

    @contextmanager
    def stream(self, url, timeout=30):
        with self.entered(self.client.stream("GET", url, timeout=timeout)) as response:
            chunks = response.aiter_bytes(1)
            yield lambda: self.run(anext(chunks, b""))

    def close(self):
        self.run(self.client.aclose())
        self._runner.close()


class Httpx2(Httpx):
    package = httpx2


class AsyncHttpx2(AsyncHttpx):
    package = httpx2


class Aiohttp(OnALoop):
    unreachable, timed_out = aiohttp.ClientConnectionError, TimeoutError

    def __init__(self, breakers=None, **options):
        async def make():
            ours = [breakers.aiohttp_middleware(**options)] if breakers else []
            return aiohttp.ClientSession(middlewares=ours)

        self.client = self.run(make())

    def send(self, url, method="GET", data=None, headers=None, timeout=30):
        async def send():
            limit = aiohttp.ClientTimeout(total=timeout)
            async with self.client.request(
                method, url, data=data, headers=headers, timeout=limit
            ) as r:
                return answer(r.status, r.headers, await r.read())

        return self.run(send())

    @contextmanager
    def stream(self, url, timeout=30):
        limit = aiohttp.ClientTimeout(sock_read=timeout)
        with self.entered(self.client.get(url, timeout=limit)) as response:
            assert isinstance(response.content, aiohttp.StreamReader)
            chunks = response.content.iter_chunked(1)
            yield lambda: self.run(anext(chunks, b""))

    def close(self):
        self.run(self.client.close())
        self._runner.close()


class WrappedAiohttp(Aiohttp):
    def __init__(self, breakers, **options):
        super().__init__()
        breakers.wrap(self.client, **options)


class Urllib3:
    unreachable, timed_out = urllib3.exceptions.MaxRetryError, urllib3.exceptions.HTTPError

    def __init__(self):
        once = urllib3.Retry(None, 0, 0, 3, 0, 0, respect_retry_after_header=False)
        self.client = urllib3.PoolManager(retries=once)

    def send(self, url, method="GET", data=None, headers=None, timeout=30):
        r = self.client.request(method, url, body=data, headers=headers, timeout=timeout)
        return answer(r.status, r.headers, r.data)

    @contextmanager
    def stream(self, url, timeout=30):
        with self.client.request("GET", url, preload_content=False, timeout=timeout) as response:
            chunks = response.stream(1)
            yield lambda: next(chunks, b"")

    def close(self):
        self.client.clear()


class Urllib:
    unreachable, timed_out = urllib.error.URLError, OSError

    def __init__(self):
        self.client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(self, url, method="GET", data=None, headers=None, timeout=30):
        request = urllib.request.Request(url, data, headers or {}, method=method)
        try:
            response = self.client.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return answer(response.status, response.headers, response.read())

    @contextmanager
    def stream(self, url, timeout=30):
        with self.client.open(url, timeout=timeout) as response:
            yield lambda: response.read(1)

    def close(self):
        pass


_EITHER_WAY = (Requests, Httpx, Httpx2, AsyncHttpx, AsyncHttpx2, Aiohttp)
MOUNTED = (*_EITHER_WAY, WrappedRequests, WrappedAiohttp)
HOOKED = (*_EITHER_WAY, Urllib3, Urllib)
