"""One try at sending all that waits for one receiver."""

import threading
from collections.abc import Callable

from cb_core.incidents import messages
from cb_core.incidents.outbox import Notice, Outbox
from cb_core.incidents.receivers import Receiver
from cb_core.stores.base import new_mark


class Attempt:
    """Its thread sends, while the sync's rounds copy its progress to the outbox."""

    def __init__(self, receiver: Receiver, outbox: Outbox, dashboard_url: str, now: float) -> None:
        self.receiver, self.began = receiver, now
        self.lease = new_mark()
        self.thread: threading.Thread | None = None
        self.is_started = self.is_done = self.is_cancelled = False
        self.problem = ""  # Why something is left to send again.
        self.refusals: list[str] = []  # Why each dropped message was dropped.
        self._outbox, self._dashboard_url = outbox, dashboard_url
        self._finished: set[str] = set()  # The ids of notices that need no further try.
        self._reached: dict[str, frozenset[str]] = {}  # The targets that have the other notices.

    def run(self, has_time: Callable[[], bool] = lambda: True) -> None:
        """Send in order. A target that fails is passed over from then on, and keeps its order."""
        receiver, failing = self.receiver, frozenset[str]()
        compose = messages.for_a_pager if receiver.is_pager else messages.combined
        for notices in self._outbox.messages(one_each=receiver.is_pager):
            if self.is_cancelled or not has_time():
                break
            reached = frozenset(notices[0].reached)
            result = receiver.send(compose(notices, self._dashboard_url), reached | failing)
            reached |= result.reached
            self._reached.update({notice.id: reached for notice in notices})
            if result.failure and not result.failure.is_final:
                self.problem = result.failure.problem
                if not (reached and result.missed):
                    break  # The whole receiver is failing.
                failing |= result.missed
            elif failing <= reached:
                self._finished.update(notice.id for notice in notices)
                if result.failure:
                    self.refusals.append(result.failure.problem)
        self.is_done = True

    def left_of(self, waiting: tuple[Notice, ...]) -> tuple[Notice, ...]:
        """Return the notices that still wait, each with the targets that have it by now."""
        left = []
        for notice in waiting:
            if notice.id not in self._finished:
                reached = {*notice.reached, *self._reached.get(notice.id, ())}
                left.append(notice._replace(reached=tuple(sorted(reached))))
        return tuple(left)
