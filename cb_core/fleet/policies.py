"""The policies that services declare for one breaker, and the fleet's policy that they add up to.

A field that code or a breaker's own settings give is an *option*. It beats any service's defaults,
and of two services' options the later one wins. So declaring nothing replaces nothing.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cb_core.circuit import policy
from cb_core.circuit.declaration import Declaration, Layer
from cb_core.fleet import codec
from cb_core.fleet.records import NO_ORIGINS, Origins, WorkerReport, read_policy

UNKNOWN_SERVICE = ""  # Of a record that was stored before records named their service.

# The fields of the circuit and its incidents, on which all workers should agree. The others, such
# as guards, may differ from one service to the next.
CIRCUIT_FIELDS = frozenset(
    {
        *("failure_threshold", "failure_rate", "failure_budget", "minimum_calls", "window"),
        *("slow_call", "slow_call_rate", "reset_timeout", "backoff", "max_reset_timeout", "jitter"),
        *("half_open_max_calls", "success_threshold", "probe_timeout", "ramp_up", "adaptive"),
        "alert",
    }
)


class Declared(NamedTuple):
    fields: Mapping[str, Any]
    origins: Origins = NO_ORIGINS
    at: float = 0.0  # When it was declared, on the store's clock.
    seen: float = 0.0  # When its service was last known to be calling.

    @property
    def options(self) -> dict[str, Any]:
        sources = self.origins.sources
        return {key: value for key, value in self.fields.items() if sources.get(key) != "defaults"}

    def says_the_same(self, other: "Declared") -> bool:
        return (self.fields, self.origins) == (other.fields, other.origins)

    def under(self, other: "Declared", keys: Collection[str] | None = None) -> "Declared":
        """Add the other's options, or those among `keys`, where this has none of its own."""
        own = self.options
        more = {
            key: value
            for key, value in other.options.items()
            if key not in own and (keys is None or key in keys)
        }
        sources = {key: other.origins.sources.get(key, "code") for key in more}
        origins = self.origins._replace(sources={**self.origins.sources, **sources})
        return self._replace(fields={**self.fields, **more}, origins=origins) if more else self


NOTHING = Declared({})
ByService = Mapping[str, Declared]  # Empty if only an operator has named the breaker.


def combined(services: ByService) -> Declared:
    shared = [each for each in services.values() if each.fields.get("shared", True)]
    total, *earlier = sorted(shared or services.values(), key=lambda each: -each.at) or [NOTHING]
    for each in earlier:
        total = total.under(each)
        allows = total.origins.allows | each.origins.allows
        total = total._replace(origins=total.origins._replace(allows=allows))
    return total


def from_others(services: ByService, own: str) -> Declared:
    """Add up what the other services say of the shared circuit."""
    others = sorted(services.keys() - {own, UNKNOWN_SERVICE})
    return combined({k: services[k] for k in others if services[k].fields.get("shared", True)})


def weight(options: Collection[str]) -> tuple[bool, bool]:
    """Rank a declaration. Within one service, it does not replace one that ranks higher."""
    return not CIRCUIT_FIELDS.isdisjoint(options), bool(options)


def read(data: str) -> ByService:
    """Read a `breaker` record, or raise `ValueError`."""
    fields = codec.load(data)
    if "policy" in fields and "services" not in fields:  # As 0.1.0 stored a lone service's.
        return {codec.text(fields, "service"): _read_one(fields)}
    services = codec.get(fields, "services", dict, {})
    return {name: _read_one(codec.get(services, name, dict, {})) for name in services}


def write(services: ByService) -> str:
    return json.dumps({"services": {name: _write_one(each) for name, each in services.items()}})


def _read_one(fields: Mapping[str, Any]) -> Declared:
    times = (codec.number(fields, key, 0) for key in ("at", "seen"))
    return Declared(read_policy(fields) or {}, Origins.read(fields), *times)


def _write_one(declared: Declared) -> dict[str, Any]:
    fields = policy.fields_as_json(declared.fields)
    return {"policy": fields, **declared.origins.write(), "at": declared.at, "seen": declared.seen}


def disagreement(reports: Sequence[WorkerReport], tuned: Collection[str]) -> str | None:
    """Say on which options these workers differ, unless an operator's tuning settles them."""
    said: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for report in reports:
        for key, value in report.options.items():
            if key in CIRCUIT_FIELDS and key not in tuned:
                said[key].add((report.service, policy.show_field(key, value)))
    clashes = [
        f"{key} is " + " and ".join(f"{text} in {who}" for who, text in sorted(pairs))
        for key, pairs in sorted(said.items())
        if len({text for _, text in pairs}) > 1
    ]
    if not clashes:
        return None
    return (
        f"Workers declare different policies: {'; '.join(clashes)}. The fleet goes by the one "
        "deployed last. Declare the same in each, or tune the field."
    )


def layered(defaults: Layer, code: Declaration, settings: Layer) -> Declared:
    """Combine what one process says of a breaker, and note where each field's value comes from."""
    layers = {"defaults": defaults.policy, "code": code.values, "settings": settings.policy}
    sources = {key: source for source, fields in layers.items() for key in fields}
    fields = {key: layers[source][key] for key, source in sources.items()}
    return Declared(fields, Origins(code.allows, sources))


# Keep this service's entry in each breaker's record up to date.
