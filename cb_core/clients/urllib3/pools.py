"""Hold a urllib3 pool to a time limit, through its `ConnectionCls` and its queue of connections."""

import time
import weakref
from functools import partial
from http.client import HTTPConnection
from typing import Any

import urllib3

from cb_core.clients.time_limit import (
    LimitedConnection,
    TimeLimit,
    current,
    limited,
    limited_response,
)


def clip(timeout: Any, limit: TimeLimit) -> Any:
    """Shorten a request's own `timeout`. One that is malformed stays so, to be refused."""
    if isinstance(timeout, urllib3.Timeout):
        clipped = timeout.clone()
        clipped.total = clip(timeout.total, limit)
        return clipped
    if isinstance(timeout, tuple):
        return tuple(clip(part, limit) for part in timeout)
    if timeout is None or (isinstance(timeout, int | float) and timeout > limit.seconds):
        return limit.seconds
    return timeout


def adapt(pool: Any) -> None:
    """Done at a pool's first request that has a limit."""
    if not isinstance(pool.pool, _Queue):
        pool.ConnectionCls = limited(pool.ConnectionCls)
        pool.pool = _Queue(pool)


class _Queue:
    """Wraps a pool's idle connections. The time limit covers the wait for one, and its use."""

    def __init__(self, pool: Any) -> None:
        self._queue = pool.pool
        self._pool = weakref.proxy(pool)  # A pool closes its sockets when it is freed.
        self._is_standard = type(pool).__module__.startswith("urllib3.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if (limit := current.get()) is None:
            return self._queue.get(block, timeout)
        began = time.monotonic()
        try:
            connection = self._queue.get(block, limit.left(timeout))
        finally:
            limit.pool_wait += time.monotonic() - began
        if not self._is_standard:
            # Other libraries' pools, such as those for Unix sockets, override this private method
            # and ignore `ConnectionCls`. Nothing public gives their connection before it is used.
            connection = connection or self._pool._new_conn()
        if isinstance(connection, LimitedConnection) or not isinstance(connection, HTTPConnection):
            return connection
        if self._is_standard:
            connection.close()  # It was opened before the pool was adapted.
            return None  # The pool opens a new one.
        if not isinstance(connection.response_class, partial):
            vars(connection)["response_class"] = partial(
                limited_response, connection.response_class
            )
        return connection
