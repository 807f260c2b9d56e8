"""Nobody else touches a call while it is being delivered."""

import threading

import pytest
from django.db import connections

from cb_core import ConfigError, Replayed, park
from cb_core.features.parking.records import Notes
from tests.support.calls import Down, eventually
from tests.support.mail import Mail


def test_the_lease_of_a_long_call_is_renewed(connect, make_registry, clock):
    one, other = (make_registry(park_store=connect()) for _ in range(2))
    theirs, store, seen = Mail(other, park(name="send")), connect().parking(), []
    (receipt,) = theirs.park("ann")

    def lease_end():
        return Notes.read(store.get(receipt.id).notes).due

    @one.protect("mail", fallback=park(name="send", lease="1s"))
    def slow(to):
        first = lease_end()
        clock.advance(75)
        eventually(lambda: lease_end() > first + 1)
        seen.append(other.control.replay())
        raise Down

    assert one.control.replay() == Replayed(failed=1, left=1)
    assert (seen, theirs.keys) == ([Replayed(left=1)], [])
    assert one.control.parked()[0].attempts == 1
    assert "breakerboard-lease" not in [thread.name for thread in threading.enumerate()]


def test_a_discard_leaves_the_call_in_hand_and_counts_the_rest(connect, make_registry):
    operator, replayer = (make_registry(park_store=connect()) for _ in range(2))
    receipts, counts = Mail(operator, park(name="send")).park(*range(5)), []

    @replayer.protect("mail", fallback=park(name="send"))
    def send(to):
        if to == 1:
            with pytest.raises(ConfigError, match="is being delivered"):
                operator.control.discard(ids=receipts[1].id)
            counts.append(operator.control.discard(state="all"))

    assert (replayer.control.replay(), counts) == (Replayed(delivered=2), [3])
    assert operator.control.history("mail")[0].details == {"calls": 3}


def test_each_call_of_a_drain_is_either_sent_or_discarded(connect, make_registry):
    operator, replayer = (Mail(make_registry(park_store=connect())) for _ in range(2))
    operator.park(*range(60))

    def drain():
        replayer.control.replay(rate=None)
        connections.close_all()

    thread = threading.Thread(target=drain)
    thread.start()
    eventually(lambda: replayer.sent)
    count = operator.control.discard(state="all")
    thread.join()
    entries = [e for e in operator.control.history("mail") if e.action == "discard"]
    assert count == 60 - len(replayer.sent) == sum(e.details["calls"] for e in entries)
