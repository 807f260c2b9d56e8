"""One breaker's parked calls, as one pass of a replayer goes through them."""

from collections import deque
from collections.abc import Callable, Iterable

from cb_core.parking.backoff import Backoff
from cb_core.stores.parking import Row

_MOST_POSTPONED = 1000  # So that a pass does not spend all its time on looking ahead.


class ReplayQueue:
    def __init__(
        self, name: str, rows: Iterable[Row], backoff: Backoff, fetch: Callable[[str], Row | None]
    ) -> None:
        self.name = name
        self.backoff = backoff
        self.is_half_open: bool | None = None  # None: its breaker's status must be read again.
        self.inner_refusals = 0  # In a row, by another breaker that its functions use.
        self._rows = iter(rows)
        self._fetch = fetch
        self._front: deque[Row] = deque()
        self._postponed: deque[str] = deque()  # Ids, since calls can be large.
        self._is_at_end = False

    def peek(self) -> Row | None:
        if not self._front and (row := next(self._rows, None)):
            self._front.append(row)
        while not self._front and self._postponed:
            self._is_at_end = True
            if row := self._fetch(self._postponed.popleft()):
                self._front.append(row)
        return self._front[0] if self._front else None

    def pop(self) -> Row:
        self.peek()
        return self._front.popleft()

    def put_first(self, row: Row) -> None:
        """Return a popped row to the front."""
        self._front.appendleft(row)

    def put_last(self, row: Row) -> None:
        self._postponed.append(row.id)

    @property
    def may_postpone(self) -> bool:
        return not self._is_at_end and len(self._postponed) < _MOST_POSTPONED
