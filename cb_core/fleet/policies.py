"""The policies that services declare for one breaker, and the fleet's policy that they add up to.

A field that code or a breaker's own settings give is an *option*. It beats any service's defaults,
and of two services' options the later one wins. So declaring nothing replaces nothing.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

from cb_core.circuit.declaration import Declaration
from cb_core.fleet import codec
from cb_core.fleet.codec import POLICY, Fields
from cb_core.fleet.records import BREAKER, Records

UNKNOWN_SERVICE = ""  # Of a record that was stored before records named their service.

# The fields of the circuit and its incidents, on which all workers should agree. The others, such
# as guards, may differ from one service to the next.
CIRCUIT_FIELDS = frozenset(
    {
        *("failure_threshold", "failure_rate", "failure_budget", "minimum_calls", "window"),
        *("slow_call", "slow_call_rate", "reset_timeout", "backoff", "max_reset_timeout", "jitter"),
        *("half_open_max_calls", "success_threshold", "probe_timeout", "ramp_up", "adaptive"),
        *("alert", "rate_limit"),
    }
)


class ServicePolicy(NamedTuple):
    """All that one service's defaults, code and settings declare of a breaker."""

    fields: Annotated[Fields, POLICY] = {}
    sources: Mapping[str, str] = {}  # For each field: "defaults", "code" or "settings".
    allows: frozenset[str] = frozenset()  # The guards that some call site opts in to.
    at: float = 0.0  # When it was declared, on the store's clock.
    seen: float = 0.0  # When its service was last known to be calling.

    @classmethod
    def of(cls, defaults: Declaration, code: Declaration, settings: Declaration) -> "ServicePolicy":
        given = {"defaults": defaults.policy, "code": code.policy, "settings": settings.policy}
        sources = {key: source for source, fields in given.items() for key in fields}
        return cls({key: given[each][key] for key, each in sources.items()}, sources, code.allows)

    @property
    def options(self) -> dict[str, Any]:
        return {key: n for key, n in self.fields.items() if self.sources.get(key) != "defaults"}

    def says_the_same(self, other: "ServicePolicy") -> bool:
        return self._replace(at=other.at, seen=other.seen) == other

    def under(self, other: "ServicePolicy", keys: Collection[str] | None = None) -> "ServicePolicy":
        """Add the other's options, or those among `keys`, where this has none of its own."""
        own = self.options
        more = {
            key: value
            for key, value in other.options.items()
            if key not in own and (keys is None or key in keys)
        }
        sources = {**self.sources, **{key: other.sources.get(key, "code") for key in more}}
        return self._replace(fields={**self.fields, **more}, sources=sources) if more else self


NOTHING = ServicePolicy()
ByService = Mapping[str, ServicePolicy]  # Empty if only an operator has named the breaker.


class PolicyRecords(Records[ByService]):
    kind = BREAKER
    is_urgent = False  # There is no limit to their number.

    def take(self, name: str, data: str | None) -> bool:
        if data is None:
            self.forget(name)
        else:
            self[name] = read(data)
        return True


def read(data: str) -> ByService:
    fields = codec.load(data)
    if "policy" in fields and "services" not in fields:  # As 0.1.0 stored a lone service's.
        fields = {"services": {codec.convert(fields.get("service", UNKNOWN_SERVICE), str): fields}}
    services = codec.convert(fields.get("services", {}), dict[str, dict[str, Any]])
    return {name: codec.read(ServicePolicy, each) for name, each in services.items()}


def write(services: ByService) -> str:
    return codec.dump({"services": {name: codec.write(each) for name, each in services.items()}})


def combined(services: ByService) -> ServicePolicy:
    shared = [each for each in services.values() if each.fields.get("shared", True)]
    total, *earlier = sorted(shared or services.values(), key=lambda each: -each.at) or [NOTHING]
    for each in earlier:
        total = total.under(each)._replace(allows=total.allows | each.allows)
    return total


def from_others(services: ByService, own: str) -> ServicePolicy:
    """Add up what the other services say of the shared circuit."""
    others = sorted(services.keys() - {own, UNKNOWN_SERVICE})
    return combined({k: services[k] for k in others if services[k].fields.get("shared", True)})


def weight(options: Collection[str]) -> tuple[bool, bool]:
    """Rank a policy by its options. Within one service, it does not replace a weightier one."""
    return not CIRCUIT_FIELDS.isdisjoint(options), bool(options)
