"""How the store is doing, as one process sees it. Each fault is one log line, and so is its end."""

from dataclasses import dataclass

from cb_core.stores.base import Store
from cb_core.util.logs import log
from cb_core.util.process import Locked

_SLOW_ROUNDS = 3  # In a row, to call a store slow, and as many quick ones to take that back.
_MESSAGES = {
    "read": "Cannot read %s: %s. Calls stay protected, with the last known settings.",
    "write": "Cannot write to %s: %s. This worker protects its calls alone.",
}


@dataclass(eq=False, repr=False)
class Health:
    store: Store
    locked: Locked
    down: bool = False  # If set, calls do not wait for the store.
    trouble: str | None = None  # What was logged and has not ended: "read" or "write".
    _slow_rounds: int = 0
    _quick_rounds_needed: int = 0

    def fail(self, trouble: str, why: str) -> None:
        self.down = self.down or trouble == "read"
        with self.locked():
            known, self.trouble = self.trouble, trouble
        if known != trouble:
            log.warning(_MESSAGES[trouble], self.store, why)

    def slow(self, why: str) -> None:
        self.down = True
        self._slow_rounds += 1
        if self._slow_rounds >= _SLOW_ROUNDS:
            self._quick_rounds_needed = _SLOW_ROUNDS - 1
            if self.trouble is None:
                self.fail("read", why)

    def succeed(self, *, wrote: bool) -> None:
        """Record a round whose read was quick."""
        self.down, self._slow_rounds = False, 0
        if self._quick_rounds_needed:
            self._quick_rounds_needed -= 1
        elif self.trouble == "read" or (self.trouble and wrote):
            verb = "write to" if self.trouble == "write" else "read"
            self.trouble = None
            log.info("Can %s %s again.", verb, self.store)
