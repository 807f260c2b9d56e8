"""Threads, queues and waits on simulated time, so that a seed fixes the order of everything.

Each thread is a greenlet that runs until it waits. The test itself may wait too: the others run
meanwhile.
"""

import heapq
import queue
from collections import deque
from itertools import count
from math import inf
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

WAKING = 0.001  # Seconds that a thread takes to wake when its queue gets an item.


class Owner:
    """The process that a thread belongs to. A dead one's threads never run again."""

    is_alive = True


class Thread:
    def __init__(self, scheduler, owner, target, args=()):
        self.owner, self.held_until = owner, lambda: -inf
        self._scheduler, self._joiners = scheduler, Waiters(scheduler)
        self._work = lambda: target(*args)
        self._has_ended = False

    def start(self):
        self._scheduler.at(self._scheduler.now, self._begin)

    def _begin(self):
        self.greenlet = greenlet(self._run)
        self._scheduler.threads[self.greenlet] = self
        self._scheduler.resume(self.greenlet)

    def _run(self):
        self._work()
        self._has_ended = True
        del self._scheduler.threads[self.greenlet]
        self._joiners.wake()

    def is_alive(self):
        return not self._has_ended

    def join(self, timeout=inf):
        if self.is_alive():
            self._joiners.wait(inf if timeout is None else timeout)


class Waiters:
    def __init__(self, scheduler):
        self._scheduler, self._wakers = scheduler, []

    def wait(self, timeout):
        self._scheduler.sleep(timeout, self._wakers.append)

    def wake(self, delay=0.0):
        while self._wakers:
            self._scheduler.at(self._scheduler.now + delay, self._wakers.pop())


class Queue:
    def __init__(self, scheduler):
        self._items, self._getters = deque(), Waiters(scheduler)

    def put(self, item):
        self._items.append(item)
        self._getters.wake(WAKING)

    def empty(self):
        return not self._items

    def get(self, timeout):
        if not self._items:
            self._getters.wait(timeout + 1e-6)
        return self.get_nowait()

    def get_nowait(self):
        if not self._items:
            raise queue.Empty
        return self._items.popleft()


class Scheduler:
    def __init__(self):
        self.now, self.threads = 0.0, {}
        self._events, self._order = [], count()

    def at(self, moment, action):
        """Have an action run then. It must not wait: `spawn` is for those that do."""
        heapq.heappush(self._events, (moment, next(self._order), action))

    def spawn(self, owner, target, *args):
        thread = Thread(self, owner, target, args)
        thread.start()
        return thread

    def run(self, seconds, until=None):
        """Let time pass, and tell whether `until` came true first."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            moment, _, action = heapq.heappop(self._events)
            self.now = max(self.now, moment)
            action()
            if until and until():
                return True
        self.now = end
        return False

    def resume(self, waiter):
        thread = self.threads[waiter]
        if (moment := thread.held_until()) > self.now:
            self.at(moment, lambda: self.resume(waiter))
        elif thread.owner.is_alive:
            waiter.switch()

    def sleep(self, seconds, give_waker=bool):
        """Wait for that long, or until the function that `give_waker` gets is called."""
        waiter, woken = getcurrent(), []
        is_thread = waiter in self.threads

        def wake():
            if not woken:
                woken.append(True)
                if is_thread:
                    self.resume(waiter)

        give_waker(wake)
        if is_thread:
            if seconds < inf:
                self.at(self.now + seconds, wake)
            waiter.parent.switch()
        else:
            self.run(seconds, until=lambda: woken)

    def wait_for_futures(self, futures, timeout):
        (future,) = futures
        if not future.done():
            waiters = Waiters(self)
            future.add_done_callback(lambda _: waiters.wake())
            waiters.wait(timeout)
        return SimpleNamespace(done={future} if future.done() else set())

    def current_thread(self):
        return self.threads.get(getcurrent())

    def stop(self):
        """Unwind the threads that are left."""
        for waiter in list(self.threads):
            while waiter:
                waiter.throw()
