"""The circuit that all workers share, as the store keeps it. The one state machine moves it."""

from collections.abc import Mapping
from math import inf
from typing import Annotated, NamedTuple

from cb_core.circuit.machine import Circuit, State
from cb_core.fleet import codec
from cb_core.fleet.codec import NOT_STORED, Fields, Form, Moment
from cb_core.fleet.records import CIRCUIT, CLOCK_STEP, Records

EVERYONE = "*"
TICK = 0.01  # Times that have been through the store are not exact.


class _StoredCircuit(NamedTuple):
    """The fields of a `Circuit` that the fleet shares. They lie beside `FleetCircuit`'s own."""

    state: State
    reason: str = ""
    since: Moment = -inf
    retry_at: Moment = -inf
    hold_until: Moment = -inf
    failed_probes: int = 0
    good_probes: int = 0
    probes_issued: int = 0


class _StoredLeases(NamedTuple):
    leases: Annotated[list[list[float]], Form(codec.rows(3))] = []  # Number, end and start.
    holders: Mapping[int, str] = {}


class FleetCircuit(NamedTuple):
    circuit: Annotated[Circuit, NOT_STORED] = Circuit()  # Its generation is always 0.
    transition_id: str = ""  # Random at each opening and closing, so unique across store resets.
    last_closing: float = 0.0  # The timestamp of that write. Older evidence is void.
    reset: str = ""  # The operator's last reset. A later one makes this record void.
    last_error: str = ""
    timestamp: float = 0.0
    writes: tuple[str, ...] = ()  # Ids of the last few, for a writer whose reply was lost.
    written: Moment = -inf
    expires: Moment = -inf

    # While closed.
    coordinator: str = ""  # The worker that had the last turn at pooling the reports.
    turn_at: Moment = -inf
    next_turn: Moment = -inf
    pool: int = 0  # About how many reports there are.
    poll_id: str = ""  # New each time that a coordinator polls for fresh reports.
    polled_at: Moment = -inf

    # While open or half-open. `holders` has each lease's worker, and when it was granted.
    holders: Annotated[Mapping[int, tuple[str, float]], NOT_STORED] = {}
    unclaimed: int = 0  # Leases in a row that came too late for their call.
    excluded: str = ""  # The worker or host that must leave the next probe to others.
    excluded_until: Moment = -inf

    limit: Fields = {}  # Adaptive control's, as it is stored.

    @property
    def is_closed(self) -> bool:
        return self.circuit.state is State.CLOSED

    def as_stored(self, offset: float) -> tuple[str, float]:
        circuit, holders = self.circuit, self.holders
        shared = _StoredCircuit._make(getattr(circuit, name) for name in _StoredCircuit._fields)
        leases = _StoredLeases(
            [[n, end + offset, holders[n][1] + offset] for n, end in circuit.leases],
            {n: holders[n][0] for n, _ in circuit.leases},
        )
        fields = codec.write(self, offset) | codec.write(shared, offset) | codec.write(leases)
        return codec.dump(fields), self.expires + offset

    @classmethod
    def read(cls, fields: Fields, offset: float) -> "FleetCircuit":
        rows, workers = codec.read(_StoredLeases, fields)
        circuit = Circuit(
            **codec.read(_StoredCircuit, fields, offset)._asdict(),
            leases=tuple((int(n), end - offset) for n, end, *_ in rows),
        )
        holders = {int(n): (workers.get(int(n), ""), at - offset) for n, _, at, *_ in rows}
        fleet = codec.read(cls, fields, offset, circuit=circuit, holders=holders)
        if not (fleet.is_closed or fleet.transition_id):
            raise ValueError("it is not closed, and does not say which opening that is")
        return fleet


NO_FLEET = FleetCircuit()


class CircuitRecords(Records[FleetCircuit]):
    kind = CIRCUIT

    def take(self, name: str, data: str | None) -> bool:
        clock, known, fleet = self.clock, self.get(name, NO_FLEET), NO_FLEET
        now, ahead = clock.now(), 0.0
        if data is not None:
            fleet = FleetCircuit.read(fields := codec.load(data), clock.offset)
            # If the store's clock has stepped back, a cool-down must not grow by the step.
            if (ahead := fleet.written - now) > 0:
                fleet = FleetCircuit.read(fields, clock.offset + ahead)
        # A record near its end may have been pruned rather than lost. And while this worker was
        # away, the circuit may have closed, and the record of that been pruned.
        is_current = known.is_closed or not clock.was_away
        is_lost = is_current and now < known.expires - 2 * clock.interval
        if fleet.timestamp < known.timestamp and is_lost:
            # Another worker may know of a lease that this one does not, so nobody probes until
            # all have had time to put back what they know.
            self[name] = known._replace(excluded=EVERYONE, excluded_until=now + 2 * clock.interval)
            return False
        self[name] = fleet
        if data is None:
            self.forget(name)
        return ahead <= CLOCK_STEP  # Or each new worker would restart its cool-down.

    def moved_in_time(self, name: str, seconds: float) -> str:
        return self[name].as_stored(self.clock.offset)[0]
