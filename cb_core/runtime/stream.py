"""Count a call that gives items one by one: a generator, or a streamed body."""

from typing import Any

from cb_core.runtime.attempt import Attempt


class Stream:
    """Enter it around each wait for an item.

    The call's duration is the time to its first item, and that item settles a probe: a long
    stream must not keep every other call waiting.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.has_begun = False

    def __enter__(self) -> None:
        self.attempt.waiting_since = self.attempt.state.context.now()
        self.attempt.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.attempt.leave()
        if isinstance(error, StopIteration | StopAsyncIteration):
            self.attempt.success()
        elif isinstance(error, GeneratorExit) and self.has_begun:
            self.attempt.reader_left()
        elif error is not None:
            self.attempt.raised(error)
        elif not self.has_begun:
            self._begin()

    def _begin(self) -> None:
        self.has_begun = True
        first = self.attempt
        first.first_item_took, first.delay, first.fault = first.duration(), 0.0, None
        if first.ticket.probe and first.unsettled:
            slot, guards, first.slot, first.guards = first.slot, first.guards, None, ()
            first.success()
            # A later break counts as the failure of an ordinary call.
            state, setback = first.state, first.replay.setback if first.replay else None
            rest = self.attempt = Attempt(
                state, state.fast_path.ticket, first.options, state.context.now()
            )
            if rest.replay:  # It is no new call, so what the first part met still stands.
                rest.replay.setback = setback
            rest.first_item_took, rest.is_success_counted = 0.0, True
            rest.slot, rest.guards, rest.deadline = slot, guards, first.deadline
