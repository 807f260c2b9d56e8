"""Retry while a store is locked by another writer, and describe what a store raised."""

import time
from collections.abc import Callable
from typing import TypeVar

from cb_core.errors import StoreError
from cb_core.stores.base import StoreBusyError
from cb_core.util.process import chance
from cb_core.util.text import type_and_text

T = TypeVar("T")


def retry_while_busy(action: Callable[[], T], seconds: float) -> T:
    """Run `action`, and again while the store is busy, for up to `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except StoreBusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(chance.uniform(0.001, 0.01))


def describe_store_error(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else type_and_text(error).rstrip(".")
