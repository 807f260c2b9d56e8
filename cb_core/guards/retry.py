"""Whether a failed attempt may be made again, and after how long."""

import io
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from math import inf
from typing import Any

from cb_core.circuit.libraries import lineage
from cb_core.circuit.policy import Policy
from cb_core.util.clock import backoff
from cb_core.util.process import Locked, chance

LONGEST_PAUSE = 10.0  # Or `retry_delay`, if that is more. A worker is held meanwhile.
FLOOR = 10  # Retries that the budget allows however few the calls, or `retries` if that is more.
PERIOD = 5.0  # The budget counts this period and the one before.


class RetryBudget:
    """Keeps retries to a share of the recent calls, so that they cannot multiply an outage."""

    __slots__ = ("_calls", "_calls_before", "_ends", "_locked", "_retries", "_retries_before")

    def __init__(self, locked: Locked) -> None:
        self._locked = locked
        self._ends = -inf
        self._calls = self._calls_before = self._retries = self._retries_before = 0

    def count_call(self, now: float) -> None:
        """Count a call. Without the lock, since a lost count only makes the budget stricter."""
        if now >= self._ends:
            self._roll(now)
        self._calls += 1

    def spend(self, policy: Policy, now: float) -> bool:
        with self._locked():
            self._roll(now)
            share = inf if policy.retry_budget is None else policy.retry_budget
            allowed = share * max(1, self._calls + self._calls_before)
            if self._retries + self._retries_before + 1 > max(allowed, FLOOR, policy.retries):
                return False
            self._retries += 1
            return True

    def _roll(self, now: float) -> None:
        with self._locked():
            if now < self._ends:
                return
            follows = now < self._ends + PERIOD
            self._calls_before = self._calls * follows
            self._retries_before = self._retries * follows
            self._ends, self._calls, self._retries = now + PERIOD, 0, 0


def retry_pause(policy: Policy, retries_made: int, asked: float) -> float | None:
    """Return the time before the next attempt, or None if the server asked for too long a one."""
    longest = max(LONGEST_PAUSE, policy.retry_delay)
    if asked > longest:
        return None
    # On top of Retry-After, or every caller who was told the same would come back together.
    return asked + backoff(policy.retry_delay, retries_made, longest) * chance.uniform(0.5, 1)


# Each framework's upload, and its attribute that holds the file.
_UPLOADS = {
    "django.core.files.base.File": "file",
    "starlette.datastructures.UploadFile": "file",
    "tempfile._TemporaryFileWrapper": "file",
    "werkzeug.datastructures.file_storage.FileStorage": "stream",
}
# Another module's iterator, such as a database's cursor, may well be meant for reuse.
_ITERATOR_MODULES = ("builtins", "itertools", "csv", "_csv")
_PLAIN = (str, int, float, bytes, dict, list, tuple, type(None))


class Streams:
    """The files and iterators among a call's arguments, as they were before its first attempt.

    An attempt uses them up, and a retry that got only their rest would lose data.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._positions: list[tuple[io.IOBase, int]] = []
        self._can_rewind = True
        for argument in arguments:
            if type(argument) not in _PLAIN:
                self._note(argument)

    def _note(self, argument: Any) -> None:
        for name in lineage(argument) & _UPLOADS.keys():
            # Not through a property, which may open the file.
            return self._note(vars(argument).get(_UPLOADS[name]))
        kind = type(argument)
        if issubclass(kind, io.IOBase):
            try:
                self._positions.append((argument, argument.tell()))
            except (OSError, ValueError):  # It is a pipe, or is closed.
                self._can_rewind = False
        elif kind.__module__ in _ITERATOR_MODULES and issubclass(kind, Iterator | AsyncIterator):
            self._can_rewind = False
        return None

    def rewind(self) -> bool:
        """Put each file back where it was. Tell whether the arguments are whole again."""
        try:
            for file, position in self._positions if self._can_rewind else ():
                if file.tell() != position:
                    file.seek(position)
        except (OSError, ValueError):
            return False
        return self._can_rewind


def streams_among(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Streams | None:
    arguments = (*args, *kwargs.values()) if kwargs else args
    for each in arguments:
        if type(each) not in _PLAIN:
            return Streams(arguments)
    return None
