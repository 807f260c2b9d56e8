"""The circuit that all workers share, as the store keeps it. The one state machine moves it."""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit.machine import Circuit, State
from cb_core.stores import json_fields

EVERYONE = "*"
TICK = 0.01  # Times that have been through the store are not exact.

_CIRCUIT_MOMENTS = ("since", "retry_at", "hold_until")
_CIRCUIT_COUNTS = ("failed_probes", "good_probes", "probes_issued")
_MOMENTS = ("written", "expires", "yield_until", "judged_at", "next_turn", "asked_at")
_TEXTS = ("phase", "reset", "last_error", "yielder", "judge", "ask")


class FleetCircuit(NamedTuple):
    circuit: Circuit = Circuit()  # Its generation is always 0: `phase` stands in for it.
    phase: str = ""  # New at each opening and closing, and so unique across store resets.
    era: float = 0.0  # Grows at each closing. Evidence from an earlier era is void.
    reset: str = ""  # The operator's last reset. A later one makes this record void.
    last_error: str = ""

    edition: float = 0.0  # Grows with each write. After a store reset the largest wins.
    writes: tuple[str, ...] = ()  # The last few, so that a lost reply can be made good.
    written: float = -inf
    expires: float = -inf

    # While closed: whose turn it is to fold the reports.
    judge: str = ""
    judged_at: float = -inf
    next_turn: float = -inf
    pool: int = 0  # About how many reports there are.
    ask: str = ""  # New each time that a judge asks for fresh reports.
    asked_at: float = -inf

    # While open or half-open.
    holders: Mapping[int, tuple[str, float]] = {}  # Each lease's worker, and when it was granted.
    unclaimed: int = 0  # Leases in a row that came too late for their call.
    yielder: str = ""  # The worker or host that leaves the next probe to others,
    yield_until: float = -inf  # until then.

    @property
    def is_closed(self) -> bool:
        return self.circuit.state is State.CLOSED

    def write(self, offset: float) -> str:
        circuit = self.circuit
        return json_fields.dump(
            {
                **{key: getattr(circuit, key) for key in ("state", "reason", *_CIRCUIT_COUNTS)},
                **{key: getattr(circuit, key) + offset for key in _CIRCUIT_MOMENTS},
                **{key: getattr(self, key) + offset for key in _MOMENTS},
                **{key: getattr(self, key) for key in (*_TEXTS, "era", "edition", "writes")},
                "pool": self.pool,
                "unclaimed": self.unclaimed,
                "leases": [
                    (n, end + offset, self.holders[n][1] + offset) for n, end in circuit.leases
                ],
                "holders": {n: self.holders[n][0] for n, _ in circuit.leases},
            }
        )

    @classmethod
    def read(cls, text: str, offset: float, now: float) -> "FleetCircuit":
        data = json_fields.load(text)
        # If the store's clock has jumped back, a cool-down must not grow by the jump.
        offset = max(offset, json_fields.number(data, "written", -inf) - now)

        def moments(keys: tuple[str, ...]) -> dict[str, Any]:
            return {key: json_fields.number(data, key, -inf) - offset for key in keys}

        def counts(*keys: str) -> dict[str, Any]:
            return {key: int(json_fields.number(data, key, 0)) for key in keys}

        leases = [
            (int(n), end - offset, at - offset)
            for n, end, at in json_fields.rows(data, "leases", 3)
        ]
        workers = json_fields.get(data, "holders", dict, {})
        texts: dict[str, Any] = {key: json_fields.text(data, key) for key in _TEXTS}
        circuit = Circuit(
            state=State(json_fields.text(data, "state")),
            reason=json_fields.text(data, "reason"),
            leases=tuple((n, end) for n, end, _ in leases),
            **counts(*_CIRCUIT_COUNTS),
            **moments(_CIRCUIT_MOMENTS),
        )
        if circuit.state is not State.CLOSED and not texts["phase"]:
            raise ValueError("it is not closed and has no phase")
        return cls(
            circuit,
            era=json_fields.number(data, "era", 0),
            edition=json_fields.number(data, "edition", 0),
            writes=tuple(json_fields.texts(data, "writes")),
            holders={n: (json_fields.text(workers, str(n)), at) for n, _, at in leases},
            **counts("pool", "unclaimed"),
            **moments(_MOMENTS),
            **texts,
        )


NO_FLEET = FleetCircuit()
