"""Short ways to make a call end one way or another."""

import threading
import time

import pytest

from cb_core import RejectedError


class Down(Exception):
    pass


def boom(*args, **kwargs):
    raise Down("the dependency is down")


def fail(breaker, times=1, error=None):
    error = error or Down("the dependency is down")
    for _ in range(times):
        with pytest.raises(type(error)), breaker:
            raise error


def succeed(breaker, times=1):
    for _ in range(times):
        with breaker:
            pass


def rejection(breaker):
    with pytest.raises(RejectedError) as caught:
        breaker.acquire()
    return caught.value


def state(breaker):
    return breaker.status().state


def eventually(check, seconds=30):
    """Wait for another thread or process. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Blocked:
    """Work that runs until it is let go."""

    def __init__(self):
        self.gate, self.entered, self.left = threading.Event(), [], []

    def __call__(self, *args):
        self.entered.append(threading.current_thread())
        assert self.gate.wait(60)
        self.left.append(True)
        return "late"
