from types import SimpleNamespace

import pytest

from cb_core.guards import scoreboard, worker_share
from cb_core.guards.scoreboard import Scoreboard, Seat, Site


@pytest.fixture
def board_clock(clock, monkeypatch):
    """Put the scoreboard on the fake clock."""
    clock.advance(1000)
    for module in (scoreboard, worker_share):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock.monotonic))
    return clock


@pytest.fixture
def seats(board_clock, monkeypatch):
    """Make a site's workers. They are all in this process."""
    monkeypatch.setattr(worker_share, "any_seat", True)

    def make(workers=4):
        board = Scoreboard(Site(workers, 1), None)
        return [Seat(board, board.take_row()) for _ in range(workers)]

    return make
