"""The circuit that all workers share, as the store keeps it. The one state machine moves it."""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from cb_core.circuit.machine import Circuit, State
from cb_core.fleet import codec

EVERYONE = "*"
TICK = 0.01  # Times that have been through the store are not exact.

_CIRCUIT_MOMENTS = ("since", "retry_at", "hold_until")
_CIRCUIT_COUNTS = ("failed_probes", "good_probes", "probes_issued")
# Each of `FleetCircuit`'s plain fields, and its key in the stored JSON.
_MOMENTS = {key: key for key in ("written", "expires", "next_turn")}
_MOMENTS |= {"turn_at": "judged_at", "polled_at": "asked_at", "excluded_until": "yield_until"}
_TEXTS = {"reset": "reset", "last_error": "last_error", "transition_id": "phase"}
_TEXTS |= {"coordinator": "judge", "poll_id": "ask", "excluded": "yielder"}
_NUMBERS = {"last_closing": "era", "timestamp": "edition"}


class FleetCircuit(NamedTuple):
    circuit: Circuit = Circuit()  # Its generation is always 0: `transition_id` is used instead.
    transition_id: str = ""  # Random at each opening and closing, so unique across store resets.
    last_closing: float = 0.0  # The timestamp of that write. Older evidence is void.
    reset: str = ""  # The operator's last reset. A later one makes this record void.
    last_error: str = ""

    timestamp: float = 0.0
    writes: tuple[str, ...] = ()  # Ids of the last few, for a writer whose reply was lost.
    written: float = -inf
    expires: float = -inf

    # While closed.
    coordinator: str = ""  # The worker that had the last turn at pooling the reports.
    turn_at: float = -inf
    next_turn: float = -inf
    pool: int = 0  # About how many reports there are.
    poll_id: str = ""  # New each time that a coordinator polls for fresh reports.
    polled_at: float = -inf

    # While open or half-open.
    holders: Mapping[int, tuple[str, float]] = {}  # Each lease's worker, and when it was granted.
    unclaimed: int = 0  # Leases in a row that came too late for their call.
    excluded: str = ""  # The worker or host that must leave the next probe to others.
    excluded_until: float = -inf
    limit: Mapping[str, Any] = {}  # Adaptive control's, as it is stored.

    @property
    def is_closed(self) -> bool:
        return self.circuit.state is State.CLOSED

    def write(self, offset: float) -> str:
        circuit = self.circuit
        return codec.dump(
            {
                **{key: getattr(circuit, key) for key in ("state", "reason", *_CIRCUIT_COUNTS)},
                **{key: getattr(circuit, key) + offset for key in _CIRCUIT_MOMENTS},
                **{key: getattr(self, field) + offset for field, key in _MOMENTS.items()},
                **{key: getattr(self, field) for field, key in (_TEXTS | _NUMBERS).items()},
                **{key: getattr(self, key) for key in ("writes", "pool", "unclaimed")},
                "leases": [
                    (n, end + offset, self.holders[n][1] + offset) for n, end in circuit.leases
                ],
                **({"limit": self.limit} if self.limit else {}),
                "holders": {n: self.holders[n][0] for n, _ in circuit.leases},
            }
        )

    @classmethod
    def read(cls, text: str, offset: float, now: float) -> "FleetCircuit":
        data = codec.load(text)
        # If the store's clock has jumped back, a cool-down must not grow by the jump.
        offset = max(offset, codec.number(data, "written", -inf) - now)

        def moment(key: str) -> Any:
            return codec.number(data, key, -inf) - offset

        def counts(*keys: str) -> dict[str, Any]:
            return {key: int(codec.number(data, key, 0)) for key in keys}

        leases = [
            (int(n), end - offset, at - offset) for n, end, at in codec.rows(data, "leases", 3)
        ]
        workers = codec.get(data, "holders", dict, {})
        plain = {field: moment(key) for field, key in _MOMENTS.items()}
        plain |= {field: codec.text(data, key) for field, key in _TEXTS.items()}
        plain |= {field: codec.number(data, key, 0) for field, key in _NUMBERS.items()}
        circuit = Circuit(
            state=State(codec.text(data, "state")),
            reason=codec.text(data, "reason"),
            leases=tuple((n, end) for n, end, _ in leases),
            **counts(*_CIRCUIT_COUNTS),
            **{key: moment(key) for key in _CIRCUIT_MOMENTS},
        )
        if circuit.state is not State.CLOSED and not data.get("phase"):
            raise ValueError("it is not closed and has no phase")
        return cls(
            circuit,
            writes=tuple(codec.texts(data, "writes")),
            holders={n: (codec.text(workers, str(n)), at) for n, _, at in leases},
            limit=codec.get(data, "limit", dict, {}),
            **counts("pool", "unclaimed"),
            **plain,
        )


NO_FLEET = FleetCircuit()
