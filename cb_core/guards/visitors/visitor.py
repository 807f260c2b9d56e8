"""What `last_good` asks about a call's visitor."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cb_core.util import event_loops

T = TypeVar("T")

CSRF = "csrf token"  # The name of a fact.


class Visitor(ABC):
    """Its identity is part of a result's key, and is read before the call.

    Its facts, such as the session and the user, may take a query to load, which a healthy call
    must not be made to do. A result cannot depend on a fact that nothing has loaded. So it is kept
    with those that were loaded when the call ended, and they are compared before it is given out.
    """

    has_body = False  # Its request has one, which we cannot read.
    _is_shared = False
    _had_a_token = False

    @abstractmethod
    def identity(self) -> object: ...

    def loaded(self) -> list[str]:
        """Return the names of the facts that are at hand."""
        return []

    def fact(self, name: str) -> object:
        """Return a fact as part of a key, loading it if need be."""
        return None

    def is_request(self, argument: object) -> bool:
        """Tell whether the argument is the request that the identity describes."""
        return False

    def in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        """Do work that loads facts, without blocking the event loop."""
        return event_loops.in_thread(work)

    def share(self) -> None:
        """The result is for everyone, unless the call itself puts a CSRF token in it."""
        self._is_shared, self._had_a_token = True, CSRF in self.loaded()

    def was_given_a_token(self) -> bool:
        return not self._had_a_token and CSRF in self.loaded()

    def consulted(self) -> list[str]:
        """Return the names of the facts that the result may depend on."""
        if self._is_shared:
            return [CSRF] if self.was_given_a_token() else []
        return self.loaded()

    def stand_in(self, argument: object) -> object:
        """A request is new on each call, and the identity has all that it says."""
        return Visitor if not self._is_shared and self.is_request(argument) else argument
