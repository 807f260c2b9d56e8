"""Worker processes that run the functions they are sent."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")

PATIENCE = 120  # Seconds. It only ends a run that has gone wrong.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.stores", "benchmarks.drill.worker", "cb_django.store"])


class Crew:
    def __init__(self, size: int) -> None:
        self.size = size
        self._pools = [ProcessPoolExecutor(1, _context) for _ in range(size)]
        self._living = dict(enumerate(self.everyone(os.getpid)))

    def send(self, worker: int, fn: Callable[..., T], *args: Any, **kwargs: Any) -> Future[T]:
        return self._pools[worker].submit(fn, *args, **kwargs)

    def ask(self, worker: int, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return self.send(worker, fn, *args, **kwargs).result(PATIENCE)

    def everyone(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        """Run it in all the workers at once."""
        futures = [self.send(worker, fn, *args, **kwargs) for worker in range(self.size)]
        return [future.result(PATIENCE) for future in futures]

    def kill(self, worker: int) -> None:
        os.kill(self._living.pop(worker), signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in list(self._living):
            self.kill(worker)
        for pool in self._pools:
            pool.shutdown()
