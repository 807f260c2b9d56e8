"""What a call depends on besides its arguments, such as its language, and giving that to a replay.

A framework registers its kind of surroundings in `kinds`. A parked call stores what each records.
"""

from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

Recorded = Mapping[str, Any]  # Of the types that an argument may have.
RunAsync = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]


class SurroundingsError(Exception):
    """This replayer cannot run the call as its caller would have. The text holds no secret."""


class Surroundings(Protocol):
    def record(self) -> Recorded:
        """Return the caller's, or raise `ValueError`."""

    def check(self, recorded: Recorded) -> None:
        """Raise `SurroundingsError` unless this replayer's are already fit for the call."""

    def restore(self, recorded: Recorded) -> AbstractContextManager[RunAsync | None]:
        """Be entered around a replay. It gives the way to run a coroutine, if that matters."""


kinds: dict[str, Surroundings] = {}


def record() -> Recorded:
    return {name: own for name, kind in kinds.items() if (own := kind.record())}


def check(recorded: Recorded) -> None:
    for name, own in recorded.items():
        _kind(name).check(own)


@contextmanager
def restore(recorded: Recorded) -> Iterator[RunAsync | None]:
    with ExitStack() as stack:
        runners = [stack.enter_context(_kind(name).restore(own)) for name, own in recorded.items()]
        yield next(filter(None, runners), None)


def _kind(name: str) -> Surroundings:
    if name not in kinds:
        raise SurroundingsError(f"it was parked under {name}, which the replayer has not loaded")
    return kinds[name]
